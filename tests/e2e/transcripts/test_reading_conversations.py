"""A conversation that the official SDKs hold reads back without its history repeated."""

import json

from testbed.scripted import completion, reply
from tests.support.three_dialects import DIALECTS, Conversation


def calling(number):
    function = {"name": "weather", "arguments": '{"city": "Zürich", "days": 2}'}
    calls = [{"id": f"call_{number}", "type": "function", "function": function}]
    message = {"content": f"Looking {number}. ", "reasoning_content": "Hm.", "tool_calls": calls}
    return reply(completion(message, "tool_calls"))


async def test_each_dialect_goes_on_from_its_last_reply(scripted, start_gateway):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config())
    for dialect in DIALECTS:
        conversation = Conversation(gateway.url, dialect, tools=True)
        for number in range(3):
            upstream.default = calling(f"{dialect}{number}")
            (call_id,) = (await conversation.ask("behind")).call_ids
            conversation.add_result(call_id, "And tomorrow?")
        shown = await gateway.command(
            "show", "--conversation", (await gateway.row())["conversation_id"], "--format=jsonl"
        )
        turns = list(map(json.loads, shown.stdout.splitlines()))
        assert [turn["kind"] for turn in turns] == ["opening", "continued", "continued"], dialect
        assert [len(turn["messages"]) for turn in turns] == [1, 2, 2], dialect
