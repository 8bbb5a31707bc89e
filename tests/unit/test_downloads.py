"""Model files, fetched from a loopback server that can misbehave."""

import asyncio
import hashlib
import os
import random
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from aiohttp import web

from gateway.core.errors import UpstreamError
from gateway.local.download import FileError, Files, ModelFile
from gateway.local.settings import GgufSettings

CONTENT = random.Random(0).randbytes(300_000)
SHA256, MD5 = hashlib.sha256(CONTENT).hexdigest(), hashlib.md5(CONTENT).hexdigest()
GATEWAY = Path(sys.executable).with_name("gateway")


class Host:
    def __init__(self, content=CONTENT):
        self.content = content
        self.ranges = []
        self.cut_after = None
        self.takes_ranges = True
        self.claimed_size = None
        self.status = 200
        self.content_type = "application/octet-stream"
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def start(self):
        async def redirect(request):
            raise web.HTTPFound("/stored")

        app = web.Application()
        app.add_routes([web.get("/model", redirect), web.get("/stored", self.send)])
        self.runner = web.AppRunner(app, handler_cancellation=True)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}/model?token=hush-hush"

    async def send(self, request):
        self.ranges.append(request.http_range.start)
        await self.may_answer.wait()
        size, start = len(self.content), (self.takes_ranges and request.http_range.start) or 0
        if start >= size:
            return web.Response(status=416, headers={"Content-Range": f"bytes */{size}"})
        response = web.StreamResponse(status=206 if start else self.status)
        response.etag = hashlib.md5(self.content).hexdigest()
        response.content_type = self.content_type
        response.content_length = self.claimed_size or size - start
        if start:
            response.headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        await response.prepare(request)
        await response.write(self.content[start : self.cut_after])
        if self.cut_after:
            await asyncio.sleep(0.1)
            request.transport.close()
        return response


@pytest.fixture
async def host():
    host = Host()
    await host.start()
    yield host
    await host.runner.cleanup()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "models" / "m.gguf"


@pytest.fixture
def provide(host, path):
    return lambda **sums: ModelFile(GgufSettings(file=path, download_url=host.url, **sums), lambda *_: None).provide()


def left_over(path):
    return sorted(each.name for each in path.parent.iterdir() if each.suffix != ".lock")


async def interrupt(host, provide, path, **sums):
    host.cut_after = 100_000
    with pytest.raises(FileError, match="the connection broke; the next try resumes it"):
        await provide(**sums)
    assert not path.exists()
    host.cut_after = None


@pytest.mark.parametrize("sums", [{"sha256": SHA256.upper()}, {"md5": MD5}, {}])
async def test_a_broken_download_is_resumed_and_then_never_repeated(host, provide, path, sums):
    await interrupt(host, provide, path, **sums)
    kept = Path(f"{path}.partial").stat().st_size
    assert [await provide(**sums), await provide(**sums)] == [True, False]
    assert host.ranges == [None, kept]
    assert path.read_bytes() == CONTENT
    assert left_over(path) == ["m.gguf"]


async def test_a_download_goes_through_all_proxy(host, provide, path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ALL_PROXY", host.url.partition("/model")[0])
    host.url = "http://models.example/model"
    await provide()
    assert path.read_bytes() == CONTENT


async def test_a_server_without_ranges_sends_it_all_again(host, provide, path):
    await interrupt(host, provide, path)
    host.takes_ranges = False
    await provide()
    assert path.read_bytes() == CONTENT


async def test_two_versions_are_never_spliced(host, provide, path):
    await interrupt(host, provide, path)
    host.content = CONTENT[::-1]
    await provide()
    assert path.read_bytes() == CONTENT[::-1]


@pytest.mark.parametrize(("earlier", "requests"), [(b"junk", 2), (CONTENT + b"x", 2), (CONTENT, 1)], ids=range(3))
async def test_whatever_an_earlier_run_left_ends_as_the_right_file(host, provide, path, earlier, requests):
    path.parent.mkdir()
    Path(f"{path}.partial").write_bytes(earlier)
    await provide(sha256=SHA256)
    assert (path.read_bytes(), len(host.ranges)) == (CONTENT, requests)


@pytest.mark.parametrize(
    ("behaviour", "sums", "message"),
    [
        ({}, {"sha256": "0" * 64}, f"wrong checksum .its sha256 is {SHA256}"),
        ({}, {"sha256": SHA256, "md5": "0" * 32}, "wrong checksum .its md5"),
        ({"status": 403}, {}, "refused with status 403"),
        ({"content_type": "text/html"}, {}, "leads to a web page"),
        ({"claimed_size": 10**17}, {}, "the disk has no room for m.gguf: .* MB are needed"),
    ],
)
async def test_a_bad_download_says_why_and_leaves_nothing(host, provide, path, behaviour, sums, message):
    vars(host).update(behaviour)
    with pytest.raises(FileError, match=message) as caught:
        await provide(**sums)
    assert "hush" not in str(caught.value)
    assert left_over(path) == []


async def test_a_file_that_is_already_there_is_verified_but_never_replaced(host, provide, path):
    path.parent.mkdir()
    path.write_bytes(b"mine")
    with pytest.raises(FileError, match=r"wrong checksum.*Delete the file"):
        await provide(sha256=SHA256)
    assert (path.read_bytes(), host.ranges) == (b"mine", [])


async def test_the_lock_lets_one_download_run(host, provide):
    assert sorted(await asyncio.gather(provide(), provide(), provide())) == [False, False, True]
    assert host.ranges == [None]


async def test_a_download_goes_on_when_the_request_that_began_it_leaves(host, path):
    files = Files([GgufSettings(file=path), GgufSettings(file=path, download_url=host.url, sha256=SHA256)])
    host.may_answer.clear()
    first, second = asyncio.create_task(files.provide(path)), asyncio.create_task(files.provide(path))
    while not host.ranges:
        await asyncio.sleep(0.01)
    assert files.state(path) == "downloading"
    first.cancel()
    host.may_answer.set()
    await second
    assert (path.read_bytes(), host.ranges, files.state(path)) == (CONTENT, [None], None)


async def test_a_checksum_counts_whichever_model_of_the_file_gives_it(host, path):
    with pytest.raises(UpstreamError, match="wrong checksum"):
        await Files([GgufSettings(file=path, download_url=host.url), GgufSettings(file=path, md5="0" * 32)]).provide(
            path
        )


async def test_a_missing_file_without_an_address_is_named(path):
    with pytest.raises(UpstreamError, match=r"m\.gguf does not exist, and the model has no `download_url`"):
        await Files([GgufSettings(file=path)]).provide(path)


async def pull(tmp_path, models, *arguments, max_file_bytes=None):
    config = tmp_path / "config.yaml"
    config.write_text(
        yaml.safe_dump({"upstreams": [{"name": "u", "type": "llamacpp", "launch": {}, "models": models}]})
    )
    command = [GATEWAY, "pull", *arguments, "--config", config]
    process = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if max_file_bytes:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    output = (await process.communicate())[0].decode()
    assert "Traceback" not in output
    return process.returncode, output


async def test_pull_fetches_one_model_or_all_and_goes_on_past_a_failure(host, tmp_path):
    models = {
        "bad": {"file": "bad.gguf", "download_url": host.url, "md5": "a" * 32},
        "one": {"file": "[red]one.gguf", "download_url": host.url, "sha256": SHA256},
        "two": {"file": "two.gguf", "download_url": host.url},
    }
    status, output = await pull(tmp_path, models, "one")
    assert status == 0
    assert "[red]one.gguf: downloading" in output
    assert "one.gguf: downloaded, verified" in output
    assert not (tmp_path / "two.gguf").exists()

    status, output = await pull(tmp_path, models)
    assert status != 0
    for line in ("bad.gguf has the wrong checksum", "already here, verified", "two.gguf: downloaded, not verified"):
        assert line in output
    assert "did you mean 'two'" in (await pull(tmp_path, models, "twoo"))[1]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
async def test_a_disk_that_fills_midway_gets_its_space_back(host, tmp_path, path):
    models = {"m": {"file": str(path), "download_url": host.url}}
    status, output = await pull(tmp_path, models, max_file_bytes=200_000)
    assert status != 0
    assert "the disk has no room for m.gguf" in output
    assert left_over(path) == []


async def test_a_file_is_ready_once_it_is_there_and_verified(host, path):
    files = Files([GgufSettings(file=path, download_url=host.url, sha256=SHA256)])
    assert not files.is_ready(path)
    await files.provide(path)
    assert files.is_ready(path)
    path.write_bytes(b"changed")
    assert not files.is_ready(path)
    assert Files([GgufSettings(file=path)]).is_ready(path)
