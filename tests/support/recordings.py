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
