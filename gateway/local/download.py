"""Models' files: each is fetched under another name, verified, and only then put in place."""

import asyncio
import errno
import hashlib
import logging
import os
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO
from urllib.request import getproxies

import aiohttp
from filelock import FileLock, Timeout
from msgspec.structs import replace
from yarl import URL

from gateway import __version__
from gateway.config.addresses import is_loopback_url
from gateway.config.schema import Model
from gateway.core.errors import Fault, UpstreamError, UserError
from gateway.local.settings import GgufSettings
from gateway.upstreams.http import proxy_for

# Told the phase (waiting, downloading or verifying), the bytes done, and the total where it is known.
Progress = Callable[[str, int, int | None], None]

_BLOCK_BYTES = 4 * 2**20
_TIMEOUT = aiohttp.ClientTimeout(total=None, connect=30, sock_read=60)
log = logging.getLogger(__name__)

_UNKNOWN_SIZE_STEP = 500 * 10**6


class FileError(UserError):
    """Says why a model's file cannot be had. It never quotes `download_url`, which may hold a token."""


class ModelFile:
    def __init__(self, model: GgufSettings, progress: Progress) -> None:
        assert model.file is not None
        self.path = model.file
        self._url = model.download_url
        self._checksums = {name: value.lower() for name in ("sha256", "md5") if (value := getattr(model, name))}
        self._progress = progress
        self._partial = Path(f"{self.path}.partial")
        # Names the version that the partial file is the start of.
        self._origin = Path(f"{self.path}.partial.origin")
        self._verified: tuple[int, int, int] | None = None

    @property
    def is_ready(self) -> bool:
        """Whether the file is there, with nothing left to download or verify."""
        try:
            return self.path.is_file() and (not self._checksums or self._verified == self._stamp())
        except OSError:
            return False

    async def provide(self) -> bool:
        """Make sure that the file is there and sound, and say whether it had to be downloaded."""
        try:
            if not self.path.exists():
                if self._url is None:
                    raise FileError(f"{self.path.name} does not exist, and the model has no `download_url`")
                async with self._lock():
                    if not self.path.exists():
                        await self._download(self._url)
                        return True
            if not self.path.is_file():
                raise FileError(f"{self.path.name} is not a file")
            if self._verified != self._stamp():
                if mismatch := await self._mismatch(self.path):
                    raise FileError(f"{self.path.name} {mismatch}. Delete the file, or correct the setting")
                self._verified = self._stamp()
            return False
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                self._discard()  # the audit log may need the space
                raise FileError(f"the disk has no room for {self.path.name} ({error.strerror})") from None
            raise FileError(f"{self.path.name} cannot be read or written: {error.strerror}") from None

    def _stamp(self) -> tuple[int, int, int]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    @asynccontextmanager
    async def _lock(self) -> AsyncIterator[None]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{self.path}.lock")
        while not lock.is_locked:
            try:
                lock.acquire(blocking=False)
            except Timeout:
                self._progress("waiting", 0, None)
                await asyncio.sleep(0.2)
        try:
            yield
        finally:
            lock.release()

    async def _download(self, url: str) -> None:
        was_resumed = await self._fetch(url)
        if mismatch := await self._mismatch(self._partial):
            self._discard()
            if was_resumed:  # the fault may lie in the earlier part
                return await self._download(url)
            raise FileError(f"the download of {self.path.name} {mismatch}, so it was deleted")
        self._partial.replace(self.path)
        self._discard()
        self._verified = self._stamp()
        return None

    async def _fetch(self, url: str) -> bool:
        """Complete the partial file, and say whether an earlier part of it was kept."""
        kept = self._partial.stat().st_size if self._partial.exists() else 0
        headers = {"Accept-Encoding": "identity", "User-Agent": f"llm-audit-gateway/{__version__}"}
        if kept:
            headers["Range"] = f"bytes={kept}-"
        self._progress("downloading", kept, None)
        is_remote = not is_loopback_url(url)
        try:
            # aiohttp reads the other variables itself, anew for each redirect.
            proxy = proxy_for(URL(url)) if is_remote and "all" in getproxies() else None
            async with (
                aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=is_remote, proxy=proxy) as session,
                session.get(url, headers=headers) as response,
            ):
                if response.status == 200:
                    await self._save(response, 0)
                    return False
                if not kept or response.status not in (206, 416):
                    raise FileError(f"the download of {self.path.name} was refused with status {response.status}")
                if self._continues(response, kept):
                    if response.status == 206:
                        await self._save(response, kept)
                    return True
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError, ValueError) as error:
            advice = "; the next try resumes it" if self._partial.exists() else ""
            raise FileError(f"the download of {self.path.name} failed: {_cause(error)}{advice}") from None
        self._discard()
        return await self._fetch(url)

    def _continues(self, response: aiohttp.ClientResponse, kept: int) -> bool:
        span = response.headers.get("Content-Range", "")
        if response.status == 416:
            return span == f"bytes */{kept}" and bool(self._checksums)
        if not span.startswith(f"bytes {kept}-"):
            return False
        # Without a checksum, nothing later would notice two versions spliced together.
        version = self._version(response)
        return bool(self._checksums or (version and self._origin.exists() and self._origin.read_text() == version))

    def _version(self, response: aiohttp.ClientResponse) -> str:
        validator = response.headers.get("ETag") or response.headers.get("Last-Modified")
        return hashlib.sha256(ascii((self._url, validator)).encode()).hexdigest() if validator else ""

    async def _save(self, response: aiohttp.ClientResponse, done: int) -> None:
        total = self._expected_size(response, done)
        with self._partial.open("ab" if done else "wb") as file:
            self._origin.write_text(self._version(response))
            self._progress("downloading", done, total)
            async for block in response.content.iter_any():
                await asyncio.to_thread(file.write, block)  # a slow disk must not stall other requests
                done += len(block)
                self._progress("downloading", done, total)
            await asyncio.to_thread(_sync, file)
        if total is not None and done < total:
            raise aiohttp.ClientPayloadError

    def _expected_size(self, response: aiohttp.ClientResponse, done: int) -> int | None:
        whole = response.headers.get("Content-Range", "").rpartition("/")[2]
        length = None if "Content-Encoding" in response.headers else response.content_length
        total = int(whole) if whole.isdecimal() else None if length is None else done + length
        if response.headers.get("Content-Type", "").lower().startswith("text/html") and not self._checksums:
            raise FileError(f"the `download_url` of {self.path.name} leads to a web page, not to a file")
        if total is None and not self._checksums and "Transfer-Encoding" not in response.headers:
            raise FileError(f"the server gives no size for {self.path.name}, so it needs `sha256` to be known whole")
        free = shutil.disk_usage(self.path.parent).free
        if total is not None and total - done > free:
            sizes = f"{(total - done) / 1e6:,.0f} MB are needed and {free / 1e6:,.0f} MB are free"
            raise FileError(f"the disk has no room for {self.path.name}: {sizes}")
        return total

    async def _mismatch(self, path: Path) -> str | None:
        if not self._checksums:
            return None
        hashes = {name: hashlib.new(name, usedforsecurity=False) for name in self._checksums}
        total = path.stat().st_size
        with path.open("rb") as file:

            def digest_block() -> bool:
                block = file.read(_BLOCK_BYTES)
                for digest in hashes.values():
                    digest.update(block)
                return bool(block)

            while await asyncio.to_thread(digest_block):
                self._progress("verifying", file.tell(), total)
        for name, expected in self._checksums.items():
            if (actual := hashes[name].hexdigest()) != expected:
                return f"has the wrong checksum (its {name} is {actual}, not {expected})"
        return None

    def _discard(self) -> None:
        for path in (self._partial, self._origin):
            with suppress(FileNotFoundError):
                path.unlink()


def _sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def _cause(error: Exception) -> str:
    """aiohttp's own text would give away the address."""
    if isinstance(error, TimeoutError):
        return "the server stopped answering"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "the server's name does not resolve"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "the server could not be reached"
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return "the proxy refused"
    if isinstance(error, aiohttp.TooManyRedirects | aiohttp.RedirectClientError):
        return "its redirects lead nowhere"
    return "its address is not valid" if isinstance(error, ValueError) else "the connection broke"


def files_of(models: list[Model]) -> dict[Path, GgufSettings]:
    """Each file, with all that the models which share it say about it."""
    files: dict[Path, GgufSettings] = {}
    for model in models:
        if isinstance(model, GgufSettings) and model.file:
            given = {name: value for name in ("download_url", "sha256", "md5") if (value := getattr(model, name))}
            files[model.file] = replace(files.get(model.file, model), **given)
    return files


class Files:
    """An upstream's files while the gateway serves: one download each, whoever waits for it or leaves."""

    def __init__(self, models: list[Model]) -> None:
        self._files = {path: ModelFile(model, partial(self._note, path)) for path, model in files_of(models).items()}
        self._tasks: dict[Path, asyncio.Task[str | None]] = {}
        self._steps: dict[Path, tuple[str, int]] = {}

    def state(self, path: Path | None) -> str | None:
        if path not in self._steps:
            return None
        return "loading" if self._steps[path][0] == "verifying" else "downloading"

    def is_ready(self, path: Path) -> bool:
        return self._files[path].is_ready

    async def provide(self, path: Path) -> None:
        if path not in self._tasks:
            self._tasks[path] = asyncio.create_task(self._provide(path))
        if problem := await asyncio.shield(self._tasks[path]):
            raise UpstreamError(Fault.LAUNCH, f"lacks the model's file: {problem}")

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _provide(self, path: Path) -> str | None:
        try:
            await self._files[path].provide()
        except FileError as error:
            log.error("%s: %s", path.parent, error)
            return str(error)
        finally:
            del self._tasks[path]
            self._steps.pop(path, None)
        return None

    def _note(self, path: Path, phase: str, done: int, total: int | None) -> None:
        """A log has no room for a bar, so it gets a line for each tenth."""
        step = phase, 0 if phase != "downloading" else done * 10 // total if total else done // _UNKNOWN_SIZE_STEP
        if self._steps.get(path) != step:
            self._steps[path] = step
            amount = f", {done / 1e6:,.0f}" + (f" of {total / 1e6:,.0f} MB" if total else " MB")
            log.info("%s: %s%s", path.name, phase, amount if phase == "downloading" and done else "")
