"""Requests share their reads of the log, as they do their commits: a trip to a thread costs more than a hit saves."""

import asyncio
from contextlib import suppress

from gateway.audit.reading.cached_replies import latest_replies
from gateway.core.jsonio import Json
from gateway.db.connection import StoreError
from gateway.db.pool import Pool

_READ_SECONDS = 1  # after which all are misses


class Lookups:
    """One read at a time, so the cache never takes the log's other connections."""

    def __init__(self, log: Pool) -> None:
        self._log = log
        self._turn = asyncio.Lock()
        self._wanted: set[str] = set()
        self._next_read: asyncio.Task[dict[str, Json]] | None = None

    async def find(self, digests: list[str]) -> list[Json]:
        """The latest reply for each that has one. The read begins after this call, so it sees every erasure."""
        self._wanted.update(digests)
        self._next_read = self._next_read or asyncio.create_task(self._read())
        found = await asyncio.shield(self._next_read)
        return [found[digest] for digest in digests if digest in found]

    async def _read(self) -> dict[str, Json]:
        async with self._turn:
            digests, self._wanted, self._next_read = list(self._wanted), set(), None
            with suppress(StoreError, TimeoutError):
                async with asyncio.timeout(_READ_SECONDS):
                    return await self._log.read(latest_replies, digests)
        return {}
