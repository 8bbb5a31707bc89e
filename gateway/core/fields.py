"""Checks and changes of a request's fields. Each error names the field and never quotes its value."""

from collections.abc import Mapping
from typing import Any

from gateway.core.errors import invalid
from gateway.core.jsonio import Json

Types = tuple[type, ...]
Path = tuple[str | int, ...]

STRING: Types = (str,)
INTEGER: Types = (int,)
NUMBER: Types = (float, int)
BOOLEAN: Types = (bool,)
ARRAY: Types = (list,)
OBJECT: Types = (dict,)

_NAMES = {str: "a string", int: "an integer", float: "a number", bool: "a boolean", list: "an array", dict: "an object"}


def expect(value: Any, types: Types, param: str) -> Any:
    """Return `value` if it has one of `types`."""
    if type(value) in types:
        return value
    if value is None:
        raise invalid(param, "is required")
    names = [_NAMES[kind] for kind in types if not (kind is int and float in types)]
    raise invalid(param, f"must be {' or '.join(names)}")


def expect_filled(value: Any, types: Types, param: str) -> Any:
    if not (value and type(value) in types):
        expect(value, types, param)
        raise invalid(param, "must not be empty")
    return value


def expect_fields(body: Json, table: Mapping[str, Types], prefix: str = "") -> None:
    """Check the fields that `table` knows. Absent, null and unknown ones pass."""
    for name, value in body.items():
        types = table.get(name)
        if types and value is not None and type(value) not in types:
            # Some clients have one number type, and write 100.0 for 100.
            if types is INTEGER and type(value) is float and value.is_integer():
                body[name] = int(value)
            else:
                expect(value, types, prefix + name)


def expect_items(items: list[Any], types: Types, param: str) -> None:
    for position, item in enumerate(items):
        if type(item) not in types:
            expect(item, types, f"{param}[{position}]")


def value_at(value: Any, *path: str) -> Any:
    """None unless objects lead there."""
    for name in path:
        value = value.get(name) if type(value) is dict else None
    return value


def typed_at(value: Any, kind: type, *path: str) -> Any:
    """What is at `path`, if it is of this kind."""
    return found if type(found := value_at(value, *path)) is kind else None


def without(holder: Json, *names: str) -> Json:
    unwanted = set(names)
    return {name: value for name, value in holder.items() if name not in unwanted}


def without_nulls(holder: Json) -> Json:
    return {name: value for name, value in holder.items() if value is not None}


def with_field(holder: Json, path: Path, value: Any) -> Json:
    """A copy of `holder` that has `value` at `path`, or for None nothing. Only what lies on the way is copied."""
    changed: Json = _with_value(holder, path, value)
    return changed


def _with_value(holder: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    step, inner = path[0], path[1:]
    if isinstance(step, int):
        return [*holder[:step], _with_value(holder[step], inner, value), *holder[step + 1 :]]
    if inner and (holder.get(step) is not None or value is not None):
        value = _with_value(holder.get(step) or {}, inner, value)
    return holder | {step: value} if value is not None else without(holder, step)
