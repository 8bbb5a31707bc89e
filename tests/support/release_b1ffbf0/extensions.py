"""A gateway with extra upstream types and routes, written against the release's docs/architecture.md."""

import json

from ask import Ask

from gateway import cli, dialects, upstreams
from gateway.core.call import Call
from gateway.core.errors import Fault, UpstreamError
from gateway.core.validate import check_request
from gateway.dialects.base import Dialect
from gateway.upstreams.base import Adapter
from gateway.upstreams.exchange import Exchange


class Spell(Adapter):
    """Streams the last message back a letter at a time. It never finishes "cut", and refuses "busy"."""

    async def answer(self, exchange: Exchange):
        word = exchange.body["messages"][-1]["content"]
        if word == "busy":
            raise UpstreamError(Fault.UNAVAILABLE, "is busy", detail="try later")
        for letter in word:
            exchange.stream.add({"choices": [{"delta": {"content": letter}}]})
            await exchange.flush()
        if word != "cut":
            exchange.stream.add({"choices": [{"delta": {}, "finish_reason": "stop"}]})
            await exchange.flush()


class Pieces(Dialect):
    """Passes on the client's own messages, and streams each piece of text as an event."""

    def parse(self, body, callable_models):
        inner = body | {"stream": True}
        check_request("chat", inner)
        return Call("chat", inner)

    def chunks(self, chunks):
        pieces = [choice["delta"].get("content") for chunk in chunks for choice in chunk.choices()]
        return b"".join(event({"piece": piece}) for piece in pieces if piece)

    def stream_end(self, reply):
        return event({"whole": reply["choices"][0]["message"]["content"]})


class Verbatim(Pieces):
    """Streams the chunks as they are."""

    def chunks(self, chunks):
        return b"".join(chunk.encode() for chunk in chunks)


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


if __name__ == "__main__":
    upstreams.TYPES["say"] = "say:Say"
    upstreams.TYPES["spell"] = "__main__:Spell"
    dialects.ROUTES["/ask"] = Ask
    dialects.ROUTES["/pieces"] = Pieces
    dialects.ROUTES["/verbatim"] = Verbatim
    cli.main()
