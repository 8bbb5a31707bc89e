"""An upstream's model files while the gateway serves: one download each, whoever waits for it or leaves."""

import asyncio
import logging
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from gateway.config.schema import Model
from gateway.core.errors import Fault, UpstreamError
from gateway.local.download import FileError, ModelFile
from gateway.local.settings import GgufSettings

log = logging.getLogger(__name__)

_UNKNOWN_SIZE_STEP = 500 * 10**6


def files_of(models: list[Model]) -> dict[Path, GgufSettings]:
    """Each file, with all that the models which share it say about it."""
    files: dict[Path, GgufSettings] = {}
    for model in models:
        if isinstance(model, GgufSettings) and model.file:
            given = {name: value for name in ("download_url", "sha256", "md5") if (value := getattr(model, name))}
            files[model.file] = replace(files.get(model.file, model), **given)
    return files


class Files:
    def __init__(self, models: list[Model]) -> None:
        self._files = {path: ModelFile(model, partial(self._note, path)) for path, model in files_of(models).items()}
        self._tasks: dict[Path, asyncio.Task[str | None]] = {}
        self._steps: dict[Path, tuple[str, int]] = {}

    def state(self, path: Path | None) -> str | None:
        if path not in self._steps:
            return None
        return "loading" if self._steps[path][0] == "verifying" else "downloading"

    def is_ready(self, path: Path) -> bool:
        return self._files[path].is_ready

    async def provide(self, path: Path) -> None:
        if path not in self._tasks:
            self._tasks[path] = asyncio.create_task(self._provide(path))
        if problem := await asyncio.shield(self._tasks[path]):
            raise UpstreamError(Fault.LAUNCH, f"lacks the model's file: {problem}")

    async def close(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _provide(self, path: Path) -> str | None:
        try:
            await self._files[path].provide()
        except FileError as error:
            log.error("%s: %s", path.parent, error)
            return str(error)
        finally:
            del self._tasks[path]
            self._steps.pop(path, None)
        return None

    def _note(self, path: Path, phase: str, done: int, total: int | None) -> None:
        """A log has no room for a bar, so it gets a line for each tenth."""
        step = phase, 0 if phase != "downloading" else done * 10 // total if total else done // _UNKNOWN_SIZE_STEP
        if self._steps.get(path) != step:
            self._steps[path] = step
            amount = f", {done / 1e6:,.0f}" + (f" of {total / 1e6:,.0f} MB" if total else " MB")
            log.info("%s: %s%s", path.name, phase, amount if phase == "downloading" and done else "")
