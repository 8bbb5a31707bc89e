"""The seal and the export reach the files of batches, on both engines."""

import asyncio
import json

import pytest

from testbed.harness import until
from testbed.scripted import after
from tests.support.batches import batch_once, echo, jsonl, line, results_of, start_batch
from tests.support.faults import keys, secret
from tests.support.guard_samples import CARD
from tests.support.own_verifier import verified_head
from tests.support.sealed_log import KEY, SealedLog

GUARDS = [{"name": "cards", "detect": ["card"], "action": "record"}]
LONG = "é" * 2**18  # of two parts, once it is escaped
CHANGES = {
    "UPDATE file_line SET data = (SELECT mac FROM seal) WHERE {line}": "was changed in line 2",
    "UPDATE file_line SET data = NULL WHERE {line}": "was changed in line 2",
    "UPDATE file_line SET custom_id = 'other' WHERE {line} AND part = 0": "was changed in line 2",
    "UPDATE file_line SET end_user = NULL WHERE file = '{id}'": "was changed in line 1 and 1 more",
    "UPDATE file_line SET number = 3 WHERE {line}": "was changed in line 3",
    "DELETE FROM file_line WHERE {line} AND part = 1": "was changed in line 2",
    "DELETE FROM file_line WHERE {line}": "was changed: its count of lines was 2, and is 1",
    "UPDATE batch_file SET key_name = 'b' WHERE id = '{id}'": "was changed: it belongs to another key",
    "UPDATE batch_file SET is_whole = false WHERE id = '{id}'": "was removed",
    "DELETE FROM batch_file WHERE id = '{id}'": "was removed",
}


@pytest.fixture(params=["sqlite", "postgres"])
async def log(request, tmp_path):
    log = SealedLog(tmp_path / "log.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url"))
    yield log
    await log.close()


@pytest.fixture
def start(start_gateway, scripted, log):
    async def start(seal_key=KEY, answer=echo):
        audit = {"database": str(log.location)} | ({"seal_key": seal_key} if seal_key else {})
        upstream = await scripted(default=answer)
        gateway = await start_gateway(upstream.config(), keys=keys("a", "b"), guards=GUARDS, audit=audit)
        return gateway, gateway.openai(secret("a"))

    return start


async def fill(client):
    """A file that never runs, and a batch with a line that is masked and one that fails."""
    unused = jsonl([line("Never", user="ann"), line(LONG, "long", user="bob")])
    file = await client.files.create(file=("unused.jsonl", unused), purpose="batch")
    lines = [line(f"Pay {CARD}", "card", user="ann"), line("Plain", user="bob"), line("none", messages=[])]
    return file, await batch_once(client, await start_batch(client, lines, metadata={"for": "Monday"}))


async def exported(log, *options):
    code, output = await log.command("export", *options)
    assert code == 0, output
    return [json.loads(each) for each in output.splitlines()]


async def test_each_change_to_a_file_is_found(start, log):
    gateway, client = await start()
    file, batch = await fill(client)
    await gateway.stop()
    for table in ("batch_file", "file_line"):
        log.change(f"CREATE TABLE true_{table} AS SELECT * FROM {table}")

    for change, expected in CHANGES.items():
        log.change(change.format(id=file.id, line=f"file = '{file.id}' AND number = 2"))
        assert await log.problems() == f"The file {file.id} {expected}.\n", change
        for table in ("batch_file", "file_line"):
            log.change(f"DELETE FROM {table}")
            log.change(f"INSERT INTO {table} SELECT * FROM true_{table}")
    assert "sealed and intact: 4 files" in await log.intact()

    log.change(f"UPDATE batch_file SET id = 'file-other' WHERE id = '{batch.error_file_id}'")
    log.change(f"UPDATE file_line SET data = NULL WHERE file = '{batch.output_file_id}'")
    assert set((await log.problems()).splitlines()) == {
        "The file file-other was added without the key.",
        f"The file {batch.error_file_id} was removed.",
        f"The file {batch.output_file_id} was changed in line 1 and 1 more.",
    }
    assert (await log.command("reseal", "--force"))[0] == 0
    assert "sealed and intact: 4 files" in await log.intact()


async def test_masking_does_not_hide_a_change(start, log):
    gateway, client = await start(answer=after(gate := asyncio.Event(), echo))
    batch = await start_batch(client, [line(f"Pay {CARD}", "card")])
    log.change("UPDATE file_line SET end_user = 'bob'")
    gate.set()
    await results_of(client, batch)
    await gateway.stop()
    assert log.query("SELECT count(*) FROM file_line WHERE is_masked") == [(2,)]
    assert await log.problems() == f"The file {batch.input_file_id} was changed in line 1.\n"


async def test_files_stay_sealed_through_a_first_key_erasure_deletion_and_a_new_key(start, log):
    gateway, client = await start(seal_key=None)
    _, batch = await fill(client)
    await gateway.stop()
    gateway, client = await start()
    await until(lambda: json.loads(log.query("SELECT state FROM seal")[0][0])["adoption"] is None)
    await client.files.delete(batch.error_file_id)
    await gateway.stop()
    assert verified_head(log, KEY) == await log.head()

    tags = "SELECT tag FROM file_line WHERE part = 0"
    of_bob = set(log.query(f"{tags} AND end_user = 'bob'"))
    assert (await log.command("erase", "--user", "bob", "--yes"))[0] == 0
    assert len(of_bob) == 3 and of_bob.isdisjoint(log.query(tags))  # with the key, they would confirm a guess
    assert "sealed and intact: 3 files" in await log.intact()
    assert (await log.command("reseal", new_key=KEY[::-1]))[0] == 0
    assert verified_head(log, KEY[::-1]) in await log.intact(key=KEY[::-1])


async def test_files_stay_sealed_when_the_log_is_copied(start_gateway, scripted, postgres_url):
    gateway = await start_gateway((await scripted()).config(), guards=GUARDS, audit={"seal_key": KEY})
    await fill(gateway.openai())
    await gateway.stop()
    copied = await gateway.command("copy-log", postgres_url)
    assert copied.returncode == 0, copied.stderr
    assert "sealed and intact: 4 files" in await SealedLog(postgres_url).intact()


async def test_files_and_batches_are_exported(start, log):
    gateway, client = await start()
    file, batch = await fill(client)
    await gateway.openai(secret("b")).files.create(file=b"caf\xe9\n", purpose="batch")
    lines = await exported(log, "--files", "--unmasked", "--key", "a")
    for id in (file.id, batch.input_file_id, batch.output_file_id, batch.error_file_id):
        assert "".join(each["text"] for each in lines if each["file"] == id) == (await client.files.content(id)).text
    await gateway.stop()

    assert lines[0].pop("started_at").endswith("Z") and len(lines) == 8
    assert lines[0] == {
        "file": file.id, "filename": "unused.jsonl", "purpose": "batch", "key_name": "a", "number": 1,
        "custom_id": "Never", "end_user": "ann", "request_id": None, "masked": False,
        "text": jsonl([line("Never", user="ann")]).decode(),
    }  # fmt: skip
    of_ann = [(each["custom_id"], each["masked"]) for each in await exported(log, "--files", "--user", "ann")]
    assert of_ann == [("Never", False), ("card", True), ("card", True)]
    assert [each["text"] for each in await exported(log, "--files", "--unmasked", "--key", "b")] == ["caf\\xe9\n"]
    (shown,) = await exported(log, "--batches", "--since", "1h")
    assert (shown["id"], shown["key_name"], shown["metadata"]) == (batch.id, "a", {"for": "Monday"})
    assert await exported(log, "--batches", "--user", "ann") == await exported(log, "--files", "--until", "1h") == []
    assert log.query("SELECT count(*) FROM event WHERE kind = 'read'") == [(6,)]

    by_default = {(each["purpose"], "text" in each) for each in await exported(log, "--files")}
    assert by_default == {("batch", False), ("batch_output", True)}
    assert "only for --files" in (await log.command("export", "--unmasked"))[1]

    await log.command("erase", "--key", "b", "--yes")
    await log.command("erase", "--user", "ann", "--yes")
    texts = [each["text"] for each in await exported(log, "--files", "--unmasked")]
    assert (len(texts), texts.count(None)) == (8, 3)
    for option in (["--no-bodies"], ["--batches"], ["--follow"], ["--model", "chat"]):
        code, output = await log.command("export", "--files", *option)
        assert code == 1 and "--files can only be narrowed by --key, --user, --since and --until" in output
