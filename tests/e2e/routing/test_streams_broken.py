"""After the commit point: a damaged answer never looks whole, and nobody else is asked."""

import asyncio

import openai
import pytest

from testbed.harness import HELLO, until
from testbed.scripted import CUT, DONE, ENDING, FOREVER, ROLE, after, chunk, reply, sse, text
from tests.support.faults import rest_of, trail

START = (ROLE, text("Hel"), text("lo"))
# A model's name: how its stream goes on, and the attempt's error code.
BREAKS = {
    "cut": ((CUT,), "reset"),
    "eof": ((), "reset"),
    "done-without-finish": ((DONE,), "reset"),
    "half-an-event": ((b'data: {"choices": [{"delta": {"content": "x',), "reset"),
    "unreadable": ((b"data: {oops\n\n", *ENDING), "bad_reply"),
    "error-event": (({"error": {"message": "oom"}}, *ENDING), "server_error"),
    "error-after-finish": ((chunk(finish_reason="stop"), {"error": {"message": "oom"}}, DONE), "server_error"),
    "stall": ((FOREVER,), "timeout"),
    "only-comments": ((b": ping\n\n", 0.05) * 2000, "timeout"),
}


async def test_a_broken_stream_ends_in_one_error_event(start_gateway, scripted):
    async def broken(request, body):
        return await sse(*START, *BREAKS[body["model"]][0])(request, body)

    first, spare = await scripted(default=broken), await scripted()
    gateway = await start_gateway(first.config(timeouts={"idle": 1}), spare.config("spare"))

    replies = await asyncio.gather(*(gateway.chat(model=name, stream=True) for name in BREAKS))

    for streamed, (name, (_, code)) in zip(replies, BREAKS.items(), strict=True):
        assert (streamed.status, streamed.text) == (200, "Hello"), name
        assert [event for event in streamed.events if "choices" not in event] == [streamed.events[-1]]
        assert streamed.events[-1]["error"]["code"] == ("upstream_timeout" if code == "timeout" else "upstream_error")
        assert not any(choice["finish_reason"] for choice in streamed.choices)
        row = await gateway.row(streamed.id)
        assert (row["outcome"], row["response_text"], row["finish_reason"]) == ("truncated", "Hello", None)
        assert await trail(gateway, streamed) == [("up", code)]
    assert not spare.requests
    with pytest.raises(openai.APIError, match="incomplete"):
        async for _ in await gateway.openai().chat.completions.create(model="cut", messages=HELLO, stream=True):
            pass


async def test_a_stream_that_lacks_only_its_end_marker_is_whole(start_gateway, scripted):
    endings = [(), (CUT,), (FOREVER,)]
    upstream = await scripted(*(sse(*START, chunk(finish_reason="stop"), *ending) for ending in endings))
    gateway = await start_gateway(upstream.config(timeouts={"idle": 0.5}))

    for _ in endings:
        streamed = await gateway.chat(stream=True)
        assert (streamed.text, streamed.choices[-1]["finish_reason"], streamed.events[-1]) == (
            "Hello",
            "stop",
            "[DONE]",
        )
        assert (await gateway.row(streamed.id))["outcome"] == "ok"


async def test_comments_do_not_keep_a_finished_stream_open(start_gateway, scripted):
    upstream = await scripted(sse(*START, chunk(finish_reason="stop"), *(b": ping\n\n", 0.05) * 2000))
    gateway = await start_gateway(upstream.config(timeouts={"idle": 0.5, "total": 2}))

    streamed = await asyncio.wait_for(gateway.chat(stream=True), 10)

    assert (streamed.text, streamed.events[-1]) == ("Hello", "[DONE]")


async def test_text_that_follows_a_finish_reason_is_waited_for(start_gateway, scripted):
    upstream = await scripted(sse(*START, chunk(finish_reason="stop"), *(text("o"), 0.1) * 15, DONE))
    gateway = await start_gateway(upstream.config(timeouts={"idle": 1}))
    assert (await gateway.chat(stream=True)).text == "Hello" + "o" * 15


async def test_total_ends_a_stream_that_keeps_trickling(start_gateway, scripted):
    upstream = await scripted(sse(ROLE, *(text("x"), 0.02) * 5000))
    gateway = await start_gateway(upstream.config(timeouts={"total": 1}))

    streamed = await gateway.chat(stream=True)

    assert "timeouts.total" in streamed.events[-1]["error"]["message"]
    await until(lambda: upstream.requests[0].was_abandoned)


async def test_a_buffered_reply_from_a_broken_stream_fails_over(start_gateway, scripted):
    first = await scripted(sse(*START, CUT), reply(b'{"choices": [{"message": {"content": "Hel'))
    gateway = await start_gateway(first.config(), (await scripted()).config("spare"))
    assert await trail(gateway, await gateway.chat()) == [("up", "reset"), ("up", "bad_reply"), ("spare", "ok")]


async def test_a_client_that_leaves_closes_the_upstream_call(start_gateway, scripted):
    upstream = await scripted(sse(*START, FOREVER), after(FOREVER))
    gateway = await start_gateway(upstream.config(max_concurrency=1))

    async with gateway.open_stream() as response:
        await response.content.readuntil(b'"lo"')
        response.close()
    row = await gateway.row(response.headers["x-request-id"])
    assert (row["outcome"], row["response_text"]) == ("cancelled", "Hello")

    waiting = asyncio.create_task(gateway.chat())
    await until(lambda: len(upstream.requests) == 2)
    waiting.cancel()
    row = await gateway.row()
    assert (row["outcome"], row["status"]) == ("cancelled", 499)
    assert [attempt["outcome"] for attempt in await gateway.attempts()] == ["cancelled"]
    await until(lambda: all(seen.was_abandoned for seen in upstream.requests))
    async with gateway.open_stream() as response:
        assert (await rest_of(response)).events[-1] == "[DONE]"


async def test_a_stream_with_fewer_choices_than_n_does_not_look_whole(start_gateway, scripted):
    upstream = await scripted(default=sse(ROLE, text("Hello"), *ENDING))
    gateway = await start_gateway(upstream.config())

    streamed = await gateway.chat(stream=True, n=2)
    assert "fewer choices" in streamed.events[-1]["error"]["message"]
    assert not any(choice["finish_reason"] for choice in streamed.choices)
    assert (await gateway.row(streamed.id))["outcome"] == "truncated"

    whole = await gateway.chat(n=2)
    assert (whole.text, whole.headers["x-gateway-dropped-params"]) == ("Hello", "n")
