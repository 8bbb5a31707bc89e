"""JSON schemas, fitted to the subset that Anthropic enforces for an answer's format and for strict tools."""

import re
from typing import Any

from gateway.core.jsonio import Json, dumps

_MAPS = ("properties", "$defs", "definitions")
_LISTS = ("anyOf", "allOf")
_ALWAYS_TAKEN = (*_MAPS, *_LISTS, "type", "title", "description", "default", "required", "const", "$ref")
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
# Lookaround, a backreference, a word boundary or a large repeat count.
_COMPLEX_PATTERN = re.compile(r"\(\?<?[=!]|\\[1-9kbB]|[{,]\d{3,}[,}]")


def fit_schema_of(schema: Json, parameter: str, dropped: list[str]) -> Any:
    keywords: dict[str, None] = {}
    fitted = fit_schema(schema, keywords)
    dropped += (f"{parameter}.{keyword}" for keyword in keywords)
    return fitted


def fit_schema(schema: Any, changed: dict[str, None]) -> Any:
    """Adds each keyword that it changes to `changed`. What cannot be enforced is told to the model in words.

    A schema that cannot be fitted, such as a recursive one or a map, is left for Anthropic to refuse.
    """
    if type(schema) is not dict:
        return schema
    fitted = _rephrased(schema, changed)
    if described := {name: fitted.pop(name) for name in list(fitted) if not _is_taken(name, fitted[name])}:
        changed |= dict.fromkeys(described)
        fitted["description"] = f"{fitted.get('description') or ''}\n\n{dumps(described).decode()}".lstrip()
    for name, value in fitted.items():
        if name in _MAPS and type(value) is dict:
            fitted[name] = {key: fit_schema(each, changed) for key, each in value.items()}
        elif name in _LISTS and type(value) is list:
            fitted[name] = [fit_schema(each, changed) for each in value]
        elif name == "items":
            fitted[name] = fit_schema(value, changed)
    return fitted


def _rephrased(schema: Json, changed: dict[str, None]) -> Json:
    schema = schema.copy()
    if type(parts := schema.get("allOf")) is list and len(parts) == 1 and type(parts[0]) is dict and "$ref" in parts[0]:
        schema = schema.pop("allOf")[0] | schema
        changed["allOf"] = None
    if "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")
        changed["oneOf"] = None
    # An answer without further properties fits the open schema too.
    kinds = schema["type"] if type(schema.get("type")) is list else [schema.get("type")]
    if ("object" in kinds or "properties" in schema) and schema.get("additionalProperties", True) in (True, {}):
        schema["additionalProperties"] = False
        changed["additionalProperties"] = None
    return schema


def _is_taken(name: str, value: Any) -> bool:
    match name:
        case "format":
            return value in _FORMATS
        case "pattern":
            return not _COMPLEX_PATTERN.search(str(value))
        case "minItems":
            return value in (0, 1)
        case "enum":
            return type(value) is list and not any(type(each) in (dict, list) for each in value)
        case "items":
            return type(value) is dict
    return name in _ALWAYS_TAKEN or name == "additionalProperties"
