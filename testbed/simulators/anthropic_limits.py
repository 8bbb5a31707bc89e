"""What each Claude model takes, and the subset of JSON Schema. Each check yields the words of a 400."""

import re
from typing import NamedTuple

ALL_EFFORTS = ("low", "medium", "high", "xhigh", "max")
SAMPLING_DEFAULTS = {"temperature": 1, "top_p": 1, "top_k": None}


class Claude(NamedTuple):
    """The defaults are those of Opus 4.7."""

    thinking: tuple[str, ...] = ("adaptive", "disabled")
    efforts: tuple[str, ...] = ALL_EFFORTS
    is_new: bool = True  # it takes no sampling parameters, and does not show its thinking unasked
    thinks_unasked: bool = False
    is_newest: bool = False  # it takes no forced tool call, and its signatures cover the system prompt and tools
    prefills: bool = False
    max_output: int = 64_000
    takes_speed: bool = False
    takes_geo: bool = True


_WITH_BUDGET = Claude(("enabled", "disabled"), (), is_new=False, prefills=True, takes_geo=False)
MODELS = {
    "claude-haiku-4-5": _WITH_BUDGET._replace(max_output=8192),
    "claude-opus-4-5": _WITH_BUDGET._replace(efforts=ALL_EFFORTS[:3]),
    "claude-sonnet-4-6": Claude(("enabled", "adaptive", "disabled"), (*ALL_EFFORTS[:3], "max"), is_new=False),
    "claude-opus-4-7": Claude(),
    "claude-sonnet-5": Claude(thinks_unasked=True),
    "claude-opus-5": Claude(thinks_unasked=True, takes_speed=True),
    "claude-sonnet-5-5": Claude(("adaptive", "between_tools"), thinks_unasked=True, is_newest=True),
    "claude-opus-5-5": Claude(("adaptive",), thinks_unasked=True, is_newest=True, takes_speed=True),
    "claude-fable-5-1": Claude(("adaptive",), thinks_unasked=True, is_newest=True),
}
# Deployments' names, which say nothing of their models.
MODELS |= {"drafter": _WITH_BUDGET, "writer": MODELS["claude-sonnet-4-6"], "planner": MODELS["claude-opus-5-5"]}

_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid"}
_BOUNDS = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("maxItems", "uniqueItems", "minProperties", "maxProperties", "oneOf"),
}


def faults_in_settings(body, version):
    model, kind = MODELS[body["model"]], body.get("thinking", {}).get("type")
    effort = body.get("output_config", {}).get("effort")
    for name in body.keys() & SAMPLING_DEFAULTS.keys():
        if version != "2023-06-01" or (model.is_new and body[name] != SAMPLING_DEFAULTS[name]):
            yield f"`{name}` is deprecated for this model."
    if kind == "adaptive" and kind not in model.thinking:
        yield "adaptive thinking is not supported on this model"
    elif kind and kind not in model.thinking:
        yield f'"thinking.type.{kind}" is not supported for this model.'
    if effort and effort not in model.efforts:
        yield f"This model does not support effort level '{effort}'. Supported levels: {', '.join(model.efforts)}."
    is_off = kind in ("disabled", "between_tools")
    if is_off and effort in ("xhigh", "max") and model.thinks_unasked and body["model"] != "claude-sonnet-5":
        yield f"thinking cannot be turned off at the effort '{effort}'."
    if model.is_newest and body.get("tool_choice", {}).get("type") in ("any", "tool"):
        yield 'tool_choice: type "tool" and "any" are not supported for this model.'
    if body.get("speed") == "fast" and not model.takes_speed:
        yield f"'{body['model']}' does not support the `speed` parameter."
    if "inference_geo" in body and not model.takes_geo:
        yield f"'{body['model']}' does not support inference_geo."
    user = body.get("metadata", {}).get("user_id") or ""
    if len(user) > 512:
        yield "metadata.user_id: String should have at most 512 characters"
    if re.search(r"\S@\S+\.\w", user):
        yield "user_id appears to contain an email address"


def faults_in_tools_and_format(body):
    tools = body.get("tools", ())
    for number, tool in enumerate(tools):
        if not re.fullmatch("[a-zA-Z0-9_-]{1,128}", tool.get("name", "toolset")):
            yield f"tools.{number}.custom.name: String should match pattern '^[a-zA-Z0-9_-]{{1,128}}$'"
    schemas = {f"tools.{n}.custom": tool["input_schema"] for n, tool in enumerate(tools) if tool.get("strict")}
    if len(schemas) > 20:
        yield f"Too many strict tools ({len(schemas)}). The maximum number of strict tools supported is 20."
    if "format" in body.get("output_config", {}):
        schemas["output_config.format.schema"] = body["output_config"]["format"]["schema"]
    optional = unions = 0
    for place, root in schemas.items():
        for schema, is_recursive in _parts(root, root, ("#",)):
            if is_recursive:
                yield f"{place}: Circular reference detected in schema definitions"
            yield from (f"{place}: {fault}" for fault in _faults_in(schema))
            optional += len(schema.get("properties", {}).keys() - set(schema.get("required", ())))
            unions += "anyOf" in schema or type(schema.get("type")) is list
    if optional > 24 or unions > 16:
        yield "Schema is too complex for compilation."


def _parts(schema, root, followed):
    reference = schema.get("$ref", "")
    yield schema, reference in followed
    if reference.startswith("#/") and reference not in followed:
        _, group, name = reference.split("/")
        yield from _parts(root[group][name], root, (*followed, reference))
    inner = [*schema.get("properties", {}).values(), *schema.get("anyOf", ()), *schema.get("allOf", ())]
    for each in [*inner, schema["items"]] if "items" in schema else inner:
        yield from _parts(each, root, followed)


def _faults_in(schema):
    kind, refused = schema.get("type"), schema.keys() & _BOUNDS
    if "object" in str(kind) and schema.get("additionalProperties") is not False:
        yield "For 'object' type, 'additionalProperties' must be explicitly set to false"
    conditions = {
        "format": schema.get("format", "uri") not in _FORMATS,
        "minItems": schema.get("minItems", 0) > 1,
        "pattern": re.search(r"\(\?<?[=!]|\\[1-9b]|\d{4}\}", schema.get("pattern", "")),
        "enum": any(type(value) in (dict, list) for value in schema.get("enum", ())),
        "allOf": any("$ref" in part for part in schema.get("allOf", ())),
        "$ref": not schema.get("$ref", "#").startswith("#"),
    }
    for name in sorted(refused | {name for name, holds in conditions.items() if holds}):
        yield f"For '{kind}' type, property '{name}' is not supported"
