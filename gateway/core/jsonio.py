"""JSON in one place. msgspec is used because it keeps integers of any size exact, such as a large `seed`."""

import gc
from collections.abc import Callable
from typing import Any

import msgspec

Json = dict[str, Any]

loads: Callable[[bytes | bytearray | str], Any] = msgspec.json.Decoder().decode
dumps: Callable[[Any], bytes] = msgspec.json.Encoder().encode
verbatim = msgspec.Raw  # JSON that `dumps` copies as it is

_CONTAINERS = frozenset((dict, list))

# Everything that `loads` raises for bytes it cannot read.
UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


def loads_or_none(data: bytes | str) -> Any:
    try:
        return loads(data)
    except UNREADABLE:
        return None


def is_deeper_than(value: Any, levels: int) -> bool:
    """Whether `value` nests more than `levels` objects or arrays."""
    level = [value]
    for _ in range(levels):
        level = gc.get_referents(*level)  # the values in these objects and arrays, at the speed of C
        if not level:
            return False
    return any(type(item) in (dict, list) for item in level)
