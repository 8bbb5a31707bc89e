"""OpenAI's Responses API: its replies and events."""

import time
from collections.abc import Callable
from typing import Self

from gateway.core.call import Call, Original
from gateway.core.call_ids import ClientCallIds
from gateway.core.chunks import Chunk, VerbatimEvent
from gateway.core.errors import ApiError, invalid
from gateway.core.fields import ARRAY, STRING, expect
from gateway.core.jsonio import Json, loads_or_none
from gateway.core.provider_state import input_items
from gateway.core.sse import DONE, encode_event
from gateway.core.tool_calls import arguments_object
from gateway.core.usage import Usage
from gateway.dialects.blocks import Block, BlockDialect, blocks_of
from gateway.dialects.responses.compaction import TRIGGER, compaction_item, retained_messages
from gateway.dialects.responses.references import ItemPlace, Restored, created_at, item_id, new_token, passed_items
from gateway.dialects.responses.request import is_compaction, translate, translate_settings
from gateway.dialects.responses.tools import TOOL_SEARCH, Tool
from gateway.dialects.responses.verbatim import repeated_tools

_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
# For each kind of block: the stem of its `.delta` and `.done` events, and the field that holds all of its text.
_EVENTS = {
    "text": ("response.output_text", "text"),
    "refusal": ("response.refusal", "refusal"),
    "reasoning": ("response.reasoning_text", "text"),
    "tool": ("response.function_call_arguments", "arguments"),
    "custom": ("response.custom_tool_call_input", "input"),
}
_FAILURE_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # the schema allows few
_NO_USAGE = {"prompt_tokens": 0}
_ID_PREFIXES = {"text": "msg", "refusal": "msg", "reasoning": "rs", "tool": "fc", "custom": "ctc", TOOL_SEARCH: "tsc"}


class Responses(BlockDialect):
    has_stored_responses = True
    repeated_fields = ("input", "instructions", "tools")
    # The server sets these two before `parse`.
    can_store = False
    restored: Restored | None = None

    def __init__(self, request_id: str) -> None:
        super().__init__(request_id)
        self.token = new_token()
        self._lengths: dict[str, int] = {}  # of the items so far, by the kind of block: see `ItemPlace.start`
        self._output: list[Json] = []
        self._sequence_number = 0
        self._is_cut_short = False
        self._is_compaction = False

    @classmethod
    def as_before(cls, token: str, sent: Json, model: str) -> Self:
        """The dialect of an earlier request, ready to give its reply again."""
        dialect = cls("")
        dialect.token, dialect.model = token, model
        dialect._sent = sent
        _, dialect._tools, dialect._settings = translate_settings(sent)
        return dialect

    @property
    def is_stored(self) -> bool:
        return bool(self._settings["store"])

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        self._sent, self._is_compaction = body, is_compaction(body)
        can_store = self.can_store and not self._is_compaction  # continuing from it would bring the history back
        call, self._tools, self._settings = translate(body, self.max_bytes, can_store, self.restored)
        self.model = call.model
        return call

    def reply(self, reply: Json) -> Json:
        self._note_ending(reply)
        if self._adopt_output(reply):
            return self._finished(reply)
        if self._is_compaction:
            self._output.append(compaction_item(self.token, reply))
            return self._finished(reply)
        blocks = blocks_of(reply)
        for block in blocks:
            self._add_item(block, self._final_status(block, block is blocks[-1]))
        return self._finished(reply)

    def unfinished(self, reply: Json | None, outcome: str, error: str | None) -> Json:
        """A response that is running or broke off. As in its stream, it has no tool call but the first."""
        if outcome == "running":
            return self._response("in_progress")
        if reply and not self._adopt_output(reply):
            self.model = reply["model"]
            blocks = blocks_of(reply)
            shown = blocks[: 1 + sum(block.kind != "tool" for block in blocks)]
            for block in shown:
                self._add_item(block, "incomplete" if block is shown[-1] else "completed")
        if outcome == "cancelled":
            return self._response("cancelled")
        return self._response("failed") | {"error": {"code": "server_error", "message": error or outcome}}

    def chunks(self, chunks: list[Chunk]) -> bytes:
        events = [chunk.data for chunk in chunks if isinstance(chunk, VerbatimEvent)]
        if not events:
            return super().chunks(chunks)
        self.ensure_started()
        for event in events:
            if event["type"] == "response.output_item.done":
                self._output.append(event["item"])
            self.send(encode_event(event | {"sequence_number": self._sequence_number}, event["type"]))
            self._sequence_number += 1
        return self.take_events()

    def start(self) -> None:
        response = self._response("in_progress")
        self._event("response.created", response=response)
        self._event("response.in_progress", response=response)

    def add_delta(self, delta: Json) -> None:
        if not self._is_compaction:  # a summary is given whole, at the end
            super().add_delta(delta)

    def open(self, block: Block) -> None:
        empty = Block(block.kind, [], block.call_id, block.name, block.index)
        item = self._item(empty, "in_progress")
        self._place: Json = {"item_id": item["id"], "output_index": block.index}
        if block.kind != "tool":
            item["content"] = []
            self._place["content_index"] = 0
        self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "tool":
            self._event("response.content_part.added", **self._place, part=_part(empty))

    def extend(self, block: Block, text: str) -> None:
        # A custom tool's input is a string inside the arguments, so it is known only when they are whole.
        kind = self._kind(block)
        if kind in _EVENTS:
            self._delta(kind, "" if kind == "custom" else text)
        elif not text:  # a search has no deltas with which to break a silence
            self._event("response.in_progress", response=self._response("in_progress"))

    def shows_arguments(self, block: Block) -> bool:
        return self._kind(block) == "tool"

    def close(self, block: Block) -> None:
        item = self._add_item(block, self._final_status(block, is_last=True))
        if (kind := self._kind(block)) in _EVENTS:
            self._end_content(block, kind, item)
        self._event("response.output_item.done", output_index=block.index, item=item)

    def _end_content(self, block: Block, kind: str, item: Json) -> None:
        stem, field = _EVENTS[kind]
        done: Json = {field: item[field] if block.kind == "tool" else block.text}
        if kind == "text":
            done["logprobs"] = []
        elif kind == "tool":
            done["name"] = item["name"]
        if block.kind == "tool" and done[field] and (kind == "custom" or not block.fragments):
            self._delta(kind, done[field])
        self._event(f"{stem}.done", **self._place, **done)
        if block.kind != "tool":
            self._event("response.content_part.done", **self._place, part=item["content"][0])

    def forget_unshown(self, said: Json) -> Json | None:
        # The calls that are dropped give up their ids, so that the stream has the same ids as the logged reply.
        shown = super().forget_unshown(said)
        self._call_ids = ClientCallIds()
        for call in (shown or {}).get("tool_calls", ()):
            self._call_ids.give(call["id"])
        return shown

    def keepalive(self) -> bytes:
        """An event that adds nothing, since Codex times a stream's silence by its events and not by its comments."""
        if not self.has_started:
            self.ensure_started()
        elif self.open_block is not None:
            self.extend(self.open_block, "")
        else:
            self._event("response.in_progress", response=self._response("in_progress"))
        return self.take_events()

    def stream_end(self, reply: Json) -> bytes:
        self._note_ending(reply)
        self.close_blocks()
        if not self._adopt_output(reply) and self._is_compaction:
            self._output.append(compaction_item(self.token, reply))
            for stage in ("added", "done"):
                self._event(f"response.output_item.{stage}", output_index=0, item=self._output[0])
        response = self._finished(reply)
        self._event(f"response.{response['status']}", response=response)
        return self.take_events() + DONE

    def stream_error(self, error: ApiError) -> bytes:
        self.ensure_started()
        if self.open_block is not None:
            self._add_item(self.open_block, "incomplete")
        # OpenAI sends this code though its schema lacks it, and clients compact the conversation when they see it.
        is_overflow = error.code == "context_length_exceeded"
        code = error.code if is_overflow else _FAILURE_CODES.get(error.status, "server_error")
        failure = {"code": code, "message": str(error)}
        self._event("response.failed", response=self._response("failed") | {"error": failure})
        return self.take_events() + DONE

    def _adopt_output(self, reply: Json) -> bool:
        """Where the response has passed through, take its items, and say so."""
        if (items := passed_items(reply)) is not None:
            self._output, self.model = items, reply["model"]
            self._settings |= repeated_tools(self._sent)
        return items is not None

    def _note_ending(self, reply: Json) -> None:
        self.model = reply["model"]
        self._is_cut_short = reply["choices"][0]["finish_reason"] in _INCOMPLETE_REASONS

    def _final_status(self, block: Block, is_last: bool) -> str:
        was_cut = loads_or_none(block.text) is None if block.kind == "tool" else is_last
        return "incomplete" if self._is_cut_short and was_cut else "completed"

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.token}",
            "object": "response",
            "created_at": created_at(self.token),
            "completed_at": None,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self.model,
            "output": self._output,
            "usage": _usage(_NO_USAGE),
            **self._settings,
        }

    def _finished(self, reply: Json) -> Json:
        if reason := _INCOMPLETE_REASONS.get(reply["choices"][0]["finish_reason"]):
            response = self._response("incomplete") | {"incomplete_details": {"reason": reason}}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        native = reply.get("native_response") or {}  # the rest of one that has passed through
        return response | native | {"usage": _usage(reply["usage"]) | (native.get("usage") or {})}

    def _kind(self, block: Block) -> str:
        if block.kind == "tool" and (tool := self._tool(block)).type != "function":
            return tool.type
        return block.kind

    def _tool(self, block: Block) -> Tool:
        return self._tools.get(block.name) or Tool(block.name)

    def _add_item(self, block: Block, status: str) -> Json:
        item = self._item(block, status)
        self._output.append(item)
        length = 1 if block.kind == "tool" else len(block.text)
        self._lengths[block.kind] = self._lengths.get(block.kind, 0) + length
        return item

    def _item(self, block: Block, status: str) -> Json:
        """The next item of the output."""
        kind, place = self._kind(block), ItemPlace(self.token, block.kind, self._lengths.get(block.kind, 0))
        item: Json = {"id": item_id(_ID_PREFIXES[kind], place), "status": status}
        if kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind != "tool":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if kind == TOOL_SEARCH:
            search = {"call_id": block.call_id, "execution": "client", "arguments": arguments_object(block.text)}
            return item | {"type": "tool_search_call", **search}
        tool = self._tool(block)
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": _custom_input(block.text)}
        return item | {"type": "function_call", "arguments": block.text or ("{}" if status == "completed" else "")}

    def _delta(self, kind: str, text: str) -> None:
        extra: Json = {"logprobs": []} if kind == "text" else {}
        self._event(f"{_EVENTS[kind][0]}.delta", **self._place, delta=text, **extra)

    def _event(self, kind: str, **fields: object) -> None:
        self.send(encode_event({"type": kind, "sequence_number": self._sequence_number, **fields}, kind))
        self._sequence_number += 1


class Compact(Responses):
    """The older way to compact: all of the output is the client's next input."""

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        given = expect(body.get("input") or [], STRING + ARRAY, "input")
        if not (given or body.get("previous_response_id")):
            raise invalid("input", "must not be empty")
        self._items = input_items(body) if given else []
        triggered = body | {"input": [*self._items, {"type": TRIGGER}], "stream": False}
        call = super().parse(triggered, callable_models)
        call.original = Original("/v1/responses", triggered, {})  # which an upstream that can compact also takes
        return call

    def reply(self, reply: Json) -> Json:
        response = super().reply(reply)
        output = [*retained_messages(self.token, self._items), *response["output"]]
        kept = {name: response[name] for name in ("id", "created_at", "usage")}
        return kept | {"object": "response.compaction", "output": output}


def _usage(usage: Json) -> Json:
    tokens = Usage.of(usage)
    return {
        "input_tokens": tokens.prompt,
        "input_tokens_details": {"cached_tokens": tokens.cached or 0, "cache_write_tokens": tokens.cache_write or 0},
        "output_tokens": tokens.completion,
        "output_tokens_details": {"reasoning_tokens": tokens.reasoning or 0},
        "total_tokens": tokens.prompt + tokens.completion,
    }


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    if block.kind == "refusal":
        return {"type": "refusal", "refusal": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _custom_input(arguments: str) -> str:
    """The `input` argument. A model that wrote anything else has all of it passed on."""
    parsed = loads_or_none(arguments)
    if type(parsed) is dict and len(parsed) == 1 and isinstance(text := parsed.get("input"), str):
        return text
    return arguments
