"""A stream whose upstream breaks off is finished by another, and the client sees one stream."""

import json
import re

import anthropic
import pytest
import pytest_asyncio

from testbed.harness import HELLO
from testbed.scripted import CUT, DONE, FOREVER, ROLE, ScriptedUpstream, chunk, failure, sse, text
from tests.support.dialect_checks import WEATHER, call, events_of, message_of, response_of
from tests.support.faults import keys, secret, trail
from tests.support.simulated import Rig, finish_reason

pytestmark = pytest.mark.asyncio(loop_scope="module")

WHOLE = "Café au lait, 😀  twice.\n\nThen the END came."
PRICE = {"input": 1e6, "output": 2e6}
ERROR_EVENT = {"error": {"message": "CUDA error", "code": 500}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]


def pieces(content):
    return re.findall(r"\s*\w+|.|\n", content)


def ending(reason="stop", prompt=20, completion=5):
    usage = {"prompt_tokens": prompt, "completion_tokens": completion}
    return chunk(finish_reason=reason, id="chatcmpl-other"), chunk(choices=[], usage=usage), DONE


def breaks_after(*steps, how=CUT):
    return sse(ROLE, *(text(step) if isinstance(step, str) else step for step in steps), how)


def continuing(whole=WHOLE, echoes=False, thinks=False):
    """A model that always says `whole`, from wherever a final assistant message leaves off, and obeys `stop`."""

    async def behave(request, body):
        last = body["messages"][-1]
        begun = last["content"] if last["role"] == "assistant" else ""
        assert whole.startswith(begun) and begun == begun.rstrip()
        rest = whole[len(begun) :].partition(body.get("stop") or "\0")[0]
        said = [text(piece) | {"id": "chatcmpl-other", "created": 2} for piece in pieces(begun * echoes + rest)]
        thoughts = [chunk({"reasoning_content": "Where was I?"})] * thinks
        return await sse(ROLE, *thoughts, *said, *ending())(request, body)

    return behave


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    async with Rig() as rig:
        first, second = ScriptedUpstream(), ScriptedUpstream()
        first.url, second.url = await rig.serve(first.app()), await rig.serve(second.app())
        can, priced = {"capabilities": {"prefill": True}}, {"name": "paid", "price": PRICE}
        firsts = {"chat": can, "plain": {}, "paid": priced, "free": {}, "lone": {}, "inside": {}}
        seconds = {"chat": can, "plain": {}, "paid": priced | can, "free": can | {"price": PRICE}, "other": can}
        upstreams = [
            first.config("first", models=firsts, private=True, timeouts={"idle": 1}),
            second.config("second", models=seconds, private=True),
            second.config("cloud", models={"inside": can}),
        ]
        routing = {"retries": 0, "cooldown": 0, "fallbacks": {"lone": ["other"]}}
        yield await rig.gateway(tmp_path_factory.mktemp("resuming"), upstreams, routing=routing), first, second


@pytest.fixture
def gateway(running):
    return running[0]


@pytest.fixture
def first(running):
    return cleared(running[1])


@pytest.fixture
def second(running):
    return cleared(running[2])


def cleared(upstream):
    upstream.script.clear()
    upstream.requests.clear()
    upstream.default = continuing()
    return upstream


def is_cut(reply):
    return "is incomplete" in reply.events[-1]["error"]["message"] and not any(
        each["finish_reason"] for each in reply.choices
    )


BREAKS = {
    "cut": CUT,
    "stall": FOREVER,
    "error event": ERROR_EVENT,
    "early end": b"",
    "garbage": b"data: {broken\n\n",
    "wrong type": chunk({"content": " noir", "tool_calls": 5}),
    "Groq's error": chunk(finish_reason="stop", x_groq={"error": "over_capacity"}),
}


@pytest.mark.parametrize("how", BREAKS.values(), ids=BREAKS)
async def test_another_upstream_finishes_the_answer(gateway, first, second, how):
    first.script.append(breaks_after("Café", " au", " lait", how=how))
    reply = await gateway.chat(stream=True, max_tokens=50, stream_options={"include_usage": True})

    assert (reply.text, finish_reason(reply), reply.events[-1]) == (WHOLE, "stop", "[DONE]")
    assert len({(event["id"], event["created"], event["model"]) for event in reply.events[:-1]}) == 1
    assert sum("role" in choice["delta"] for choice in reply.choices) == 1
    before, _, after = reply.body.partition(b": x-gateway-resumed: second\n")
    assert b" lait" in before and b"twice" in after
    asked = second.requests[0].body
    assert (asked["messages"], asked["max_tokens"]) == ([*HELLO, {"role": "assistant", "content": "Café au lait"}], 47)

    usage, row = reply.events[-2]["usage"], await gateway.row(reply.id)
    assert (
        (usage["prompt_tokens"], usage["completion_tokens"])
        == (17, 8)
        == (row["prompt_tokens"], row["completion_tokens"])
    )
    assert (row["outcome"], row["response_text"], row["upstream"]) == ("ok", WHOLE, "second")
    attempts = await gateway.attempts(reply.id)
    assert [(each["outcome"], each["resumed_at"]) for each in attempts] == [("truncated", None), ("ok", 12)]


@pytest.mark.parametrize("way", ["continued", "echoed", "repeated"])
async def test_a_cut_at_any_byte_gives_the_whole_answer(gateway, first, second, way):
    said = re.findall(r"(?s).{1,3}", WHOLE[:26])
    stream = b"".join(
        b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": piece}}]}, ensure_ascii=False).encode()
        for piece in said
    )
    second.default = continuing(echoes=way == "echoed")
    # Too short a prefill cannot be told from its echo, unless the upstream's type is known.
    start = stream.index(b"u l") if way == "echoed" else 0
    for length in range(start, len(stream) + 1):
        first.script.append(sse(stream[:length]))
        reply = await gateway.chat(stream=True, temperature=0, model="plain" if way == "repeated" else "chat")
        assert (reply.text, finish_reason(reply)) == (WHOLE, "stop"), length


async def test_messages_and_responses_go_on_in_the_open_block(gateway, first, second):
    thought = chunk({"reasoning_content": "Hm."})
    first.default, second.default = breaks_after(thought, "Café", " au "), continuing(thinks=True)
    asked = {"model": "chat", "stream": True}

    message = message_of(
        events_of((await gateway.post("/v1/messages", asked | {"max_tokens": 99, "messages": HELLO})).body)
    )
    assert [block.get("text") or block["thinking"] for block in message["content"]] == ["Hm.", WHOLE]
    response = response_of(events_of((await gateway.post("/v1/responses", asked | {"input": "Hi"})).body))
    assert [item["content"][0]["text"] for item in response["output"]] == ["Hm.", WHOLE]

    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="any") as client:
        begun = [*HELLO, {"role": "assistant", "content": "Café"}]
        first.default = breaks_after(" au", " lait")
        async with client.messages.stream(model="chat", max_tokens=99, messages=begun) as events:
            assert "Café" + await events.get_final_text() == WHOLE


async def test_a_completion_continues_its_prompt_anywhere(gateway, first, second):
    first.default = sse(chunk(choices=[{"text": " one "}]), CUT)
    second.default = sse(chunk(choices=[{"text": "two"}]), chunk(choices=[{"finish_reason": "stop"}]), DONE)
    reply = await gateway.post("/v1/completions", {"model": "plain", "prompt": "Count:", "stream": True})
    assert ("".join(choice["text"] for choice in reply.choices), second.requests[0].body["prompt"]) == (
        " one two",
        "Count: one ",
    )
    events = (
        await gateway.post("/goinfer/completion", {"model": {"name": "plain"}, "prompt": "Count:", "stream": True})
    ).events
    assert events[-1]["data"]["text"] == " one two"


async def test_a_stop_sequence_across_the_cut_still_stops(gateway, first, second):
    begun = WHOLE[: WHOLE.index("END") + 2]
    first.script.append(breaks_after(begun))
    reply = await gateway.chat(stream=True, stop="END")
    assert (reply.text, finish_reason(reply)) == (begun, "stop")


async def test_a_tool_call_under_way_is_asked_for_again_and_keeps_its_id(gateway, first, second):
    first.default = breaks_after("Let me see.", chunk(call(0, '{"city": "Pa', "weather")))
    again = call(0, '{"city"', "weather")
    again["tool_calls"][0] |= {"id": "another", "extra_content": {"google": {"thought_signature": "again"}}}
    second.default = sse(
        ROLE, text("Let me"), text(" see."), chunk(again), chunk(call(0, ': "Paris"}')), *ending("tool_calls")
    )
    async with gateway.openai().chat.completions.stream(model="chat", messages=HELLO, tools=TOOLS, seed=1) as stream:
        message = (await stream.get_final_completion()).choices[0].message
    (made,) = message.tool_calls
    assert (message.content, made.id, made.function.arguments) == ("Let me see.", "call_0", '{"city": "Paris"}')
    assert "extra_content" not in made.to_dict()
    assert second.requests[0].body["messages"] == HELLO
    assert is_cut(await gateway.chat(stream=True, tools=TOOLS))


async def test_arguments_that_the_client_has_not_seen_are_replaced(gateway, first, second):
    first.default = breaks_after(chunk(call(0, '{"city": "Rom', "weather")), chunk(call(1, "{", "clock")))
    second.default = sse(ROLE, chunk(call(0, '{"city": "Oslo"}', "weather")), *ending("tool_calls"))
    asked = {"model": "chat", "stream": True, "max_tokens": 99, "messages": HELLO}
    reply = await gateway.post("/v1/messages", asked)
    assert [block["input"] for block in message_of(events_of(reply.body))["content"]] == [{"city": "Oslo"}]
    assert "Rom" not in (await gateway.row(reply.id))["response_json"]

    second.default = sse(ROLE, chunk(call(0, "{}", "clock")), *ending("tool_calls"))
    assert events_of((await gateway.post("/v1/messages", asked)).body)[-1]["type"] == "error"


@pytest.mark.parametrize("other", ["Café noir", "Café", "Caf"])
async def test_a_repetition_that_differs_ends_with_the_error(gateway, first, second, other):
    first.default, second.default = breaks_after("Café", " au"), continuing(other)
    reply = await gateway.chat(model="plain", stream=True, temperature=0)
    assert (reply.text, is_cut(reply)) == ("Café au", True)
    assert await trail(gateway, reply) == [("first", "reset"), ("second", "diverged")]
    row = await gateway.row(reply.id)
    assert (row["outcome"], row["response_text"]) == ("truncated", "Café au")


@pytest.mark.parametrize(("delivered", "rest"), [("The", "The cat sat"), ("0,0,0,", "0,0,0,1")])
async def test_what_may_or_may_not_be_an_echo_is_not_guessed_at(gateway, first, second, delivered, rest):
    first.default, second.default = breaks_after(delivered), sse(ROLE, text(rest), *ending())
    reply = await gateway.chat(stream=True)
    assert (reply.text, is_cut(reply)) == (delivered, True)


async def test_a_continuation_that_drops_the_delivered_space_is_not_joined(gateway, first, second):
    first.default, second.default = breaks_after("the "), continuing("theory")
    assert is_cut(await gateway.chat(stream=True))


@pytest.mark.parametrize(
    ("fields", "steps"),
    [
        ({"model": "plain"}, ["Café"]),
        ({"n": 2, "temperature": 0}, ["Café"]),
        ({"response_format": {"type": "json_object"}}, ["{"]),
        ({"max_tokens": 2}, ["Café", " au"]),
        ({}, [chunk({"reasoning_content": "Hm"})]),
        ({"temperature": 0}, ["Café", chunk(finish_reason="content_filter"), ERROR_EVENT]),
        ({}, ["Café", {"error": {"message": "No", "code": "content_policy_violation"}}]),
        ({}, ["Café", {"error": {"message": "No", "type": "content_filter"}}]),
        ({}, ["Café", {"error": {"code": 502, "metadata": {"error_type": "content_policy_violation"}}}]),
        ({}, ["Café", {"choices": [{"index": 0, "content_filter_results": {"hate": {"filtered": True}}}]}]),
        ({"temperature": 0, "model": "free"}, ["Café"]),
        ({"temperature": 0, "model": "inside"}, ["Café"]),
        ({"temperature": 0, "model": "lone"}, ["Café"]),
    ],
    ids=[
        *("cannot", "n", "json", "limit", "reasoning", "verdict", "verdict's code", "verdict's type", "in metadata"),
        *("verdict without finish", "would cost", "would leave", "other model"),
    ],
)
async def test_nobody_else_is_asked(gateway, first, second, fields, steps):
    first.default = breaks_after(*steps)
    assert is_cut(await gateway.chat(stream=True, **fields))
    assert not second.requests


async def test_the_cost_is_the_sum_of_the_attempts(gateway, first, second):
    first.default = breaks_after("Café")
    reply = await gateway.chat(model="paid", stream=True)
    costs = [attempt["cost"] for attempt in await gateway.attempts(reply.id)]
    assert (costs, (await gateway.row(reply.id))["cost"]) == ([6 + 2 * 2, 20 + 2 * 5], 40)


async def test_a_refused_continuation_leaves_the_client_with_the_first_error(gateway, first, second):
    first.default, second.default = breaks_after("Café"), failure(400, "no prefill with thinking")
    reply = await gateway.chat(stream=True)
    assert (is_cut(reply), "'first'" in reply.events[-1]["error"]["message"]) == (True, True)


async def test_resume_any_retries_and_the_bound(first, second, tmp_path):
    async def one_more_piece(request, body):
        return await breaks_after(f"{len(body['messages'][-1]['content'])},")(request, body)

    first.default = second.default = one_more_piece
    can = {"capabilities": {"prefill": True}}
    upstreams = first.config("box", private=True, models={"chat": can}), second.config("cloud", models={"big": can})
    routing = {"resume": "any", "retries": 5, "cooldown": 0, "fallbacks": {"chat": ["big"]}}
    async with Rig() as rig:
        entries = keys("all") + keys("legal", private_only=True)
        gateway = await rig.gateway(tmp_path, list(upstreams), routing=routing, keys=entries)

        reply = await gateway.chat(secret("all"), stream=True)
        assert (reply.text, is_cut(reply)) == ("5,2,4,6,", True)
        assert [name for name, _ in await trail(gateway, reply)] == ["box", "cloud", "box", "box"]
        private = await gateway.chat(secret("legal"), stream=True)
        assert [name for name, _ in await trail(gateway, private)] == ["box"] * 4

        await gateway.reload(gateway.config | {"routing": routing | {"resume": "never"}})
        assert len(await trail(gateway, await gateway.chat(secret("all"), stream=True, temperature=0))) == 1


async def test_a_stream_does_not_go_back_to_an_upstream_that_stalled_or_on_after_too_much(first, tmp_path):
    can = {"name": "same", "capabilities": {"prefill": True}}
    box = first.config("box", models={"chat": can, "alias": can}, timeouts={"idle": 0.5})
    settings = {"routing": {"retries": 2, "fallbacks": {"chat": ["alias"]}}, "limits": {"max_body_mb": 1}}
    async with Rig() as rig:
        gateway = await rig.gateway(tmp_path, [box], **settings)
        for how, code in ((FOREVER, "timeout"), (text("x" * 2**21), "bad_reply")):
            first.script.append(breaks_after("Café", " au", how=how))
            reply = await gateway.chat(stream=True)
            assert (is_cut(reply), await trail(gateway, reply)) == (True, [("box", code)])
