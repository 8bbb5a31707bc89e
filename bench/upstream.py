"""An upstream that costs as little as possible: `python -m bench.upstream PORT MODE`.

GET /counts says how many requests and tokens it has served.
"""

import asyncio
import itertools
import json
import random
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

import uvloop

from bench import replies

DIFFERENT_STREAMS = 64  # sent in turn, so that a random field is not the same in the next reply
LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
counts = {"requests": 0, "tokens": 0}


@dataclass(frozen=True)
class Mode:
    make_stream: Callable | None = None  # without it, replies are not streamed
    seconds_per_token: float = 0
    type: str = "openai"  # as the gateway's file names it
    servers: int = 1
    has_tools: bool = False  # it is an MCP server too

    @property
    def hosts(self):
        """One process plays a whole pool, with a loopback address for each member."""
        return [f"127.0.0.{number + 1}" for number in range(self.servers)]


MODES = {
    "plain": Mode(),
    "mcp": Mode(has_tools=True),
    "burst": Mode(replies.regular_stream),
    "paced": Mode(replies.regular_stream, 0.02),
    "held": Mode(replies.regular_stream, 5),
    "random-burst": Mode(replies.obfuscated_stream),
    "random-paced": Mode(replies.obfuscated_stream, 0.02),
    "llamacpp": Mode(replies.llamacpp_stream, type="llamacpp", servers=4),
    "anthropic": Mode(replies.anthropic_stream, type="anthropic"),
}


class Upstream(asyncio.Protocol):
    def __init__(self, mode, streams):
        self.mode = mode
        self.streams = streams
        self.head = b""
        self.unread = None

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        if self.unread is None:
            self.head, found, data = (self.head + data).partition(b"\r\n\r\n")
            if not found:
                return
            length = LENGTH.search(self.head)
            self.unread = int(length[1]) if length else 0
        self.unread -= len(data)
        if self.unread <= 0:
            method, path, _ = self.head.split(b" ", 2)
            self.head, self.unread = b"", None
            if method != b"POST":
                self.transport.write(self.look_up(path))
            elif self.mode.has_tools and b'"tools/list"' in data:  # the gateway's own, before the first call
                self.transport.write(replies.tool_list(json.loads(data)["id"]))
            else:
                self.answer(path)

    def look_up(self, path):
        if path == b"/counts":
            return replies.whole(counts)
        if path == b"/props" and self.mode.type == "llamacpp":
            return replies.whole(replies.PROPS)
        return replies.LOOKUPS.get(path, replies.NOT_FOUND)

    def answer(self, path):
        counts["requests"] += 1
        if not self.mode.make_stream:
            self.transport.write(replies.OTHER_REPLIES.get(path, replies.REPLY))
        elif not self.mode.seconds_per_token:
            self.transport.write(next(self.streams).burst)
        else:
            stream = next(self.streams)
            self.transport.write(stream.opening)
            # Streams keep their own time, as real ones do, so that their tokens do not arrive in step.
            asyncio.get_running_loop().call_later(random.uniform(0, 0.02), self.pace, stream, 0)

    def pace(self, stream, number):
        if self.transport.is_closing():
            return
        counts["tokens"] += 1
        if number + 1 == replies.TOKENS:
            self.transport.write(stream.tokens[number] + stream.ending)
        else:
            self.transport.write(stream.tokens[number])
            asyncio.get_running_loop().call_later(self.mode.seconds_per_token, self.pace, stream, number + 1)


async def main(port, mode_name):
    mode, loop = MODES[mode_name], asyncio.get_running_loop()
    streams = itertools.cycle([mode.make_stream() for _ in range(DIFFERENT_STREAMS)] if mode.make_stream else [])
    server = await loop.create_server(lambda: Upstream(mode, streams), mode.hosts, int(port), backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
