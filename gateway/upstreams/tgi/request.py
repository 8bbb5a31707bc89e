"""What a TGI server says of itself, and calls put into the form that its version accepts."""

import re
from typing import Any, NamedTuple

from gateway.core.errors import unsupported
from gateway.core.fields import typed_at, without_nulls
from gateway.core.jsonio import Json
from gateway.prompts.turns import Turn, turns_of
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.parameters import Parameters, with_parameters

_NARROWING = ("temperature", "top_p", "top_k", "typical_p")
_NEARLY_GREEDY = 0.01
_NEARLY_ONE = 1 - 1e-7  # anything closer is 1 as a 32-bit float


class TgiInfo(NamedTuple):
    """The reply to /info. A server that gives none is taken for the last release, with its default limits."""

    release: tuple[int, ...] = (3, 3, 7)
    model_id: str | None = None
    is_text_only: bool = False
    max_total_tokens: int | None = None
    max_concurrent_requests: int | None = None
    max_stop_sequences: int = 4

    @classmethod
    def described_by(cls, info: Any) -> "TgiInfo":
        if not isinstance(info, dict):
            return cls()
        known: Json = {name: info[name] for name in cls._fields if name[:4] == "max_" and type(info.get(name)) is int}
        if version := re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", str(info.get("version"))):
            known["release"] = tuple(map(int, version.groups()))
        if isinstance(info.get("model_id"), str):
            known["model_id"] = info["model_id"]
        return cls(is_text_only=info.get("model_pipeline_tag") == "text-generation", **known)


def native_parameters(exchange: Exchange) -> Json:
    """The `parameters` of /generate, but for `stop`."""
    given = Parameters(exchange)
    is_greedy, parameters = _sampling(given, _NARROWING)
    parameters |= {
        "details": True,
        "do_sample": not is_greedy,
        "max_new_tokens": given.take_length()[1],
        "repetition_penalty": given.take("repetition_penalty"),
        "grammar": _grammar(given.take("response_format")),
        "adapter_id": _adapter_id(given),
    }
    given.drop_rest()
    return without_nulls(parameters)


def chat_body(exchange: Exchange, info: TgiInfo, takes_images: bool) -> Json:
    """The body of /v1/chat/completions, but for `stop` and `stream`."""
    turns = turns_of(exchange.body["messages"], exchange.dropped)
    if any(turn.images for turn in turns) and not (takes_images and info.release >= (2, 0, 2)):
        raise unsupported("images")
    given = Parameters(exchange)
    is_greedy, body = _sampling(given, _NARROWING[:2])
    if is_greedy and info.release < (2, 0, 2):
        body["temperature"] = _NEARLY_GREEDY
        given.note_changed("temperature")
    elif is_greedy:
        body["temperature"] = 0
    # The route reads presence_penalty + 2 as the repetition penalty.
    if type(given.left.get("repetition_penalty")) in (int, float):
        body["presence_penalty"] = given.take("repetition_penalty") - 2
    body |= {
        "model": _adapter_id(given) or "tgi",  # any other name would be looked up as a LoRA adapter
        "messages": [_message(turn) for turn in turns],
        "max_tokens": given.take_length()[1],
        "response_format": _grammar(given.take("response_format")),
    }
    if "tools" in exchange.call.operation.features(exchange.body):
        body |= _tools(given, info)
    elif not exchange.body.get("stop"):  # the tokens of a stop sequence would show in them
        body |= {"logprobs": given.take("logprobs"), "top_logprobs": given.take("top_logprobs")}
    if body["response_format"] and "tools" in body:
        raise unsupported("response_format together with tools")
    if body["response_format"] and info.release < (2, 1, 0):
        raise unsupported("response_format before TGI 2.1, unless the model has a `template`")
    given.drop_rest()
    return without_nulls(body)


def _sampling(given: Parameters, narrowing: tuple[str, ...]) -> tuple[bool, Json]:
    """Whether decoding is greedy, and the settings. TGI refuses neutral values, and any of `narrowing` samples."""
    settings = {name: given.take(name) for name in narrowing}
    is_greedy = settings["temperature"] == 0 or settings["top_p"] == 0
    if is_greedy:
        settings = {}
    for name in ("top_p", "typical_p"):
        if type(settings.get(name)) in (int, float) and _NEARLY_ONE < settings[name] <= 1:
            del settings[name]
    if (settings.get("top_k") or 0) <= 0:
        settings.pop("top_k", None)
    if given.left.get("presence_penalty") == 0:
        given.take("presence_penalty")
    if 0 <= given.left.get("seed", -1) < 2**64:
        settings["seed"] = given.take("seed")
    settings["frequency_penalty"] = given.take("frequency_penalty") or None
    return is_greedy, settings


def _adapter_id(given: Parameters) -> Any:
    # An adapter is another model, so a client's choice of one would get round the access rules.
    return given.take("adapter_id") if given.is_configured("adapter_id") else None


def _grammar(response_format: Json | None) -> Json | None:
    if response_format is None or response_format.get("type", "text") == "text":
        return None
    if "value" in response_format:  # already in TGI's own form
        return response_format
    schema = (response_format.get("json_schema") or response_format).get("schema")
    if not (isinstance(schema, dict) and "properties" in schema):
        raise unsupported("a response_format without a JSON schema that has `properties`")
    return {"type": "json", "value": schema}


def _tools(given: Parameters, info: TgiInfo) -> Json:
    tools = given.take("tools")
    if not tools or any(tool.get("type", "function") != "function" for tool in tools):
        raise unsupported("`functions`, or tools other than of type function")
    functions = [with_parameters(tool["function"]) for tool in tools]
    choice = given.take("tool_choice") or "auto"
    if choice == "required" and info.release < (2, 4, 1):
        if len(functions) > 1:
            raise unsupported("tool_choice 'required' among several tools before TGI 2.4.1")
        choice = {"function": functions[0]}
    if isinstance(choice, dict):
        choice = typed_at(choice, str, "function", "name")  # every release reads a bare name
        if choice is None:
            raise unsupported("this form of tool_choice")
        functions = [function for function in functions if function["name"] == choice] or functions
    if given.left.get("parallel_tool_calls") is False:  # it never makes more than one call
        given.take("parallel_tool_calls")
    offered = [{"type": "function", "function": function} for function in functions]
    return {"tools": offered, "tool_choice": choice}  # without it, early releases ignore the tools


def _message(turn: Turn) -> Json:
    content = [*turn.images, {"type": "text", "text": turn.text}] if turn.images else turn.text
    return {"role": turn.role, "content": content}
