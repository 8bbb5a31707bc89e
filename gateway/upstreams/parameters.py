"""For an adapter that translates: a call's parameters, taken one by one, so that none is left out unnamed."""

from typing import Any

from gateway.core.errors import unsupported
from gateway.core.jsonio import Json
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
