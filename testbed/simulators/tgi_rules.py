"""What each version of TGI accepts as a generation request."""

from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from testbed.simulators.common import tokenize

Release = tuple[int, ...]

ERROR_STATUSES = {"generation": 424, "overloaded": 429, "incomplete_generation": 500, "healthcheck": 503}

# The router's Rust types. A trailing ? marks an Option, the only kind that takes null.
JSON_TYPES = {
    "string": lambda value: isinstance(value, str),
    "bool": lambda value: isinstance(value, bool),
    "f32": lambda value: type(value) in (int, float),
    "i32": lambda value: type(value) is int and -(2**31) <= value < 2**31,
    "u32": lambda value: type(value) is int and 0 <= value < 2**32,
    "u64": lambda value: type(value) is int and 0 <= value < 2**64,
    "map": lambda value: isinstance(value, dict),
    "maps": lambda value: isinstance(value, list) and all(isinstance(item, dict) for item in value),
    "strings": lambda value: isinstance(value, list) and all(isinstance(item, str) for item in value),
    "floats": lambda value: isinstance(value, list) and all(type(item) in (int, float) for item in value),
}
PARAMETER_TYPES = {
    **dict.fromkeys(("temperature", "repetition_penalty", "frequency_penalty", "top_p", "typical_p"), "f32?"),
    **dict.fromkeys(("max_new_tokens", "best_of", "top_n_tokens", "truncate"), "u32?"),
    **dict.fromkeys(("do_sample", "details", "decoder_input_details", "watermark"), "bool"),
    "top_k": "i32?",
    "seed": "u64?",
    "stop": "strings",
    "return_full_text": "bool?",
    "grammar": "map?",
    "adapter_id": "string?",
}


class TgiError(Exception):
    def __init__(self, message: str, kind: str = "validation") -> None:
        self.message = f"Input validation error: {message}" if kind == "validation" else message
        self.kind = kind

    def body(self) -> dict[str, str]:
        return {"error": self.message, "error_type": self.kind}

    def response(self) -> web.Response:
        return web.json_response(self.body(), status=ERROR_STATUSES.get(self.kind, 422))


@dataclass
class Limits:
    """Named as the launcher's options are."""

    max_input_tokens: int = 4095
    max_total_tokens: int = 4096
    max_concurrent_requests: int = 128
    max_best_of: int = 2
    max_stop_sequences: int = 4


@dataclass
class Generation:
    """A request as the model gets it, and what came of it."""

    prompt: str
    parameters: dict[str, Any]  # in native form, whichever route was called
    prompt_tokens: int
    max_new_tokens: int
    sampling: bool
    tokens: list[dict[str, Any]] = field(default_factory=list)
    finish_reason: str | None = None
    abandoned: bool = False

    @property
    def text(self) -> str:
        return "".join(token["text"] for token in self.tokens if not token["special"])


def undeserializable(reason: str) -> web.HTTPException:
    """The web framework's own refusal: plain text, and no 200 even for a stream."""
    return web.HTTPUnprocessableEntity(text=f"Failed to deserialize the JSON body into the target type: {reason}")


def check_types(document: Any, types: dict[str, str], required: tuple[str, ...] = ()) -> None:
    if not isinstance(document, dict):
        raise undeserializable("invalid type, expected a struct")
    for name in required:
        if name not in document:
            raise undeserializable(f"missing field `{name}`")
    for name, kind in types.items():
        if name not in document or (document[name] is None and kind.endswith("?")):
            continue
        if not JSON_TYPES[kind.rstrip("?")](document[name]):
            raise undeserializable(f"{name}: invalid type, expected {kind.rstrip('?')}")


def check_grammar_shape(grammar: dict[str, Any] | None, release: Release) -> None:
    if grammar is None:
        return
    check_types(grammar, {"type": "string"}, required=("type",))
    kinds = ["json", "regex"]
    if release >= (2, 1, 0):
        kinds.append("json_object")
    if release >= (3, 3, 0):
        kinds.append("json_schema")
    if grammar["type"] not in kinds:
        raise undeserializable(f"unknown variant `{grammar['type']}`, expected one of {', '.join(kinds)}")
    check_types(grammar, {"value": "string"} if grammar["type"] == "regex" else {}, required=("value",))
    if grammar["type"] == "json_schema":
        check_types(grammar["value"], {}, required=("schema",))


def validate(prompt: str, parameters: dict[str, Any], limits: Limits, release: Release, stream: bool) -> Generation:
    given = {name: value for name, value in parameters.items() if value is not None}
    sampling = (
        given.get("do_sample", False)
        or given.get("temperature", 1) != 1
        or not given.keys().isdisjoint({"top_k", "top_p", "typical_p"})
    )
    _check_ranges(given, limits)
    _check_best_of(given, limits, sampling, stream)
    _check_grammar(given.get("grammar"))
    if stream and given.get("decoder_input_details"):
        raise TgiError("`decoder_input_details` == true is not supported when streaming tokens")
    if not prompt:
        raise TgiError("`inputs` cannot be empty")

    length = len(tokenize(prompt))
    length = min(length, given.get("truncate", length))
    new = given.get("max_new_tokens", max(limits.max_total_tokens - length, 0) if release >= (3, 0, 0) else 100)
    checked = min(new, 1024) if release >= (3, 1, 1) else new
    if length + checked > limits.max_total_tokens:
        raise TgiError(
            f"`inputs` tokens + `max_new_tokens` must be <= {limits.max_total_tokens}. "
            f"Given: {length} `inputs` tokens and {checked} `max_new_tokens`"
        )
    if length > limits.max_input_tokens:
        raise TgiError(f"`inputs` must have less than {limits.max_input_tokens} tokens. Given: {length}")
    return Generation(prompt, given, length, new, sampling)


def _check_ranges(given: dict[str, Any], limits: Limits) -> None:
    for name in ("temperature", "repetition_penalty", "top_k", "max_new_tokens"):
        if given.get(name, 1) <= 0:
            raise TgiError(f"`{name}` must be strictly positive")
    for name in ("top_p", "typical_p"):
        if name in given and not 0 < given[name] < 1:
            raise TgiError(f"`{name}` must be > 0.0 and < 1.0")
    if abs(given.get("frequency_penalty", 0)) > 2:
        raise TgiError("`frequency_penalty` must be >= -2.0 and <= 2.0")
    if given.get("top_n_tokens", 0) > 5:
        raise TgiError(f"`top_n_tokens` must be >= 0 and <= 5. Given: {given['top_n_tokens']}")
    if not 1 <= given.get("truncate", 1) <= limits.max_input_tokens:
        raise TgiError(f"`truncate` must be strictly positive and less than {limits.max_input_tokens}")
    if (stops := len(given.get("stop", ()))) > limits.max_stop_sequences:
        raise TgiError(f"`stop` supports up to {limits.max_stop_sequences} stop sequences. Given: {stops}")


def _check_best_of(given: dict[str, Any], limits: Limits, sampling: bool, stream: bool) -> None:
    best_of = given.get("best_of", 1)
    if not 1 <= best_of <= limits.max_best_of:
        raise TgiError(f"`best_of` must be > 0 and <= {limits.max_best_of}. Given: {best_of}")
    if best_of == 1:
        return
    if stream:
        raise TgiError("`best_of` != 1 is not supported when streaming tokens")
    if not sampling:
        raise TgiError("you must use sampling when `best_of` is > 1")
    if "seed" in given:
        raise TgiError("`seed` must not be set when `best_of` > 1")


def _check_grammar(grammar: dict[str, Any] | None) -> None:
    if grammar is None or grammar["type"] == "regex":
        return
    schema = grammar["value"]["schema"] if grammar["type"] == "json_schema" else grammar["value"]
    if not isinstance(schema, dict) or "properties" not in schema:
        raise TgiError("grammar is not valid: Grammar must have a 'properties' field")
