"""Recorded traffic of the real services. It is kept outside the repository, so comparisons with it skip without it."""

import json
from pathlib import Path
from typing import Any

import pytest

RECORDINGS = Path(__file__).resolve().parents[3] / "shared" / "data"


def exists(relative_path: str) -> bool:
    return (RECORDINGS / relative_path).is_file()


def load(relative_path: str) -> Any:
    if not exists(relative_path):
        pytest.skip(f"the optional recording {relative_path} is absent")
    return json.loads((RECORDINGS / relative_path).read_bytes())


def shape(value):
    """Keys and types. Nulls are dropped, since recordings made through a client show absent fields as null."""
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items() if item is not None and key != "input"}
    if isinstance(value, list):
        return [shape(item) for item in value[:1]]
    return type(value).__name__
