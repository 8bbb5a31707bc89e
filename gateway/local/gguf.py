"""Reads the settings at the head of a GGUF file. The `gguf` package would need NumPy, and maps every tensor too."""

import struct
from pathlib import Path
from typing import Any, BinaryIO

_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10


def read_metadata(path: Path) -> dict[str, Any]:
    """Raises ValueError where the file is not GGUF."""
    with path.open("rb") as file:
        try:
            if file.read(4) == b"GGUF" and _read(file, _UINT32) >= 2:
                _tensors, entries = _read(file, _UINT64), _read(file, _UINT64)
                return {_read(file, _STRING): _read(file, _read(file, _UINT32)) for _ in range(entries)}
        except (struct.error, KeyError, OverflowError, MemoryError):
            pass
    raise ValueError(f"{path.name} is not a whole GGUF file")


def _read(file: BinaryIO, kind: int) -> Any:
    if kind == _STRING:
        return file.read(_read(file, _UINT64)).decode(errors="replace")
    if kind == _ARRAY:
        item_kind, count = _read(file, _UINT32), _read(file, _UINT64)
        return [_read(file, item_kind) for _ in range(count)]
    layout = f"<{_NUMBER_FORMATS[kind]}"
    return struct.unpack(layout, file.read(struct.calcsize(layout)))[0]
