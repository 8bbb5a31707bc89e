"""A TCP proxy on loopback that can go silent, as a network does: nothing arrives, and no connection is closed."""

import asyncio
import threading
from contextlib import contextmanager, suppress

_SYNC_BYTES = 5  # the message with which a client ends a PostgreSQL statement


class Network:
    """It runs on a thread of its own, so that its user may block."""

    def __init__(self, port):
        self.is_silent = False  # connections that have met the silence never recover from it
        self.falls_silent_at = None  # bytes in a client's statement, which then arrives without its last message
        self.connections = self.most_connections = 0
        self._target = port
        self._era = 0
        self._writers = []

    def leading_to(self, url):
        """Without TLS, so that statements can be recognised."""
        return url.replace(f":{self._target}/", f":{self.port}/") + "?sslmode=disable"

    def recover(self):
        """New connections work. The old ones stay open and silent."""
        self._era += 1
        self.is_silent = False

    async def serve(self, started):
        self.loop, self.is_over = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.port = server.sockets[0].getsockname()[1]
        started.set()
        await self.is_over.wait()
        server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _relay(self, from_client, to_client):
        era = self._era
        self._writers.append(to_client)
        with suppress(asyncio.CancelledError):
            try:
                from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target)
            except OSError:
                to_client.close()
                return
            self._writers.append(to_server)
            await asyncio.gather(self._pass_on(era, from_client, to_server), self._pass_on(era, from_server, to_client))

    async def _pass_on(self, era, reader, writer):
        is_counted = False
        with suppress(OSError):
            while (data := await reader.read(2**20)) and not self.is_silent and era == self._era:
                if not is_counted and b"\0database\0" in data:  # a client begins a session
                    is_counted, self.connections = True, self.connections + 1
                    self.most_connections = max(self.most_connections, self.connections)
                if self.falls_silent_at and self.falls_silent_at in data:
                    self.is_silent, self.falls_silent_at, data = True, None, data[:-_SYNC_BYTES]
                writer.write(data)
        self.connections -= is_counted
        if not self.is_silent and era == self._era:
            writer.close()


@contextmanager
def running_network(port):
    """Yields a Network that leads to this port."""
    network, started = Network(port), threading.Event()
    thread = threading.Thread(target=asyncio.run, args=[network.serve(started)])
    thread.start()
    started.wait()
    try:
        yield network
    finally:
        network.loop.call_soon_threadsafe(network.is_over.set)
        thread.join()
