"""Under `reuse_port`, a gateway that stops leaves its clients to the others on its port, and refuses none of them."""

import asyncio
import ctypes
import socket
import struct
import sys
import time

from aiohttp import web

_HANDSHAKE_SECONDS = 0.25
_QUIET_SECONDS = 1

_SO_ATTACH_FILTER = 26
# Classic BPF, as in socket(7). A listening socket's filter sees each packet from its TCP header on.
_DROP_SYN = (
    (0x30, 0, 0, 13),  # load the flags
    (0x45, 0, 1, 0x02),  # if SYN is among them,
    (0x06, 0, 0, 0),  # drop the packet,
    (0x06, 0, 0, 0xFFFFFFFF),  # or else keep all of it
)


class Handover:
    def __init__(self, app: web.Application) -> None:
        self._server: web.Server | None = None  # once the handover has begun
        self._last_busy = 0.0
        app.on_response_prepare.append(self._end_keep_alive)

    async def begin(self, listening: asyncio.Server, server: web.Server) -> None:
        """Closing a listener resets the connections that Linux has already given it. So it first takes no new ones.

        A client that knocks meanwhile knocks again by itself a second later, and gets another gateway.
        """
        self._server = server
        if sys.platform == "linux":
            program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in _DROP_SYN))
            description = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
            for listener in listening.sockets:
                listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, description)
        await asyncio.sleep(_HANDSHAKE_SECONDS)
        self._last_busy = time.monotonic()

    def expects_more(self, is_busy: bool) -> bool:
        """Whether a client may be about to send on a connection that it has kept. Call it while the requests drain."""
        if is_busy:
            self._last_busy = time.monotonic()
        return bool(self._server and self._server.connections) and time.monotonic() < self._last_busy + _QUIET_SECONDS

    async def _end_keep_alive(self, request: web.Request, response: web.StreamResponse) -> None:
        if self._server:
            response.force_close()
            response.headers["Connection"] = "close"
