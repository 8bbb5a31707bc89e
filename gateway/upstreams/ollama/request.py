"""Calls put into the form of Ollama's own API, where it can be told not to shorten a prompt."""

from typing import Any

from gateway.core.call import stops_of
from gateway.core.jsonio import Json
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.ollama.messages import messages_of, tools_of
from gateway.upstreams.ollama.models import Description
from gateway.upstreams.text import Parameters, unsupported

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed"),
    *("frequency_penalty", "presence_penalty", "repeat_penalty", "repeat_last_n"),
)
_OWN_NAMES = {"repetition_penalty": "repeat_penalty", "repeat_penalty_num": "repeat_last_n"}
_THINK_OF_EFFORT = {"none": False, "minimal": "low", "low": "low", "medium": "medium", "high": "high"}


def chat_body(exchange: Exchange, model: Description) -> Json:
    given = Parameters(exchange)
    body = _generation(exchange, given, model)
    body["messages"] = messages_of(exchange.body["messages"], exchange.dropped)
    if tools := tools_of(given, is_refused=exchange.body.get("tool_choice") == "none"):
        body["tools"] = tools
    if (think := _think(given, model)) is not None:
        body["think"] = think
    if given.take("logprobs"):
        body |= {"logprobs": True, "top_logprobs": given.take("top_logprobs") or 0}
    given.refuse_meaningful("tool_choice")
    given.drop_rest()
    return body


def generate_body(exchange: Exchange, model: Description) -> Json:
    """But for `prompt`."""
    given = Parameters(exchange)
    # Thinking would be cut out of the text.
    body = _generation(exchange, given, model) | {"think": False}
    if suffix := given.take("suffix"):
        body["suffix"] = suffix  # only the model's template knows where that goes
    else:
        body["raw"] = True
    if (count := given.take("logprobs")) is not None:
        if exchange.body.get("echo"):
            raise unsupported("the prompt's logprobs (echo with logprobs)")
        body |= {"logprobs": True, "top_logprobs": count}
    given.refuse_meaningful()
    given.drop_rest()
    return body


def embed_body(exchange: Exchange) -> Json:
    body = exchange.body
    texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
    if not isinstance(texts[0], str):
        raise unsupported("token ids as the input")
    given = Parameters(exchange)
    settings = _operators_settings(given)
    given.drop_rest()
    return settings | {"model": body["model"], "input": texts, "truncate": False}


def _generation(exchange: Exchange, given: Parameters, model: Description) -> Json:
    body = _operators_settings(given)
    options = body["options"]
    options.update((name, given.take(name)) for name in _SAMPLING if name in given.left)
    for name, own_name in _OWN_NAMES.items():
        if name in given.left and own_name not in options:
            options[own_name] = given.take(name)
    name, length = given.take_length()
    if length is not None:
        options["num_predict"] = max(length, 1)  # 0 would mean no limit
        if not length:
            given.note_changed(name)
    # Ollama removes the sequence that it stops at, and then the gateway could not say which it was.
    if (stops := stops_of(exchange.body)) and not exchange.call.reports_stop:
        options["stop"] = [*stops, *model.stops]
    if response_format := given.take("response_format"):
        body["format"] = _format(response_format)
    # With `shift`, a long answer would push the start of the prompt out of the context.
    return body | {"model": exchange.body["model"], "stream": True, "truncate": False, "shift": False}


def _operators_settings(given: Parameters) -> Json:
    """These load or unload the model for everyone, so a client has no say in them."""
    settings: Json = {"options": {}}
    if given.is_configured("options") and isinstance(given.left["options"], dict):
        settings["options"] |= given.take("options")
    if given.is_configured("keep_alive"):
        settings["keep_alive"] = given.take("keep_alive")
    return settings


def _format(response_format: Json) -> Any:
    if response_format["type"] == "text":
        return None
    if response_format["type"] not in ("json_object", "json_schema"):
        raise unsupported("this type of response_format")
    schema = (response_format.get("json_schema") or response_format).get("schema")
    return schema if isinstance(schema, dict) and schema else "json"


def _think(given: Parameters, model: Description) -> Any:
    """Ollama refuses the request if the model cannot think. The wish is then left to be named."""
    if model.can_think is False:
        for name, off in (("think", False), ("reasoning_effort", "none")):
            if given.left.get(name) == off:
                given.take(name)
        return None
    if "think" in given.left:
        return given.take("think")
    effort = given.left.get("reasoning_effort")
    if not isinstance(effort, str):
        return None
    think = _THINK_OF_EFFORT.get(effort, "high")
    if think in (effort, False):
        given.take("reasoning_effort")
    return think
