"""An OpenAI-format upstream that costs as little as possible: `python -m bench.upstream PORT plain|burst|paced|held`.

GET /counts says how many requests and tokens it has served.
"""

import asyncio
import json
import random
import re
import sys

import uvloop

TOKENS = 100
SECONDS_PER_TOKEN = {"paced": 0.02, "held": 5}
WORDS = "The quick brown fox jumps over the lazy dog and runs on".split()  # noqa: SIM905
TEXTS = [f" {WORDS[number % len(WORDS)]}" for number in range(TOKENS)]
USAGE = {"prompt_tokens": 250, "completion_tokens": TOKENS, "total_tokens": 250 + TOKENS}
ENVELOPE = {"id": "chatcmpl-0123456789abcdef", "created": 1700000000, "model": "behind"}
LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
counts = {"requests": 0, "tokens": 0}


def whole(value):
    body = json.dumps(value, separators=(",", ":")).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def frame(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(delta, finish_reason=None, **fields):
    choices = [{"index": 0, "delta": delta, "finish_reason": finish_reason}]
    data = ENVELOPE | {"object": "chat.completion.chunk", "choices": choices} | fields
    return b"data: %b\n\n" % json.dumps(data, separators=(",", ":")).encode()


CHOICE = {"index": 0, "message": {"role": "assistant", "content": "".join(TEXTS)}, "finish_reason": "stop"}
REPLY = whole(ENVELOPE | {"object": "chat.completion", "choices": [CHOICE], "usage": USAGE})
OTHER_REPLIES = {
    b"/v1/completions": whole(ENVELOPE | {"choices": [{"text": "Hi", "finish_reason": "stop"}], "usage": USAGE}),
    b"/v1/embeddings": whole({"data": [{"embedding": [1.0]}]}),
    b"/generate": whole({"generated_text": "Hi", "details": {"finish_reason": "eos_token", "generated_tokens": 1}}),
}
OPENING = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n" + frame(
    event({"role": "assistant", "content": ""})
)
FRAMES = [frame(event({"content": text})) for text in TEXTS]
ENDING = frame(event({}, "stop")) + frame(event({}, choices=[], usage=USAGE)) + frame(b"data: [DONE]\n\n") + frame(b"")
BURST = OPENING + b"".join(FRAMES) + ENDING


class Upstream(asyncio.Protocol):
    def __init__(self, mode):
        self.mode = mode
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
            self.answer(path) if method == b"POST" else self.transport.write(whole(counts))

    def answer(self, path):
        counts["requests"] += 1
        if self.mode in SECONDS_PER_TOKEN:
            self.transport.write(OPENING)
            # Streams keep their own time, as real ones do, so that their tokens do not arrive in step.
            asyncio.get_running_loop().call_later(random.uniform(0, 0.02), self.pace, 0)
        else:
            self.transport.write(OTHER_REPLIES.get(path, REPLY) if self.mode == "plain" else BURST)

    def pace(self, number):
        if self.transport.is_closing():
            return
        counts["tokens"] += 1
        if number + 1 == TOKENS:
            self.transport.write(FRAMES[number] + ENDING)
        else:
            self.transport.write(FRAMES[number])
            asyncio.get_running_loop().call_later(SECONDS_PER_TOKEN[self.mode], self.pace, number + 1)


async def main(port, mode):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Upstream(mode), "127.0.0.1", int(port), backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
