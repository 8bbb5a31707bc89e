"""What Codex asks of a provider beyond messages and tools, on an upstream that has only chat."""

import json

import openai
import pytest

from gateway.dialects.responses.compaction import INSTRUCTION
from testbed.harness import HELLO
from testbed.scripted import ANSWER, DONE, ENDING, ROLE, chunk, completion, reply, sse
from tests.support import schemas
from tests.support.dialect_checks import call, dropped_by, events_of, streamed

ROUTE = "/v1/responses"
TRIGGER = {"type": "compaction_trigger"}
WEATHER = {"type": "function", "name": "weather"}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools", "parameters": {"type": "object"}}
CALLED = [
    {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "Rain"},
]


@pytest.fixture
async def upstream(scripted):
    return await scripted()


@pytest.fixture
async def gateway(start_gateway, upstream):
    return await start_gateway(upstream.config(), timeouts={"keepalive": 0.05})


async def output_of(gateway, stream, **fields):
    answer = await gateway.post(ROUTE, {"model": "chat", "stream": stream} | fields)
    assert dropped_by(answer) == set()
    if not stream:
        schemas.validate("Response", answer.json)
        return answer.json["output"]
    events = events_of(answer.body)
    for event in events:
        schemas.validate("ResponseStreamEvent", event)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.completed", done)
    return done


async def test_a_websocket_upgrade_gets_426(gateway):
    assert (await gateway.get(ROUTE, headers={"Connection": "Upgrade", "Upgrade": "websocket"})).status == 426
    assert (await gateway.get(ROUTE)).status == 405


@pytest.mark.parametrize("stream", [False, True])
async def test_a_trigger_gives_one_compaction_that_stands_for_the_conversation(gateway, upstream, stream):
    said = {"reasoning_content": "Briefly.", "content": "It rains."}
    upstream.script = [streamed(said) if stream else reply(completion(said))]
    settings = {"tools": [WEATHER], "tool_choice": "required", "text": {"format": {"type": "json_object"}}}
    (item,) = await output_of(gateway, stream, input=[*HELLO, *CALLED, TRIGGER], **settings)
    await output_of(gateway, stream, input=[item, *HELLO])

    asked, going_on = (seen.body for seen in upstream.requests)
    assert (asked["messages"][-1]["content"], asked["tool_choice"]) == (INSTRUCTION, "none")
    assert (item["type"], "response_format" in asked) == ("compaction", False)
    assert going_on["messages"][0] == {"role": "user", "content": "Summary of the conversation so far:\n\nIt rains."}


async def test_the_compact_route(gateway, upstream):
    responses = gateway.openai().responses
    compacted = await responses.compact(model="chat", input=[*HELLO, *CALLED], instructions="Be brief")
    assert (compacted.object, compacted.usage.total_tokens) == ("response.compaction", 13)
    assert [item.type for item in compacted.output] == ["message", "compaction"]
    assert (await gateway.row())["endpoint"] == "/v1/responses/compact"

    first = await responses.create(model="chat", input=[item.to_dict(warnings=False) for item in compacted.output])
    hello, summary = upstream.requests[-1].body["messages"]
    assert [hello] == HELLO and summary["content"].endswith(ANSWER)
    await responses.compact(model="chat", previous_response_id=first.id)
    assert [message["content"] for message in upstream.requests[-1].body["messages"][2:]] == [ANSWER, INSTRUCTION]
    with pytest.raises(openai.BadRequestError, match="'input' must not be empty"):
        await responses.compact(model="chat")


@pytest.mark.parametrize(("said", "reason"), [({"content": "It ra"}, "length"), ({"content": " "}, "stop")])
async def test_no_history_is_replaced_by_less_than_a_whole_summary(gateway, upstream, said, reason):
    upstream.script = [reply(completion(said, reason)), sse(ROLE, chunk(said), 0.2, chunk(finish_reason=reason), DONE)]
    refused = await gateway.post(f"{ROUTE}/compact", {"model": "chat", "input": "Hello"})
    assert (refused.status, refused.json["error"]["code"]) == (502, "compaction_failed")
    broken = await gateway.post(ROUTE, {"model": "chat", "input": [*HELLO, TRIGGER], "stream": True})
    last = events_of(broken.body)[-1]
    assert (last["type"], last["response"]["output"]) == ("response.failed", [])
    assert (await gateway.row())["outcome"] == "failed"


@pytest.mark.parametrize("stream", [False, True])
async def test_the_client_searches_for_tools(gateway, upstream, stream):
    search = call(0, '{"query": "rain"}', "tool_search")
    upstream.script = [sse(ROLE, chunk(search), 0.15, *ENDING) if stream else reply(completion(search))]
    (item,) = await output_of(gateway, stream, input=HELLO, tools=[SEARCH])
    assert (item["type"], item["execution"], item["arguments"]) == ("tool_search_call", "client", {"query": "rain"})

    tools = [{"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}]
    found = {"type": "tool_search_output", "call_id": item["call_id"], "execution": "client", "tools": tools}
    for same in (item, {"id": item["id"]}):
        await output_of(gateway, stream, input=[*HELLO, same, found], tools=[SEARCH])
        sent = upstream.requests[-1].body
        _, turn, result = sent["messages"]
        assert json.loads(turn["tool_calls"][0]["function"]["arguments"]) == {"query": "rain"}
        assert (result["tool_call_id"], result["content"]) == ("call_0", "These tools can now be called: sky__weather")
        assert [tool["function"]["name"] for tool in sent["tools"]] == ["tool_search", "sky__weather"]


def from_agent(task):
    parts = [{"type": "input_text", "text": "Task:"}, {"type": "encrypted_content", "encrypted_content": task}]
    return {"type": "agent_message", "author": "/root", "recipient": "/root/helper", "content": parts}


async def test_an_agents_message_reaches_the_model(gateway, upstream):
    await output_of(gateway, False, input=[from_agent("Count the files")])
    expected = "Message from agent /root to /root/helper:\nTask:\nCount the files"
    assert upstream.requests[0].body["messages"] == [{"role": "user", "content": expected}]


@pytest.mark.parametrize(
    "item", [from_agent("gAAAAB0x"), {"type": "compaction", "encrypted_content": "gAAAAB0x"}, TRIGGER]
)
async def test_what_no_chat_model_could_read_is_refused(gateway, upstream, item):
    refused = await gateway.post(ROUTE, {"model": "chat", "input": [item, *HELLO]})
    assert (refused.status, upstream.requests) == (400, [])
