"""Puts a changed configuration file into effect, or says why not."""

import asyncio
import logging
from pathlib import Path

from gateway.core.errors import UserError
from gateway.pipeline.reloading import reload
from gateway.pipeline.state import Gateway
from gateway.server.configuration import load_config

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25


class Reloader:
    def __init__(self, gateway: Gateway, path: Path | None, listen: str | None) -> None:
        self._gateway = gateway
        self._path = path
        self._listen = listen
        self._is_wanted = asyncio.Event()

    def request(self) -> None:
        self._is_wanted.set()

    async def run(self) -> None:
        """Reload when asked to, one reload at a time."""
        while await self._is_wanted.wait():
            self._is_wanted.clear()
            try:
                await self._reload()
            except Exception:
                log.exception("The reload failed inside the gateway")  # the next one must still be tried

    async def _reload(self) -> None:
        gateway = self._gateway
        if self._path is None:
            log.warning("Nothing to reload: the gateway was started without a configuration file")
            return
        try:
            config, sha256 = load_config(self._path, self._listen)
            waiting = await reload(gateway, config, sha256)
        except UserError as error:
            gateway.writer.add_event("reload_failed", {"file": str(self._path)})
            await gateway.writer.commit_pending()
            log.error("The file was not reloaded, and the old configuration stays. %s", error)
            return
        await gateway.writer.commit_pending()  # so that the log knows before anyone is told
        for name in waiting:
            log.warning("The change to `%s` needs a restart", name)
        log.info("Reloaded %s", self._path)

    async def watch(self) -> None:
        """Reload once the file has changed and then stayed the same, since half a file can be valid too."""
        loaded = previous = self._signature()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            current = self._signature()
            if current == previous != loaded and current is not None:
                loaded = current
                self.request()
            previous = current

    def _signature(self) -> tuple[int, int, int] | None:
        try:
            status = self._path.stat() if self._path else None
        except OSError:
            return None
        return status and (status.st_ino, status.st_size, status.st_mtime_ns)
