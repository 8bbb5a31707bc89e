"""The server turns each tool's schema into a grammar, and one `pattern` that it cannot read fails the whole request."""

import re
from typing import Any

from gateway.core.jsonio import Json, dumps, loads

# Any escape but that of a special character, and any escape inside a class.
_UNREADABLE_ESCAPE = re.compile(r"\\[^.^$()|{}*+?\[\]]|\[[^\[\]\\]*\\")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def with_readable_patterns(tools: list[Json]) -> list[Json] | None:
    """A copy in which each such pattern has moved into its description, or None if there is none."""
    encoded = dumps(tools)
    if b'"pattern":"' not in encoded:
        return None
    copied: list[Json] = loads(encoded)
    functions = (tool.get("function") for tool in copied)
    pending: list[Any] = [function.get("parameters") for function in functions if isinstance(function, dict)]
    has_changed = False
    while pending:
        schema = pending.pop()
        if isinstance(schema, list):
            pending += schema
        elif isinstance(schema, dict):
            has_changed |= _move_pattern(schema)
            pending += (schema[name] for name in _SCHEMAS if name in schema)
            pending += (list(schema[name].values()) for name in _SCHEMAS_BY_NAME if type(schema.get(name)) is dict)
    return copied if has_changed else None


def _move_pattern(schema: Json) -> bool:
    pattern = schema.get("pattern")
    if not isinstance(pattern, str):
        return False
    if pattern.startswith("^") and pattern.endswith("$") and not _UNREADABLE_ESCAPE.search(pattern):
        return False
    # Padding it with `.*` would not do: in the grammar, `.` also matches the quote that ends the string.
    del schema["pattern"]
    schema["description"] = f"{schema.get('description') or ''} Must match the regular expression {pattern}".lstrip()
    return True
