"""What a Messages client got and the inner form has no field for, such as a search that Anthropic ran.

The log keeps it in the message's `provider_blocks`. Only what is translated is named here, so new types are kept too.
"""

from collections import defaultdict

from gateway.audit.credentials import Credentials
from gateway.core.fields import without
from gateway.core.jsonio import Json, loads_or_none

# For each type of block, what the inner form has of it. None is all of it.
_TRANSLATED_FIELDS = {"text": ("text",), "tool_use": ("name", "input"), "thinking": None, "redacted_thinking": None}
_TRANSLATED_DELTAS = {
    ("text", "text_delta"),
    ("tool_use", "input_json_delta"),
    ("thinking", "thinking_delta"),
    ("thinking", "signature_delta"),
}
_OF_MESSAGE = ("id", "type", "role", "model", "usage", "stop_reason", "stop_sequence")


def untranslated_in(message: Json) -> list[Json]:
    rest = _rest_of_message(without(message, "content"))
    return list(filter(None, (*map(_rest_of_block, message["content"]), rest)))


class UntranslatedEvents:
    """Puts a stream's events together to what `untranslated_in` gives for the whole message."""

    def __init__(self) -> None:
        self._message: Json = {}
        self._blocks: list[tuple[Json, defaultdict[str, list[str]]]] = []  # each with the fragments of its texts
        self._open: dict[int | None, tuple[Json, defaultdict[str, list[str]]]] = {}  # by index

    def take(self, event: Json) -> bool:
        """Says whether any of it is kept."""
        match event["type"]:
            case "content_block_delta" if event.get("index") in self._open:
                return self._extend(*self._open[event.get("index")], event["delta"])
            case "content_block_start":
                self._blocks.append((dict(event["content_block"]), defaultdict(list)))
                self._open[event.get("index")] = self._blocks[-1]
            case "message_start":
                self._message |= event["message"]
            case "message_delta":
                self._message |= without(event, "delta") | event["delta"]
            case "ping" | "content_block_stop" | "message_stop":
                return False
            case _:
                self._blocks.append((event, defaultdict(list)))
        return True

    def blocks(self) -> list[Json]:
        blocks = [_rest_of_block(_joined(block, fragments)) for block, fragments in self._blocks]
        return list(filter(None, (*blocks, _rest_of_message(self._message))))

    def _extend(self, block: Json, fragments: defaultdict[str, list[str]], delta: Json) -> bool:
        if (block["type"], delta["type"]) in _TRANSLATED_DELTAS and len(delta) == 2:
            return False
        if delta["type"] == "citations_delta":
            _append(block, "citations", delta["citation"])
        elif block["type"] not in _TRANSLATED_FIELDS and all(type(each) is str for each in delta.values() if each):
            for name in filter(delta.get, delta):
                fragments[name].append(delta[name])
        else:
            _append(block, "deltas", delta)
        return True


def _append(block: Json, name: str, item: Json) -> None:
    if not block.get(name):
        block[name] = []  # the event that the client gets has the first list
    block[name].append(item)


def _joined(block: Json, fragments: dict[str, list[str]]) -> Json:
    texts = {name: "".join(parts) for name, parts in fragments.items() if name != "type"}
    if "partial_json" in texts and (parsed := loads_or_none(texts["partial_json"])) is not None:
        block = block | {"input": parsed}
        del texts["partial_json"]
    for name, text in texts.items():
        start = block.get(name) or ""
        block = block | ({name: start + text} if type(start) is str else {f"{name}_delta": text})
    return block


def _rest_of_block(block: Json) -> Json | None:
    if block["type"] not in _TRANSLATED_FIELDS:
        return block
    translated = _TRANSLATED_FIELDS[block["type"]] or block.keys() - {"type", "deltas"}
    rest = {name: value for name, value in block.items() if value and name not in translated}
    if rest.get("caller") == {"type": "direct"}:  # as every ordinary call says
        del rest["caller"]
    return rest if rest.keys() - {"type", "id"} else None


def _rest_of_message(message: Json) -> Json | None:
    """Such as its container. A refusal's `stop_details` hold tokens that are worth money."""
    rest = {name: value for name, value in message.items() if value and name not in _OF_MESSAGE}
    return {"type": "message_details", **Credentials(rest).redacted} if rest else None
