"""What the dialect does for an upstream that speaks the same API, to which the client's items pass through."""

from gateway.core.call import Original
from gateway.core.fields import without
from gateway.core.jsonio import Json
from gateway.core.provider_state import ciphertext_of, input_items, without_foreign
from gateway.dialects.responses.compaction import summary_in
from gateway.dialects.responses.references import MASKED_TEXT, Restored, is_reference, place_of

_CREDENTIALS = ("authorization", "headers")


def self_contained(original: Original, restored: Restored | None) -> Original:
    """The request, once it has been checked, without anything that only the gateway could read."""
    sent, dropped = original.body, list(original.dropped)
    if type(sent.get("input")) is str and not restored:
        return original
    given = input_items(sent)
    if restored:
        given = [*restored.output, *(restored.items[item["id"]] if is_reference(item) else item for item in given)]
        dropped += (f"previous_response_id.{kind}" for kind in restored.left_out)
        if restored.is_masked:
            dropped.append(MASKED_TEXT)
        if restored.earlier is not None:
            given = restored.earlier + given
        elif any(message["role"] == "assistant" for message in restored.messages):
            dropped.append("previous_response_id.items")  # those turns go as messages
    items = without_foreign(list(map(_readable, given)), lambda item: bool(place_of(str(item.get("id")))), dropped)
    messages = restored.messages if restored and restored.earlier is None else ()
    return original._replace(body=sent | {"input": items}, dropped=dropped, earlier_messages=messages)


def _readable(item: Json) -> Json:
    """Text that only stands where a provider's ciphertext would becomes plain text."""
    if item.get("type") == "compaction" and (summary := summary_in(item)):
        return {"type": "message", "role": "user", "content": summary}
    if item.get("type") == "agent_message" and type(item["content"]) is list and not ciphertext_of(item):
        parts = [
            {"type": "input_text", "text": part["encrypted_content"]} if part["type"] == "encrypted_content" else part
            for part in item["content"]
        ]
        return item | {"content": parts}
    return item


def repeated_tools(sent: Json) -> Json:
    """What a response repeats of the tools, since the upstream was given all of them."""
    tools = [
        ({"strict": None, "parameters": None, "description": None} if tool["type"] == "function" else {})
        | without(tool, *_CREDENTIALS)
        for tool in sent.get("tools") or ()
    ]
    return {"tools": tools, "tool_choice": sent.get("tool_choice") or "auto"}
