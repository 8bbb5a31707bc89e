"""How a request asks for the rest of an answer: a chat with a final assistant message, a completion with its prompt."""

from gateway.core.call import Call, text_of
from gateway.core.jsonio import Json


def needs_prefill(call: Call) -> bool:
    """Any upstream that completes a prompt can complete a longer one. Not all can continue a message."""
    return call.kind == "chat"


def can_be_continued(call: Call) -> bool:
    if not needs_prefill(call):
        return type(call.body["prompt"]) is str
    # Upstreams differ in what they make of a final assistant message that the client did not ask to have continued.
    return call.wants_prefill or call.body["messages"][-1]["role"] != "assistant"


def append_answer(call: Call, body: Json, text: str) -> str:
    """Put the start of the answer into an attempt's body, and return the part of it that went in."""
    if not needs_prefill(call):
        body["prompt"] += text
        return text
    kept = text.rstrip()  # some upstreams trim a final message, and some refuse one that is not trimmed
    *earlier, last = body["messages"]
    if last["role"] == "assistant":
        body["messages"] = [*earlier, last | {"content": text_of(last) + kept}]
    elif kept:
        body["messages"] = [*earlier, last, {"role": "assistant", "content": kept}]
    return kept
