"""A response and its events in the inner form. A value of the wrong type raises one of `normalise.MALFORMED`."""

import re
from collections import Counter, defaultdict
from contextlib import suppress

from gateway.core.call import stops_of
from gateway.core.chunks import VerbatimEvent
from gateway.core.errors import UpstreamError, too_large
from gateway.core.fields import without, without_nulls
from gateway.core.jsonio import Json, dumps
from gateway.core.normalise import expect_text, is_count
from gateway.core.provider_state import identity_of, ids_given_in
from gateway.prompts.stops import StopMatcher
from gateway.upstreams.exchange import Exchange

# The field of the inner form for each kind of delta, and for each kind of part in a whole item.
_FIELD_OF_DELTA = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_summary_text.delta": "reasoning_content",
    "response.reasoning_text.delta": "reasoning_content",
    "response.reasoning.delta": "reasoning_content",
}
_FIELD_OF_PART = {
    "output_text": "content",
    "refusal": "refusal",
    "summary_text": "reasoning_content",
    "reasoning_text": "reasoning_content",
}
_ARGUMENT_DELTAS = ("response.function_call_arguments.delta", "response.custom_tool_call_input.delta")
# For each kind of call: its type in chat, and the field that holds what the model wrote.
_CALLS = {"function_call": ("function", "arguments"), "custom_tool_call": ("custom", "input")}
_PRELUDE = ("response.created", "response.queued", "response.in_progress")
_ENDINGS = ("response.completed", "response.incomplete")
# What a response repeats of its request, with any credentials, or what the gateway says for itself.
_NOT_KEPT = ("output", "tools", "instructions", "id", "model", "store", "previous_response_id", "created_at", "status")

_EVENT_TYPE = re.compile(r"[\w.:-]+")

Place = int | None  # of an item in the output


def usage_of(counts: Json | None) -> Json | None:
    if not (counts and is_count(counts.get("input_tokens")) and is_count(counts.get("output_tokens"))):
        return None
    return {
        **without(counts, "input_tokens", "output_tokens", "input_tokens_details", "output_tokens_details"),
        "prompt_tokens": counts["input_tokens"],
        "completion_tokens": counts["output_tokens"],
        "prompt_tokens_details": dict(counts.get("input_tokens_details") or {}),
        "completion_tokens_details": dict(counts.get("output_tokens_details") or {}),
    }


def _hosted_calls(items: list[Json]) -> Json:
    """For a response that does not count them itself. Opening a page is no search."""
    searches = Counter(item["type"] for item in items if (item.get("action") or {}).get("type", "search") == "search")
    return {
        tool: {"num_requests": count} for tool in ("web_search", "file_search") if (count := searches[f"{tool}_call"])
    }


def _with_drawing(usage: Json | None, tool_usage: Json, sent: Json) -> Json | None:
    """An image model's tokens are billed beside the response's own, at that model's prices."""
    drawing = usage_of(tool_usage.get("image_gen"))
    if not (usage and drawing and drawing["completion_tokens"]):
        return usage
    names = (tool.get("model") for tool in sent.get("tools") or () if tool["type"] == "image_generation")
    return usage | {"iterations": [usage, drawing | {"model": next(names, None) or "image_generation"}]}


class EventReader:
    """Hands an exchange a response: translated, or for a Responses client as it came, with a translation for the log.

    The inner form of one that passes through also has `output_items`, and the rest of it in `native_response`.
    """

    def __init__(self, exchange: Exchange, sent: Json, is_verbatim: bool) -> None:
        self.has_ended = False
        self._exchange = exchange
        self._sent = sent
        self._is_verbatim = is_verbatim
        self._stops = StopMatcher(() if is_verbatim else stops_of(exchange.body))
        self._items: list[Json] = []
        self._room = exchange.max_bytes  # for those, and for the events below
        self._places: dict[str, int] = {}  # by id
        self._calls: dict[Place, tuple[int, str]] = {}  # each one's number and kind
        self._streamed: set[Place] = set()  # the items whose text came as deltas
        self._last_part: dict[str, object] = {}  # by field
        # Events that a client has, and whose content no finished item holds.
        self._loose_events: defaultdict[Place, list[Json]] = defaultdict(list)

    def take_whole(self, response: Json) -> None:
        self._identify(response)
        self._finish(response)

    def take(self, event: Json) -> None:
        kind = event["type"]
        if not _EVENT_TYPE.fullmatch(kind):
            raise ValueError("the type would not fit in the line that names an event")
        if kind in _PRELUDE:  # these come before the model starts, and prove nothing
            self._identify(event["response"])
        elif kind in _ENDINGS:
            self._finish(event["response"])
        else:
            self._exchange.deadline.note_work()
            if kind != "keepalive":
                self._read(event, kind)
            if self._stops.matched is not None:  # whatever else the model wrote would only cost money
                self._end("stop", {})

    def close(self) -> None:
        """Called however the stream ends."""
        if self._is_verbatim and not self.has_ended and self._exchange.stream.has_content:
            with suppress(UpstreamError):  # the stream's own failure is the news
                self._record_items()

    def _identify(self, response: Json) -> None:
        if self._exchange.upstream_request_id is None and type(response.get("id")) is str:
            self._exchange.upstream_request_id = response["id"]
            self._exchange.provider_ids.append(response["id"])

    def _read(self, event: Json, kind: str) -> None:
        item = event.get("item") or {}
        if "output_index" not in event and (id := event.get("item_id") or item.get("id") or item.get("call_id")):
            # llama-server numbers neither items nor parts, and the SDKs need both.
            event = {"output_index": self._places.setdefault(id, len(self._places)), "content_index": 0} | event
        place = event.get("output_index")
        is_content = False
        if field := _FIELD_OF_DELTA.get(kind):
            self._streamed.add(place)
            self._say(field, event["delta"], (place, event.get("summary_index")), event.get("logprobs"))
        elif kind in _ARGUMENT_DELTAS:
            self._streamed.add(place)
            self._add_arguments(place, event["delta"])
        elif kind == "response.output_item.added" and item["type"] in _CALLS:
            self._begin_call(place, item)
        elif kind == "response.output_item.done":
            self._take_item(place, item)
            # Reasoning that no text has shown need not keep another upstream from answering.
            is_content = item["type"] not in ("reasoning", "message")
        elif self._is_verbatim:
            self._count(event)
            self._loose_events[None if "partial_image_b64" in event else place].append(event)
        if self._is_verbatim and self._exchange.deliver:
            self._exchange.add_verbatim(VerbatimEvent(event), is_content)

    def _take_item(self, place: Place, item: Json) -> None:
        self._items.append(item)
        self._count(item)
        if place is not None:
            self._loose_events.pop(place, None)
        if self._is_verbatim:
            ids = (item.get("id"), identity_of(item), *ids_given_in(item))
            self._exchange.provider_ids += [expect_text(id) for id in ids if id is not None]
        if self._stops.matched is not None:
            return
        if item["type"] in _CALLS:
            if place not in self._calls:
                self._begin_call(place, item)
            if place not in self._streamed:
                self._add_arguments(place, item[_CALLS[item["type"]][1]])
        elif item["type"] in ("message", "reasoning") and place not in self._streamed:
            for position, part in enumerate(item.get("content") or item.get("summary") or ()):
                if field := _FIELD_OF_PART.get(part["type"]):
                    text = part["refusal" if field == "refusal" else "text"]
                    self._say(field, text, (place, field != "content" and position), part.get("logprobs"))

    def _count(self, held: Json) -> None:
        self._room -= len(dumps(held))
        if self._room < 0:
            raise too_large()

    def _say(self, field: str, text: str, part: object, logprobs: list[Json] | None) -> None:
        """Chat has one text of each kind, so a blank line stands between two messages or summaries."""
        if expect_text(text) and self._last_part.setdefault(field, part) != part:
            self._last_part[field], text = part, f"\n\n{text}"
        if field == "content":
            text = self._stops.feed(text)
        wanted = logprobs if self._exchange.body.get("logprobs") else None
        self._add({"delta": {field: text}} | ({"logprobs": {"content": wanted}} if wanted else {}))

    def _begin_call(self, place: Place, item: Json) -> None:
        kind, field = _CALLS[item["type"]]
        self._calls[place] = len(self._calls), item["type"]
        call = {"index": len(self._calls) - 1, "id": item["call_id"], "type": kind}
        self._add({"delta": {"tool_calls": [call | {kind: {"name": item["name"], field: ""}}]}})

    def _add_arguments(self, place: Place, text: str) -> None:
        index, item_type = self._calls[place]
        kind, field = _CALLS[item_type]
        self._add({"delta": {"tool_calls": [{"index": index, kind: {field: expect_text(text)}}]}})

    def _finish(self, response: Json) -> None:
        for index, item in list(enumerate(response["output"] or ()))[len(self._items) :]:
            for kind in ("response.output_item.added", "response.output_item.done"):
                self._read({"type": kind, "output_index": index, "item": item}, kind)
        if held := self._stops.flush():
            self._add({"delta": {"content": held}})
        tool_usage = _hosted_calls(self._items) | (response.get("tool_usage") or {})
        usage = _with_drawing(usage_of(response.get("usage")), tool_usage, self._sent)
        reason = (response.get("incomplete_details") or {}).get("reason")
        # llama-server calls a reply that it has cut `completed`.
        limit = self._sent.get("max_output_tokens")
        is_at_limit = usage and limit and usage["completion_tokens"] >= limit and not self._calls
        is_cut = response.get("status") == "incomplete" or is_at_limit
        envelope = {"usage": usage, "service_tier": response.get("service_tier"), "tool_usage": tool_usage}
        if self._is_verbatim:
            self._record_items()
            envelope["native_response"] = without_nulls(without(response, *_NOT_KEPT))
        self._end("content_filter" if reason == "content_filter" else "length" if is_cut else "stop", envelope)

    def _end(self, reason: str, envelope: Json) -> None:
        finish = {"delta": {}, "finish_reason": reason}
        if self._stops.matched is not None:
            finish |= {"finish_reason": "stop", "stop_reason": self._stops.matched}
        self._add(finish, {name: value for name, value in envelope.items() if value})
        self.has_ended = True

    def _record_items(self) -> None:
        loose = [event for events in self._loose_events.values() for event in events]
        self._add({"delta": {"output_items": self._items} | ({"output_events": loose} if loose else {})})

    def _add(self, choice: Json, envelope: Json | None = None) -> None:
        chunk = {"choices": [{"index": 0, **choice}], **(envelope or {})}
        if self._is_verbatim:
            self._exchange.add_for_the_record(chunk)
        else:
            self._exchange.stream.add(chunk)
