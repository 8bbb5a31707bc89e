"""For an upstream that generates plain text: its pieces as chunks, with stop sequences, usage and logprobs."""

from collections.abc import Sequence
from typing import Any

from gateway.core.call import stops_of
from gateway.core.jsonio import Json
from gateway.core.normalise import is_count, normalise_usage
from gateway.prompts.stops import StopMatcher
from gateway.upstreams.exchange import Exchange


class TextAnswer:
    """One choice, made of pieces of text. It ends before the first stop sequence."""

    def __init__(
        self, exchange: Exchange, template_stops: Sequence[str] = (), index: int = 0, prompt: str = ""
    ) -> None:
        self._exchange = exchange
        self._index = index
        self._asked_stops = stops_of(exchange.body)
        self.stops = list(dict.fromkeys([*self._asked_stops, *template_stops]))
        self._matcher = StopMatcher(self.stops)
        self._echo = prompt if exchange.call.kind == "completion" and exchange.body.get("echo") else ""
        self._has_begun = False
        self.is_finished = False
        # Whitespace that the client has already, but that the model was not shown, and so may write again.
        self.trimmed = ""

    @property
    def has_stopped(self) -> bool:
        return self._matcher.matched is not None

    def add(self, piece: str, logprobs: Json | None = None) -> None:
        if self.trimmed:
            overlap = piece[: len(self.trimmed)]
            repeated = len(overlap) if self.trimmed.startswith(overlap) else 0
            piece = piece[repeated:]
            self.trimmed = "" if piece else self.trimmed[repeated:]
        if (text := self._matcher.feed(piece)) or (piece and logprobs and not self.has_stopped):
            self._send(text, logprobs)

    def release_held(self) -> None:
        """Send the text that might have begun a stop sequence, since something other than text follows it."""
        if rest := self._matcher.flush():
            self._send(rest)

    def finish(self, reached_limit: bool = False, called_tools: bool = False) -> None:
        if (rest := self._matcher.flush()) or not (self._has_begun or called_tools):
            self._send(rest)
        reason = "length" if reached_limit else "tool_calls" if called_tools else "stop"
        ending: Json = {"finish_reason": "stop" if self.has_stopped else reason}
        if self._exchange.call.reports_stop and self._matcher.matched in self._asked_stops:
            ending["stop_reason"] = self._matcher.matched
        self._add_choice(ending | self._exchange.stream.form.with_text(""))
        self.is_finished = True

    def _send(self, text: str, logprobs: Json | None = None) -> None:
        if not self._has_begun:
            self._has_begun, text = True, self._echo + text
        form = self._exchange.stream.form
        choice = form.with_text(text)
        form.delta_of(choice).setdefault(form.text_fields[0], text)  # an empty answer is "", not null
        self._add_choice({**choice, "logprobs": logprobs})

    def _add_choice(self, choice: Json) -> None:
        self._exchange.stream.add({"choices": [{"index": self._index, "logprobs": None, **choice}]})


def report_usage(exchange: Exchange, *calls: tuple[Any, Any]) -> None:
    """The tokens that the upstream read and wrote in each call. Unless it counted all, the usage is estimated."""
    read, written = zip(*calls, strict=True)
    if all(map(is_count, read + written)):
        exchange.stream.usage = normalise_usage({"prompt_tokens": sum(read), "completion_tokens": sum(written)})


class TextLogprobs:
    """Gives one choice's tokens the shape of a completion's logprobs, for servers that use that of a chat's."""

    def __init__(self, offset: int) -> None:
        """`offset` is the prompt's length, from which `text_offset` counts."""
        self._offset = offset

    def of(self, tokens: list[Json]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token["token"])
        return {
            "tokens": [token["token"] for token in tokens],
            "token_logprobs": [_logprob(token) for token in tokens],
            "top_logprobs": [
                {str(each["token"]): _logprob(each) for each in (*(token.get("top_logprobs") or ()), token)}
                for token in tokens
            ],
            "text_offset": offsets,
        }


def _logprob(token: Json) -> float:
    return -9999.0 if token.get("logprob") is None else token["logprob"]  # JSON has no -Infinity
