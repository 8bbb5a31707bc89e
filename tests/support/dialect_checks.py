"""What the dialects' tests share: the grammar of each event stream, and the pieces of a scripted answer."""

import json
import re
from typing import Any

from testbed.scripted import DONE, ROLE, USAGE, chunk, sse
from tests.support.schemas import validate_anthropic_event

Json = dict[str, Any]

WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_MESSAGES_ORDER = re.compile(
    r"message_start (content_block_start (content_block_delta )+content_block_stop )*message_delta message_stop"
)
_RESPONSES_ORDER = re.compile(
    r"created (?:in_progress )+(output_item.added ("
    r"content_part.added (output_text|refusal|reasoning_text).delta (\3.delta )*\3.done content_part.done |"
    r"(function_call_arguments|custom_tool_call_input).delta (\5.delta )*\5.done |"
    r"(function_call_arguments|custom_tool_call_input).done "
    r")output_item.done )*(completed|incomplete)"
)


def call(index: int, arguments: str, name: str | None = None) -> Json:
    """A delta with a fragment of a tool call. The first fragment has the name."""
    fragment: Json = {"index": index, "function": {"arguments": arguments}}
    if name is not None:
        fragment |= {"id": f"call_{index}", "type": "function"}
        fragment["function"]["name"] = name
    return {"tool_calls": [fragment]}


def streamed(*deltas: Json, finish_reason: str = "stop", usage: Json = USAGE):
    """A scripted upstream's behaviour: these deltas, as a whole stream."""
    return sse(ROLE, *map(chunk, deltas), chunk(finish_reason=finish_reason), chunk(choices=[], usage=usage), DONE)


def events_of(stream: bytes) -> list[Json]:
    """The events of any dialect's stream. Only a Responses stream ends with `[DONE]`, and it must."""
    assert stream.endswith(DONE) == (b"event: response.created\n" in stream)
    events = []
    for block in stream.removesuffix(DONE).split(b"\n\n"):
        fields = dict(line.split(b": ", 1) for line in block.split(b"\n") if line and not line.startswith(b":"))
        if fields:
            events.append(json.loads(fields[b"data"]))
            assert fields.get(b"event", b"").decode() == events[-1].get("type", "")
    return events


def dropped_by(reply) -> set[str]:
    return set(reply.headers.get("x-gateway-dropped-params", "").split(", ")) - {""}


def message_of(events: list[Json]) -> Json:
    """Check the order and the types of a whole Anthropic stream, and build its message."""
    assert _MESSAGES_ORDER.fullmatch(" ".join(event["type"] for event in events))
    for event in events:
        validate_anthropic_event(event)
    content: list[Json] = []
    for event in events[1:-2]:
        if event["type"] == "content_block_start":
            content.append(dict(event["content_block"]))
        assert event["index"] == len(content) - 1
        for name, text in event.get("delta", {}).items():
            if name != "type":
                content[-1][name] = content[-1].get(name, "") + text
    for block in content:
        if block["type"] == "tool_use":
            block["input"] = json.loads(block.pop("partial_json"))
    return events[0]["message"] | events[-2]["delta"] | {"content": content, "usage": events[-2]["usage"]}


def response_of(events: list[Json]) -> Json:
    """Check that a whole Responses stream is in order and agrees with its final response, and return that."""
    assert _RESPONSES_ORDER.fullmatch(" ".join(event["type"].removeprefix("response.") for event in events))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    response = events[-1]["response"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == response["output"]
    for index, item in enumerate(response["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        holder = item["content"][0] if "content" in item else item
        (whole,) = [holder[name] for name in ("text", "refusal", "arguments", "input") if name in holder]
        assert "".join(event.get("delta", "") for event in own) == whole
    return response
