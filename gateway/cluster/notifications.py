"""Hears what the database announces to this gateway, or to all. A notification only says where to look."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress

from gateway.config.postgres_url import PostgresUrl
from gateway.db.connection import StoreError
from gateway.db.postgres.async_connection import DRIVER_ERRORS, connect

_RETRY_SECONDS = 0.5
_PING_SECONDS = 5  # a connection that only listens would never notice that its server has vanished


async def listen(
    url: PostgresUrl, run: int, handlers: Mapping[str, Callable[[], None]], on_connected: Callable[[], None]
) -> None:
    """Until it is cancelled. `on_connected` must make up for whatever was announced while nobody listened."""
    while True:
        with suppress(StoreError, *DRIVER_ERRORS):
            await _listen_until_lost(url, run, handlers, on_connected)
        await asyncio.sleep(_RETRY_SECONDS)


async def _listen_until_lost(
    url: PostgresUrl, run: int, handlers: Mapping[str, Callable[[], None]], on_connected: Callable[[], None]
) -> None:
    def hear(_connection: object, _pid: int, _channel: str, topic: object) -> None:
        if handler := handlers.get(str(topic)):  # a newer version may have more topics
            handler()

    connection, is_lost = await connect(url), asyncio.Event()
    try:
        connection.add_termination_listener(lambda _connection: is_lost.set())
        async with asyncio.timeout(_PING_SECONDS):
            await connection.add_listener("gateways", hear)
            await connection.add_listener(f"gateway_{run}", hear)
        on_connected()
        while not is_lost.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(_PING_SECONDS):
                    await is_lost.wait()
            await connection.execute("SELECT 1", timeout=_PING_SECONDS)
    finally:
        connection.terminate()
