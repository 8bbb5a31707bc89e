"""One simulated prediction, which runs whether or not anyone is listening."""

import asyncio
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from testbed.simulators.replicate_models import Model


class Prediction:
    def __init__(self, model: Model, version: str, given: dict[str, Any]) -> None:
        self.id = secrets.token_hex(13)
        self.model = model
        self.version = version
        self.input = given
        self.prompt = ""  # what the model saw, after its template
        self.output: list[str] = []
        self.status = "starting"
        self.error: str | None = None
        self.urls: dict[str, str] = {}
        self.created_at = datetime.now(UTC)
        self.started_at: datetime | None = None
        self.completed_at: datetime | None = None
        self._changed = asyncio.Event()

    @property
    def finished(self) -> bool:
        return self.completed_at is not None

    def start(self) -> None:
        if not self.finished:
            self.status, self.started_at = "processing", datetime.now(UTC)

    def emit(self, piece: str) -> None:
        if not self.finished:
            self.output.append(piece)
            self._changed.set()

    def finish(self, status: str, error: str | None = None) -> None:
        if not self.finished:
            self.status, self.error, self.completed_at = status, error, datetime.now(UTC)
            self._changed.set()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def document(self) -> dict[str, Any]:
        document = {
            "id": self.id,
            "model": self.model.name,
            "version": self.version,
            "input": self.input,
            "logs": f"Formatted prompt: `{self.prompt}`" if self.prompt else "",
            "output": list(self.output) or None,
            "data_removed": False,
            "error": self.error,
            "source": "api",
            "status": self.status,
            "urls": self.urls,
        }
        for name in ("created_at", "started_at", "completed_at"):
            if moment := getattr(self, name):
                document[name] = moment.strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if self.completed_at:
            document["metrics"] = {
                "predict_time": (self.completed_at - (self.started_at or self.completed_at)).total_seconds(),
                "total_time": (self.completed_at - self.created_at).total_seconds(),
            }
        return document
