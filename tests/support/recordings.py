"""Recorded traffic of the real services. It is kept outside the repository, so tests skip without it."""

import json
from pathlib import Path
from typing import Any

import pytest

RECORDINGS = Path(__file__).resolve().parents[3] / "shared" / "data"


def load(relative_path: str) -> Any:
    path = RECORDINGS / relative_path
    if not path.is_file():
        pytest.skip(f"the optional recording {relative_path} is absent")
    return json.loads(path.read_bytes())
