"""Which stop sequence ended an answer on llama-server: the real one, and a script for what its model cannot do."""

import pytest

from testbed.harness import until
from testbed.scripted import ENDING, FOREVER, USAGE, chunk, sse
from testbed.scripted import reply as replying
from tests.support.dialect_checks import events_of, message_of

COUNT = [{"role": "user", "content": "Count from 1 to 9, with commas."}]
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


async def message(gateway, stream, stops, **fields):
    sent = {"model": "chat", "max_tokens": 64, "messages": COUNT, "stream": stream, "stop_sequences": stops} | fields
    reply = await gateway.post("/v1/messages", sent)
    assert reply.status == 200, reply.body
    return message_of(events_of(reply.body)) if stream else reply.json


@pytest.mark.parametrize(
    ("stops", "fields", "reason", "sequence"),
    [
        (["3"], {}, "stop_sequence", "3"),
        (["zebra", "2, 3", "5"], {}, "stop_sequence", "2, 3"),
        (["1"], {}, "stop_sequence", "1"),
        (["3"], {"max_tokens": 7}, "stop_sequence", "3"),
        (["4"], {"messages": [*COUNT, {"role": "assistant", "content": "1, 2"}]}, "stop_sequence", "4"),
        (["ari"], {"messages": FRANCE}, "stop_sequence", "ari"),
        (["zebra"], {"messages": FRANCE}, "end_turn", None),
        (["zebra"], {"max_tokens": 4}, "max_tokens", None),
    ],
)
async def test_the_answer_and_its_usage_are_the_servers_own(start_gateway, llama_url, stops, fields, reason, sequence):
    gateway = await start_gateway({"name": "cpu", "type": "llamacpp", "url": llama_url})
    fields = {"messages": COUNT, "max_tokens": 64, "temperature": 0} | fields
    own = await gateway.chat(stop=stops, **fields)  # here the server applies them
    for stream in (False, True):
        answer = await message(gateway, stream, stops, **fields)
        assert (answer["stop_reason"], answer["stop_sequence"]) == (reason, sequence)
        assert "".join(block["text"] for block in answer["content"]) == (own.text or "")
        row = await gateway.row()
        assert (row["outcome"], row["usage_estimated"]) == ("ok", 0)
        for name in ("prompt_tokens", "completion_tokens"):
            assert row[name] == own.json["usage"][name]


def chunks(*deltas, finish_reason="stop"):
    """The counts come only at the end."""
    return sse(*map(chunk, deltas), chunk(finish_reason=finish_reason), *ENDING[1:])


@pytest.mark.parametrize("stream", [False, True])
async def test_only_the_text_is_searched_and_what_was_held_back_keeps_its_place(start_gateway, scripted, stream):
    call = {"index": 0, "id": "1", "function": {"name": "f", "arguments": '{"a": "END"}'}}
    upstream = await scripted(
        chunks({"reasoning_content": "END"}, {"content": "So E"}, {"tool_calls": [call]}, finish_reason="tool_calls"),
        chunks({"content": "So E"}, finish_reason="length"),
        chunks({"content": "So E"}, {"content": "ND or"}, {"tool_calls": [call]}, finish_reason="tool_calls"),
        replying({"choices": [{"message": {"content": "So END or"}, "finish_reason": "length"}]}),
    )
    gateway = await start_gateway(upstream.config(type="llamacpp"))
    thinking, text, use = (await message(gateway, stream, ["END"]))["content"]
    assert (thinking["thinking"], text["text"], use["input"]) == ("END", "So E", {"a": "END"})
    assert (await message(gateway, stream, ["END"]))["content"][0]["text"] == "So E"
    without_counts, whole = await message(gateway, stream, ["END"]), await message(gateway, stream, ["END"])
    for answer in (without_counts, whole):
        assert (answer["content"], answer["stop_sequence"]) == (
            [{"type": "text", "text": "So ", "citations": None}],
            "END",
        )
    assert without_counts["usage"]["output_tokens"] == USAGE["completion_tokens"]


async def test_a_match_ends_the_generation(start_gateway, scripted):
    upstream = await scripted(sse(chunk({"content": "So END"}, timings={"prompt_n": 5, "predicted_n": 2}), FOREVER))
    gateway = await start_gateway(upstream.config(type="llamacpp"))
    assert (await message(gateway, False, ["END"]))["usage"]["output_tokens"] == 2
    await until(lambda: upstream.requests[0].was_abandoned)


@pytest.mark.parametrize(
    "settings", [{"drop_params": ["timings_per_token"]}, {"models": {"chat": {"defaults": {"n": 2}}}}]
)
async def test_some_settings_leave_the_sequences_to_the_server(start_gateway, scripted, settings):
    upstream = await scripted()
    await message(await start_gateway(upstream.config(type="llamacpp", **settings)), False, ["END"])
    assert upstream.requests[0].body["stop"] == ["END"]
