"""From a logged reply to an answer. What passed through is rebuilt in its own API, with its signatures and items."""

from collections.abc import Iterator
from typing import cast

from gateway.core.call import Call
from gateway.core.chunks import Chunk, VerbatimEvent
from gateway.core.jsonio import Json, dumps, loads
from gateway.core.sse import encode_event
from gateway.dialects.base import Dialect
from gateway.pipeline.request import Request
from gateway.upstreams.exchange import Answer

# For a Responses call or part: the stem of its `.delta` and `.done` events, and the field that they fill.
_CALLS = {
    "function_call": ("response.function_call_arguments", "arguments"),
    "custom_tool_call": ("response.custom_tool_call_input", "input"),
}
_PARTS = {
    "output_text": ("response.output_text", "text"),
    "refusal": ("response.refusal", "refusal"),
    "reasoning_text": ("response.reasoning_text", "text"),
}
_MODELS_OWN_ITEMS = ("message", "reasoning", *_CALLS)


def is_repeatable(reply: Json, sent: Json) -> bool:
    """Not if anything but the request's own limit cut it short, or if it tells of a tool that the provider ran."""
    has_limit = sent.get("max_tokens") is not None or sent.get("max_completion_tokens") is not None
    for choice in reply["choices"]:
        message, reason = choice.get("message") or {}, choice["finish_reason"]
        if reason == "content_filter" or (reason == "length" and not has_limit) or message.get("provider_blocks"):
            return False
        if any(item.get("type") not in _MODELS_OWN_ITEMS for item in message.get("output_items") or ()):
            return False
    return True


def answer_from(reply: Json, request: Request, call: Call, is_clients_api: bool) -> Answer:
    """`is_clients_api` says that the upstream speaks it, so that the reply may have passed through."""
    record, operation, model = request.record, call.operation, reply["model"]
    del reply["id"], reply["created"]  # some clients replace a message by a later one with the same id
    operation.normalise_reply(reply, model, record.id, call.body, call.body)
    if "cost" in reply["usage"]:
        reply["usage"]["cost"] = 0
    request.recorder.note_reply(reply)
    passed = reply["choices"][0]["message"] if is_clients_api else {}
    if thinking := passed.get("thinking_blocks"):
        return _signed_answer(reply, thinking, request.dialect)
    if not call.stream:
        return Answer(reply, [])
    if items := passed.get("output_items"):
        return Answer(reply, [VerbatimEvent(event) for event in _item_events(items)])
    stream = operation.open_stream(model, record.id, call.body, request.dialect.max_bytes)
    stream.add_whole(loads(dumps(reply)))  # which takes its copy apart
    return Answer(reply, stream.ready + stream.ending(reply["usage"] if call.wants_usage_chunk else None))


def _signed_answer(reply: Json, thinking: list[Json], dialect: Dialect) -> Answer:
    """For a Messages client, which has to send these blocks back as they are."""
    message = cast(Json, dialect.reply(reply))
    message["content"] = thinking + [block for block in message["content"] if block["type"] != "thinking"]
    events: list[Chunk] = [VerbatimEvent(each, encode_event(each, each["type"])) for each in _message_events(message)]
    return Answer(reply, events, verbatim=message, is_verbatim=True)


def _message_events(message: Json) -> Iterator[Json]:
    stop = {name: message[name] for name in ("stop_reason", "stop_sequence", "stop_details", "container")}
    yield {"type": "message_start", "message": message | dict.fromkeys(stop) | {"content": []}}
    for index, block in enumerate(message["content"]):
        texts = [name for name in ("text", "thinking", "signature") if name in block]
        empty = block | dict.fromkeys(texts, "")
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in texts]
        if block["type"] == "tool_use":
            empty["input"] = {}
            deltas.append({"type": "input_json_delta", "partial_json": dumps(block["input"]).decode()})
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": stop, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _item_events(items: list[Json]) -> Iterator[Json]:
    for index, item in enumerate(items):
        place = {"item_id": item.get("id"), "output_index": index}
        parts, call = item.get("content"), _CALLS.get(item["type"])
        emptied: Json = {call[1]: ""} if call else {"content": []} if parts else {}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | emptied}
        if call:
            yield from _text_events(item, *call, place | {"name": item["name"]})
        for number, part in enumerate(parts or ()):
            if part["type"] in _PARTS:
                (stem, field), within = _PARTS[part["type"]], place | {"content_index": number}
                yield {"type": "response.content_part.added", **within, "part": part | {field: ""}}
                yield from _text_events(part, stem, field, within | {"logprobs": part.get("logprobs") or []})
                yield {"type": "response.content_part.done", **within, "part": part}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}


def _text_events(holder: Json, stem: str, field: str, place: Json) -> Iterator[Json]:
    yield {"type": f"{stem}.delta", **place, "delta": holder[field]}
    yield {"type": f"{stem}.done", **place, field: holder[field]}
