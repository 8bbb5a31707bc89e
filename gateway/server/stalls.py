"""Drops clients that have stopped reading. One sweep for all connections costs less than a timer for each write."""

import asyncio
from typing import NamedTuple

from aiohttp import web

from gateway.server.state import Gateway


class _Backlog(NamedTuple):
    size: int
    began: float
    last_moved: float


async def drop_stalled_clients(gateway: Gateway, server: web.Server) -> None:
    backlogs: dict[asyncio.Transport, _Backlog] = {}
    while True:
        timeouts = gateway.config.timeouts
        await asyncio.sleep(min(timeouts.idle / 4, 5))
        now, previous, backlogs = asyncio.get_running_loop().time(), backlogs, {}
        # aiohttp forgets a transport that it has closed, which stays open until its backlog is sent.
        for transport in {*previous, *(connection.transport for connection in server.connections)}:
            if transport and (size := transport.get_write_buffer_size()):
                was = previous.get(transport, _Backlog(size, now, now))
                backlog = backlogs[transport] = _Backlog(size, was.began, was.last_moved if size == was.size else now)
                if now - backlog.last_moved >= timeouts.idle or now - backlog.began >= timeouts.total:
                    transport.abort()
