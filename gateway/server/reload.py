"""Puts a changed configuration file into effect, or says why not."""

import asyncio
import logging
from pathlib import Path

from msgspec.structs import replace

from gateway.audit.rules import rules_of
from gateway.config.rules import problems_of_exposure
from gateway.config.schema import Config
from gateway.core.errors import UserError
from gateway.core.jsonio import Json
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
        gateway, old = self._gateway, self._gateway.config
        if self._path is None:
            log.warning("Nothing to reload: the gateway was started without a configuration file")
            return
        try:
            config, sha256 = load_config(self._path, self._listen)
            if old.requires_key and not config.requires_key:
                raise UserError("It has no `keys` or `managed_keys`. Switching authentication off takes a restart.")
            config, waiting = _without_restart_settings(config, old)
            for _, problem in problems_of_exposure(config) if "listen" in waiting else ():
                raise UserError(f"Until a restart, {problem}")
            await gateway.reconfigure(config)
        except UserError as error:
            log.error("The file was not reloaded, and the old configuration stays. %s", error)
            gateway.writer.add_event("reload_failed", {"file": str(self._path)})
            return
        gateway.writer.add_event("rules", rules_of(config))
        gateway.writer.add_event("reload", {"sha256": sha256, "needs_restart": waiting} | _changes(old, config))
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


def _changes(old: Config, new: Config) -> Json:
    """Names alone, since a setting's value could be a secret."""
    changes = {}
    for section in ("keys", "teams", "upstreams", "guards"):
        before, after = ({each.name: each for each in getattr(config, section) or ()} for config in (old, new))
        changes[section] = {
            "added": [name for name in after if name not in before],
            "removed": [name for name in before if name not in after],
            "changed": [name for name in after if name in before and before[name] != after[name]],
        }
    return changes


def _without_restart_settings(new: Config, old: Config) -> tuple[Config, list[str]]:
    """`new` with the running values of what only a restart can change, and the names of those that differ."""
    top, audit = ("listen", "reuse_port", "node", "log_format"), ("database", "sync", "seal_key")
    waiting = [name for name in top if getattr(new, name) != getattr(old, name)]
    waiting += [f"audit.{name}" for name in audit if getattr(new.audit, name) != getattr(old.audit, name)]
    kept_audit = replace(new.audit, **{name: getattr(old.audit, name) for name in audit})
    return replace(new, audit=kept_audit, **{name: getattr(old, name) for name in top}), waiting
