"""Reads the settings at the head of a GGUF file. The `gguf` package would need NumPy, and maps every tensor too."""

import struct
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
# Far above any tokenizer's. A damaged size would otherwise have gigabytes of weights read as settings.
_MAX_ITEMS, _MAX_STRING_BYTES = 2**22, 2**26


def read_metadata(path: Path) -> dict[str, Any]:
    """Raises ValueError where the file is not GGUF."""
    with path.open("rb") as file, suppress(struct.error, KeyError, OverflowError, EOFError, RecursionError):
        if file.read(4) == b"GGUF" and _read(file, _UINT32) >= 2:
            _tensors, entries = _read(file, _UINT64), _read_size(file, _MAX_ITEMS)
            return {_read(file, _STRING): _read(file, _read(file, _UINT32)) for _ in range(entries)}
    raise ValueError(f"{path.name} is not a whole GGUF file")


def _read(file: BinaryIO, kind: int) -> Any:
    if kind == _STRING:
        size = _read_size(file, _MAX_STRING_BYTES)
        if len(text := file.read(size)) < size:
            raise EOFError
        return text.decode(errors="replace")
    if kind == _ARRAY:
        item_kind, count = _read(file, _UINT32), _read_size(file, _MAX_ITEMS)
        return [_read(file, item_kind) for _ in range(count)]
    layout = f"<{_NUMBER_FORMATS[kind]}"
    return struct.unpack(layout, file.read(struct.calcsize(layout)))[0]


def _read_size(file: BinaryIO, highest: int) -> int:
    size: int = _read(file, _UINT64)
    if size > highest:
        raise OverflowError
    return size
