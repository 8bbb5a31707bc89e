"""JSON as indented lines for a person to read, with its strings unescaped."""

from collections.abc import Container, Iterator
from typing import Any

from gateway.core.jsonio import dumps, loads_or_none

_INDENT = "  "
_MAX_DEPTH = 8
_SHORT = 100


def readable_arguments(arguments: str) -> str:
    """A tool call's arguments. They stay as they are if they are short and plain, or not a JSON object."""
    if len(arguments) <= _SHORT and "\\" not in arguments:
        return arguments
    parsed = loads_or_none(arguments)
    return outline(parsed) if parsed and isinstance(parsed, dict) else arguments


def outline(value: Any, opaque: Container[str] = ()) -> str:
    """Of a long string under a name in `opaque`, only the length is given."""
    return "\n".join(_lines(value, opaque, depth=0))


def _lines(value: Any, opaque: Container[str], depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value or '""').split("\n")
    elif _fits_a_line(value) or depth == _MAX_DEPTH:
        yield dumps(value).decode()
    elif isinstance(value, list):
        for item in value:
            first, *rest = _lines(item, opaque, depth + 1)
            yield f"- {first}"
            yield from (_INDENT + line for line in rest)
    else:
        for name, item in value.items():
            is_opaque = name in opaque and isinstance(item, str) and len(item) > _SHORT
            lines = [f"({len(item):,} characters)"] if is_opaque else list(_lines(item, opaque, depth + 1))
            if len(lines) == 1 and (isinstance(item, str) or _fits_a_line(item)):
                yield f"{name}: {lines[0]}"
            else:
                yield f"{name}:"
                yield from (_INDENT + line for line in lines)


def _fits_a_line(value: Any) -> bool:
    if isinstance(value, list):
        return not any(isinstance(item, str | list | dict) for item in value)
    return not (value and isinstance(value, dict))
