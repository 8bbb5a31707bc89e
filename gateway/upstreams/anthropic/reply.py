"""Anthropic's replies and events in the inner form. A value of the wrong type raises one of `normalise.MALFORMED`."""

from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json, dumps
from gateway.core.normalise import is_count

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
THINKING = ("thinking", "redacted_thinking")


def whole_reply(message: Json) -> Json:
    blocks = message["content"]
    said: Json = {"content": "".join(block["text"] for block in blocks if block["type"] == "text")}
    if thinking := [block for block in blocks if block["type"] in THINKING]:
        said["reasoning_content"] = "".join(block.get("thinking", "") for block in thinking)
        said["thinking_blocks"] = thinking  # with their signatures, for a client that sends them back
    if calls := [block for block in blocks if block["type"] == "tool_use"]:
        said["tool_calls"] = [_tool_call(block, dumps(block["input"]).decode()) for block in calls]
        said["content"] = said["content"] or None
    choice = {"index": 0, "message": said, **_finish(message)}
    return {"id": message.get("id"), "choices": [choice], "usage": usage_of(message.get("usage") or {})}


def refuse_discarded(stop: Json) -> None:
    """For a client that would not understand this stop reason, and would take the answer for whole."""
    if stop.get("stop_reason") == "schema_enforcement_failed":
        raise UpstreamError(Fault.SERVER_ERROR, "could not keep its answer to the schema")


def usage_of(counts: Json) -> Json | None:
    """Anthropic counts what it reads from its cache and writes to it apart from the rest of the prompt."""
    if not (is_count(counts.get("input_tokens")) and is_count(counts.get("output_tokens"))):
        return None
    read, written = counts.get("cache_read_input_tokens") or 0, counts.get("cache_creation_input_tokens") or 0
    usage = {
        "prompt_tokens": counts["input_tokens"] + read + written,
        "completion_tokens": counts["output_tokens"],
        "prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
    }
    if thinking := (counts.get("output_tokens_details") or {}).get("thinking_tokens"):
        usage["completion_tokens_details"] = {"reasoning_tokens": thinking}
    return usage


class EventTranslator:
    """Turns a stream's events into chunks."""

    def __init__(self) -> None:
        self.counts: Json = {}  # the usage so far, in Anthropic's terms
        self._block: Json = {}
        self._pieces: list[str] = []  # of the open block's thinking or arguments
        self._calls = 0

    def chunk_for(self, event: Json) -> Json | None:
        match event["type"]:
            case "message_start":
                self._count(event["message"].get("usage"))
                return {"id": event["message"].get("id")} | _chunk({"role": "assistant", "content": ""})
            case "content_block_start":
                return self._open(event["content_block"])
            case "content_block_delta":
                return self._extend(event["delta"])
            case "content_block_stop":
                return self._close()
            case "message_delta":
                self._count(event.get("usage"))
                finish = _finish(event["delta"]) if event["delta"].get("stop_reason") else {}
                return {
                    "choices": [{"index": 0, "delta": {}, **finish}] if finish else [],
                    "usage": usage_of(self.counts),
                }
        return None

    def _count(self, usage: Json | None) -> None:
        self.counts |= {name: value for name, value in (usage or {}).items() if value is not None}

    def _open(self, block: Json) -> Json | None:
        self._block, self._pieces = block.copy(), []
        if block["type"] == "tool_use":
            self._calls += 1
            return _chunk({"tool_calls": [{"index": self._calls - 1, **_tool_call(block, "")}]})
        return _chunk({"content": block["text"]}) if block["type"] == "text" and block["text"] else None

    def _extend(self, delta: Json) -> Json | None:
        match delta["type"]:
            case "text_delta":
                return _chunk({"content": delta["text"]})
            case "thinking_delta":
                self._pieces.append(delta["thinking"])
                return _chunk({"reasoning_content": delta["thinking"]})
            case "signature_delta":
                self._block["signature"] = delta["signature"]
            case "input_json_delta" if self._block["type"] == "tool_use" and delta["partial_json"]:
                self._pieces.append(delta["partial_json"])
                return self._arguments(delta["partial_json"])
        return None

    def _close(self) -> Json | None:
        block = self._block
        if block["type"] == "thinking":
            block["thinking"] = "".join(self._pieces)
        if block["type"] in THINKING:
            return _chunk({"thinking_blocks": [block]})
        if block["type"] == "tool_use" and not self._pieces:
            return self._arguments(dumps(block.get("input") or {}).decode())
        return None

    def _arguments(self, text: str) -> Json:
        return _chunk({"tool_calls": [{"index": self._calls - 1, "function": {"arguments": text}}]})


def _chunk(delta: Json) -> Json:
    return {"choices": [{"index": 0, "delta": delta}]}


def _tool_call(block: Json, arguments: str) -> Json:
    return {"id": block["id"], "type": "function", "function": {"name": block["name"], "arguments": arguments}}


def _finish(stop: Json) -> Json:
    reason = stop.get("stop_reason")
    finish = {"finish_reason": _FINISH_REASONS.get(str(reason), "stop"), "native_finish_reason": reason}
    return finish | {"stop_reason": stop["stop_sequence"]} if stop.get("stop_sequence") else finish
