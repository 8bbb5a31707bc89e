"""No record, no reading: reads the log for a page or a route, and commits what it shows before that is shown."""

import asyncio
import time
from collections.abc import Callable
from typing import Literal, TypeVar

from gateway.audit.readings import Reading, add_readings
from gateway.core.errors import ApiError, UserError
from gateway.db.connection import Connection, StoreError
from gateway.keys.viewer import Viewer
from gateway.pipeline.features import Feature
from gateway.pipeline.state import Gateway

T = TypeVar("T")

_QUERY_SECONDS = 30  # a reader holds back checkpoints
_COMMIT_SECONDS = 5
_READS_AT_ONCE = 2
_REMEMBERED_SECONDS = 3600
_MAX_REMEMBERED = 100_000


class NotRecorded(ApiError):
    def __init__(self, cause: object) -> None:
        message = f"Content is not shown, since its reading cannot be recorded: {cause}"
        super().__init__(503, message, "audit_unavailable", retry_after=1)


class Readings(Feature):
    """Within an hour, showing a reader the same request in the same way is recorded once."""

    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)
        self._committing = asyncio.Lock()
        self._recorded: set[tuple[object, ...]] = set()
        self._forgets_at = 0.0

    async def read(
        self, viewer: Viewer, work: Callable[[Connection], T], via: Literal["dashboard", "api"] = "dashboard"
    ) -> T:
        """`work` asks `viewer` for whatever content it takes. A client that leaves stops it, as the time limit does."""
        try:
            async with asyncio.timeout(_QUERY_SECONDS), self._reads:
                result = await self._gateway.log.report(work)
        except TimeoutError:
            raise ApiError(504, f"The query was stopped after {_QUERY_SECONDS} s. Try a shorter period.") from None
        except StoreError as error:
            raise ApiError(503, f"The audit log cannot be read: {error}") from None
        if viewer.shown:
            try:
                async with asyncio.timeout(_COMMIT_SECONDS), self._committing:
                    await self._commit(viewer, via)
            except (StoreError, UserError, TimeoutError) as error:
                raise NotRecorded(str(error) or "the log did not answer in time") from None
        return result

    async def _commit(self, viewer: Viewer, via: Literal["dashboard", "api"]) -> None:
        if time.monotonic() > self._forgets_at or len(self._recorded) > _MAX_REMEMBERED:
            self._recorded, self._forgets_at = set(), time.monotonic() + _REMEMBERED_SECONDS
        readings = []
        marks: set[tuple[object, ...]] = set()
        for what, ids in viewer.shown.items():
            # The empty id stands for a search that found nothing.
            new = {id: mark for id in ids or [""] if (mark := (viewer.name, what, id)) not in self._recorded}
            if new:
                readings.append(Reading(viewer.name, via, what, list(filter(None, new))))
                marks.update(new.values())
        if readings:
            gateway = self._gateway
            await gateway.log.write(add_readings, readings, gateway.node, gateway.config.audit.seal_key)
            self._recorded |= marks
