"""What the adapters of plain text generators share: parameters taken one by one, and text turned into chunks."""

from collections.abc import Sequence
from typing import Any

from gateway.core.call import stops_of
from gateway.core.errors import unsupported
from gateway.core.jsonio import Json
from gateway.core.normalise import normalise_usage
from gateway.prompts.stops import StopMatcher
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.providers.changes import LIMIT_NAMES, is_meaningful
from gateway.upstreams.providers.table import remove_flags

# The gateway honours these itself, whatever the upstream takes.
_HANDLED = frozenset(("model", "stop", "stream", "stream_options"))
_HANDLED_BY_KIND = {
    "chat": _HANDLED | {"messages"},
    "completion": _HANDLED | {"prompt", "echo"},
    "embedding": {"model", "input", "dimensions", "encoding_format"},
}
# A limit that is overruled or is none, and the input of another kind of request.
_HARMLESS_WHEN_LEFT = (*LIMIT_NAMES, "messages", "prompt", "input")
# The names that llama.cpp and Ollama have for other servers' parameters.
REPEAT_NAMES = {"repetition_penalty": "repeat_penalty", "repeat_penalty_num": "repeat_last_n"}
# Values that ask for nothing.
_IDLE: Json = {
    "best_of": 1,
    "functions": [],
    "logit_bias": {},
    "logprobs": False,
    "modalities": ["text"],
    "n": 1,
    "response_format": {"type": "text"},
    "suffix": "",
    "tool_choice": "none",
    "tools": [],
}


def prompts_of(body: Json, takes_suffix: bool = False) -> list[str]:
    """The prompts of a completion."""
    prompts = body["prompt"] if isinstance(body["prompt"], list) else [body["prompt"]]
    if not isinstance(prompts[0], str):
        raise unsupported("token ids as the prompt")
    if body.get("suffix") and not takes_suffix:
        raise unsupported("suffix")
    return prompts


def with_parameters(function: Json) -> Json:
    """For servers that refuse a tool whose schema is missing, or has no `properties`."""
    return function | {"parameters": {"type": "object", "properties": {}} | (function.get("parameters") or {})}


def take_prefill_flags(exchange: Exchange) -> None:
    """For an upstream that continues the last message unasked: the client's way of asking is honoured, not dropped."""
    if exchange.is_prefill:
        remove_flags(exchange.body)


class Parameters:
    """A call's parameters. Whichever the adapter has not taken by `drop_rest` are named as dropped."""

    def __init__(self, exchange: Exchange) -> None:
        self._model = exchange.model
        self.dropped = exchange.dropped
        handled = _HANDLED_BY_KIND[exchange.call.kind]
        self.left = {
            name: value
            for name, value in exchange.body.items()
            if value is not None
            and name not in handled
            and not (type(value) is type(_IDLE.get(name)) and value == _IDLE[name])
        }

    def take(self, name: str) -> Any:
        return self.left.pop(name, None)

    def take_length(self) -> tuple[str, int | None]:
        """The limit on the answer's tokens, and the name that it came under."""
        name = "max_completion_tokens" if "max_completion_tokens" in self.left else "max_tokens"
        length = self.left.get(name)
        if length is None or length < 0:  # some clients write -1 for no limit
            return name, None
        del self.left[name]
        if self.left.get("max_tokens") == length:
            del self.left["max_tokens"]
        return name, length

    def is_configured(self, name: str) -> bool:
        """Whether the value is the operator's, from the model's `defaults` or `overrides`."""
        model = self._model
        return name in self.left and self.left[name] == (model.defaults | model.overrides).get(name)

    def note_changed(self, name: str) -> None:
        self.dropped.append(name)

    def refuse_meaningful(self, *but_for: str) -> None:
        """Pass the upstream over if the answer would mean something else without a parameter that is left."""
        for name, value in self.left.items():
            if name not in (*_HARMLESS_WHEN_LEFT, *but_for) and is_meaningful(name, value):
                raise unsupported(name)

    def drop_rest(self) -> None:
        self.dropped.extend(self.left)
        self.left = {}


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


def report_usage(exchange: Exchange, prompt_tokens: Any, completion_tokens: Any) -> None:
    """Give the upstream's own counts. Without both, the usage is estimated."""
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    exchange.stream.usage = normalise_usage(usage)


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
