"""Slow clients and endless upstreams are bounded in memory and time."""

import asyncio
import json

import psutil
from aiohttp import web

from testbed.harness import HELLO, until
from testbed.scripted import ANSWER, ENDING, ROLE, chunk, completion, reply, sse, text
from tests.support.faults import raw_post, read_to_end, refusal, trail

MB = 2**20
CANCELLED = {"outcome": "cancelled"}
STREAM = json.dumps({"model": "chat", "messages": HELLO, "stream": True}).encode()
BUFFERED = json.dumps({"model": "chat", "messages": HELLO}).encode()


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


class Endless:
    """A behaviour that sends `start`, and then `piece` for as long as anybody reads."""

    def __init__(self, start, piece, status=200):
        self.start, self.piece, self.status, self.sent = start, piece, status, 0

    async def __call__(self, request, body):
        response = web.StreamResponse(status=self.status)
        await response.prepare(request)
        await response.write(self.start)
        while True:
            await response.write(self.piece)
            self.sent += len(self.piece)
            await asyncio.sleep(0)


def is_connected(gateway, client):
    return any(each.raddr == client.getsockname() for each in psutil.Process(gateway.process.pid).net_connections())


async def test_an_endless_reply_is_cut_at_max_body_mb(start_gateway, scripted):
    cases = {
        "event": Endless(b'data: {"choices": "', b"x" * 65536),
        "body": Endless(b'{"choices": "', b"x" * 65536),
        "lines": Endless(b"", b"data: x\n" * 8192),
        "empty-chunks": Endless(event(ROLE), event(chunk()) * 400),
        "text": Endless(event(ROLE), event(text("x" * 65536))),
        "arguments": Endless(event(ROLE), event(chunk({"tool_calls": [{"function": {"arguments": "x" * 65536}}]}))),
        "error": Endless(b"", b"x" * 65536, status=500),
    }
    upstream = await scripted(default=lambda request, body: cases[body["model"]](request, body))
    gateway = await start_gateway(upstream.config(), limits={"max_body_mb": 1}, routing={"retries": 0})

    for name, endless in cases.items():
        ended = await gateway.chat(model=name, stream=name != "body")
        if name in ("text", "arguments"):
            assert "max_body_mb" in ended.events[-1]["error"]["message"]
        else:
            assert refusal(ended) == (502, "upstream_error"), name
        assert await trail(gateway, ended) == [("up", "server_error" if name == "error" else "bad_reply")]
        await until(lambda: upstream.active == 0)
        assert endless.sent < 32 * MB  # the limit, and what the system's socket buffers hold


async def test_endless_padding_is_bounded_in_time_and_holds_nobody_up(start_gateway, scripted):
    upstream = await scripted(Endless(b"", b": ping\n\n" * 512), Endless(b"", b" " * 4096))
    gateway = await start_gateway(upstream.config(timeouts={"total": 1}))
    padded = asyncio.gather(gateway.chat(stream=True), gateway.chat())
    await until(lambda: len(upstream.requests) == 2)
    assert (await gateway.chat()).text == ANSWER
    assert [refusal(each) for each in await padded] == [(504, "upstream_timeout")] * 2


async def test_an_event_or_a_body_up_to_max_body_mb_passes(start_gateway, scripted):
    large = "x" * (4 * MB - 4096)
    upstream = await scripted(sse(ROLE, text(large), *ENDING), reply(completion({"content": large})))
    gateway = await start_gateway(upstream.config(), limits={"max_body_mb": 4})
    for stream in (True, False):
        answered = await gateway.chat(stream=stream)
        assert len(answered.text) == len(large) and (await gateway.row(answered.id))["outcome"] == "ok"


async def test_a_stalled_client_slows_the_upstream_and_is_dropped(start_gateway, scripted):
    endless = Endless(event(ROLE), event(text("x" * 65536)))
    upstream = await scripted(endless, reply(completion({"content": "x" * 16 * MB})))
    gateway = await start_gateway(
        upstream.config(max_concurrency=1, timeouts={"idle": 30}), timeouts={"idle": 0.5}, limits={"max_body_mb": 500}
    )

    for count, body in enumerate((STREAM, BUFFERED), 1):
        async with raw_post(gateway.url, body) as client:
            await until(lambda count=count: len(upstream.requests) == count)
            await until(lambda client=client: not is_connected(gateway, client))
            # A whole answer is committed as `ok` before it leaves, and corrected once the client is dropped.
            await until(lambda count=count: gateway.sql("SELECT outcome FROM requests") == [CANCELLED] * count)

    assert upstream.requests[0].was_abandoned and endless.sent < 64 * MB
    assert (await gateway.chat()).text == ANSWER


async def test_a_slow_client_is_not_taken_for_a_silent_upstream(start_gateway, scripted):
    upstream = await scripted(sse(ROLE, *[text("x" * MB)] * 12, *ENDING))
    gateway = await start_gateway(upstream.config(timeouts={"idle": 1}))

    async with gateway.open_stream() as response:
        await asyncio.sleep(1.5)
        assert (await response.read()).endswith(b"data: [DONE]\n\n")


async def test_a_cancellation_adds_nothing_to_a_reply_that_is_on_its_way(start_gateway, scripted):
    large = "x" * 12 * MB
    upstream = await scripted(reply(completion({"content": large})))
    gateway = await start_gateway(upstream.config())

    async with raw_post(gateway.url, BUFFERED) as client:
        start = await asyncio.get_running_loop().sock_recv(client, 1024)
        (running,) = gateway.sql("SELECT id FROM requests")
        assert (await gateway.post(f"/v1/requests/{running['id']}/cancel")).status == 200
        await until(lambda: not is_connected(gateway, client))
        received = start + await asyncio.wait_for(read_to_end(client), 20)

    assert received.count(b"HTTP/1.1 ") == 1


async def test_a_slow_upload_is_refused_however_steadily_it_trickles(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config(), timeouts={"idle": 0.3})
    loop = asyncio.get_running_loop()

    async with raw_post(gateway.url, b"{", length=100_000) as client:
        answer = asyncio.ensure_future(loop.sock_recv(client, 4096))
        while not (await asyncio.wait([answer], timeout=0.05))[0]:
            await loop.sock_sendall(client, b" ")
        assert answer.result().startswith(b"HTTP/1.1 408")

    row = await gateway.row()
    assert (row["status"], row["outcome"]) == (408, "rejected") and not upstream.requests


async def test_an_endless_upload_is_refused_at_max_body_mb(start_gateway, scripted):
    async def endless():
        while True:
            yield b" " * 65536
            await asyncio.sleep(0)

    gateway = await start_gateway((await scripted()).config(), limits={"max_body_mb": 1})
    assert refusal(await gateway.post("/v1/chat/completions", endless())) == (413, "request_too_large")
