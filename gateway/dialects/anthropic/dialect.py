"""Anthropic's Messages API: its replies, events and errors."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from gateway.core.call import Call, stops_of
from gateway.core.call_ids import ClientCallIds
from gateway.core.chunks import Chunk, VerbatimEvent
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps
from gateway.core.sse import encode_event
from gateway.core.tool_calls import arguments_object
from gateway.core.usage import Usage
from gateway.dialects.anthropic.request import DIRECT_CALLER, translate
from gateway.dialects.blocks import Block, BlockDialect, blocks_of

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# Clients expect thinking to be signed. Only Anthropic can do that, and the gateway checks no signature.
_SIGNATURE = "unsigned"
_CONTINUABLE_BLOCKS = frozenset(("text", "thinking", "redacted_thinking"))
# Strict clients want every field of Anthropic's types, so what only Anthropic knows is null.
_NO_STOP = dict.fromkeys(("container", "stop_details", "stop_reason", "stop_sequence"))
_UNKNOWN_USAGE = dict.fromkeys(("cache_creation", "inference_geo", "service_tier", "speed"))  # not in `message_delta`


class Messages(BlockDialect):
    repeated_fields = ("messages", "system", "tools")
    header_prefix = "anthropic-"
    max_growth = 32  # nothing is copied more than twice; the rest is escapes and the names of fields
    _verbatim_kinds: frozenset[str] = frozenset()  # of the blocks that have passed through

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        call = translate(body, needs_max_tokens=True)
        # Some models call every tool `call_0`, and these clients take a repeated id for a call that has been run.
        self._call_ids = ClientCallIds(_call_ids_in(body["messages"]))
        self._stops = stops_of(call.body)
        # The upstream is asked for one token all the same, which the client must not get.
        self._wants_no_content = body["max_tokens"] == 0
        return call

    def reply(self, reply: Json) -> Json:
        self.model = reply["model"]
        blocks = [] if self._wants_no_content else blocks_of(reply, self._call_ids)
        content, usage = list(map(_content_block, blocks)), _usage(Usage.of(reply["usage"])) | _UNKNOWN_USAGE
        return self._message() | self._stop(reply) | {"content": content, "usage": usage}

    def chunks(self, chunks: list[Chunk]) -> bytes:
        events = [chunk for chunk in chunks if isinstance(chunk, VerbatimEvent)]
        if not events:
            return super().chunks(chunks)
        for event in events:
            self._follow(event.data)
        return b"".join([event.encode() for event in events])

    def forget_unshown(self, said: Json) -> Json | None:
        is_in_text = self.open_block is None or self.open_block.kind == "text"
        is_beyond_translation = self._verbatim_kinds and not (
            is_in_text and self._verbatim_kinds <= _CONTINUABLE_BLOCKS
        )
        return None if is_beyond_translation else super().forget_unshown(said)

    def add_delta(self, delta: Json) -> None:
        if not self._wants_no_content:
            super().add_delta(delta)

    def shows_arguments(self, block: Block) -> bool:
        return False

    def start(self) -> None:
        self._event("message_start", message=self._message())

    def open(self, block: Block) -> None:
        empty = _content_block(Block(block.kind, [], block.call_id, block.name), signature="")
        self._event("content_block_start", index=block.index, content_block=empty)

    def extend(self, block: Block, text: str) -> None:
        if block.kind == "tool":
            # The SDKs raise on arguments that are not JSON, so these wait until they can be checked.
            self._delta(block, "input_json_delta", "partial_json", "")
        elif block.kind == "reasoning":
            self._delta(block, "thinking_delta", "thinking", text)
        else:
            self._delta(block, "text_delta", "text", text)

    def close(self, block: Block) -> None:
        if block.kind == "tool":
            self._delta(block, "input_json_delta", "partial_json", dumps(arguments_object(block.text)).decode())
        elif block.kind == "reasoning":
            self._delta(block, "signature_delta", "signature", _SIGNATURE)
        self._event("content_block_stop", index=block.index)

    def stream_end(self, reply: Json) -> bytes:
        self.close_blocks()
        self._event("message_delta", delta=self._stop(reply), usage=_usage(Usage.of(reply["usage"])))
        self._event("message_stop")
        return self.take_events()

    def stream_error(self, error: ApiError) -> bytes:
        return encode_event(error.verbatim.body if error.verbatim else self.error(error), "error")

    @classmethod
    def error(cls, error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        # Anthropic's errors have no code: clients know an overflow by these words.
        prefix = "prompt is too long: " if error.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": f"{prefix}{error}"}, "request_id": None}

    def _follow(self, event: Json) -> None:
        """Keep track of a stream that passes through, so that a translated one can take over if it breaks."""
        if event["type"] == "content_block_start":
            kind = str(event["content_block"]["type"])
            self._verbatim_kinds |= {kind if kind in _CONTINUABLE_BLOCKS else "other"}
            self.adopt(Block("text" if kind == "text" else "reasoning", index=self.opened_blocks))
        elif event["type"] == "content_block_stop":
            self.adopt(None)

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "diagnostics": None,
            **_NO_STOP,
            "usage": _usage(Usage(0)) | _UNKNOWN_USAGE,
        }

    def _stop(self, reply: Json) -> Json:
        choice = reply["choices"][0]
        sequence = None
        if choice["finish_reason"] == "length" or self._wants_no_content:
            reason = "max_tokens"
        elif choice["finish_reason"] == "content_filter" or choice["message"].get("refusal"):
            reason = "refusal"
        elif choice["message"].get("tool_calls"):
            reason = "tool_use"
        elif choice.get("stop_reason") in self._stops:
            reason, sequence = "stop_sequence", choice["stop_reason"]
        else:
            reason = "end_turn"
        return _NO_STOP | {"stop_reason": reason, "stop_sequence": sequence}

    def _delta(self, block: Block, kind: str, field: str, text: str) -> None:
        event = {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}
        self.send(b"event: content_block_delta\ndata: %b\n\n" % dumps(event))

    def _event(self, kind: str, **fields: object) -> None:
        self.send(encode_event({"type": kind, **fields}, kind))


class CountTokens(Messages):
    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        call = translate(body | {"stream": None}, needs_max_tokens=False)
        return replace(call, kind="token_count", wants_prefill=False)

    def reply(self, reply: Json) -> Json:
        return {"input_tokens": reply["input_tokens"]}


def _content_block(block: Block, signature: str = _SIGNATURE) -> Json:
    if block.kind == "tool":
        call = {"id": block.call_id, "name": block.name, "input": arguments_object(block.text)}
        return {"type": "tool_use", **call, "caller": DIRECT_CALLER, "toolset_name": None}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text, "citations": None}


def _call_ids_in(messages: list[Json]) -> Iterator[str]:
    for message in messages:
        if message["role"] == "assistant" and type(message.get("content")) is list:
            yield from (block["id"] for block in message["content"] if block["type"] == "tool_use")


def _usage(tokens: Usage) -> Json:
    cached, written = tokens.cached or 0, tokens.cache_write or 0
    return {
        "input_tokens": tokens.prompt - cached - written,  # Anthropic counts its cache apart
        "cache_creation_input_tokens": written,
        "cache_read_input_tokens": cached,
        "output_tokens": tokens.completion,
        "output_tokens_details": None if tokens.reasoning is None else {"thinking_tokens": tokens.reasoning},
        "server_tool_use": None,
    }
