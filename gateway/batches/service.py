"""Takes on the batches that no living gateway runs, and deletes the files that have expired."""

import asyncio
import logging
from contextlib import suppress

from gateway.audit.events import Author
from gateway.audit.upkeep.batch_files import delete_expired_files
from gateway.audit.upkeep.deletion import free_space
from gateway.audit.upkeep.retention import PATIENCE
from gateway.batches import store
from gateway.batches.runner import Runner
from gateway.batches.store import Batch
from gateway.core.errors import UserError
from gateway.db.connection import Connection, StoreError
from gateway.pipeline.features import Feature
from gateway.pipeline.state import Gateway

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_LAST_SAVE_SECONDS = 5
_AFTER_CRASH_SECONDS = 30


class Batches(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self.author = Author(gateway.node, gateway.config.audit.seal_key)
        self.writing = asyncio.Lock()
        self._clearing = asyncio.Lock()
        self._runners: dict[Runner, asyncio.Task[None]] = {}
        self._has_news = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None
        self._sweeper: asyncio.Task[None] | None = None
        gateway.before_keys_change.append(self._withdraw_replays)

    def wake(self) -> None:
        """The log has a batch that is unfinished, or has changed."""
        self._has_news.set()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())

    def sweep(self) -> None:
        """The log has a file that has expired."""
        if self._sweeper is None or self._sweeper.done():
            self._sweeper = asyncio.create_task(self._sweep())

    async def stop(self) -> None:
        if self._runners:  # each stores the results that it has
            await asyncio.wait(self._runners.values(), timeout=_LAST_SAVE_SECONDS)
        tasks = [task for task in (self._watcher, self._sweeper, *self._runners.values()) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _withdraw_replays(self) -> None:
        """Where each may go was worked out from the rules that are about to change."""
        for runner in self._runners:
            if runner.batch.is_replay:
                runner.withdraw_waiting("The rules of keys have changed")

    async def _watch(self) -> None:
        while self._runners or self._has_news.is_set():
            self._has_news.clear()
            with suppress(StoreError, UserError):  # the runners and the chores say so, and this is asked for again
                await self._update_runners()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._has_news.wait()

    async def _update_runners(self) -> None:
        gateway, run = self._gateway, self._gateway.writer.committer.run
        under_way = {runner: list(runner.running) for runner in self._runners}
        ids = {runner.batch.id for runner in under_way}

        def read(db: Connection) -> tuple[dict[str, Batch], dict[Runner, dict[int, str]], list[Batch]]:
            erased = {runner: store.erased_lines(db, runner.batch, numbers) for runner, numbers in under_way.items()}
            return {batch.id: batch for batch in store.unfinished_batches(db)}, erased, store.claimable(db, run, ids)

        unfinished, erased, claimable = await gateway.log.read(read)
        for runner in under_way:
            runner.note_state(unfinished.get(runner.batch.id), erased[runner])
        if claimable and not (gateway.refuses_everything or gateway.is_handing_over):
            async with self.writing:
                claimed = await gateway.log.write(store.claim, run, ids)
            for batch in claimed:
                runner = Runner(gateway, batch, self.writing, self.author)
                self._runners[runner] = asyncio.create_task(self._run(runner))

    async def _run(self, runner: Runner) -> None:
        try:
            await runner.run()
            if runner.has_masked_lines and not self._gateway.is_stopping:
                await self._clear_scraps()
        except Exception:
            log.exception("Batch %s failed inside the gateway, and will be carried on", runner.batch.id)
            await asyncio.sleep(_AFTER_CRASH_SECONDS)
        finally:
            del self._runners[runner]
            self._has_news.set()

    async def _clear_scraps(self) -> None:
        """The disk still has the bytes of masked lines as they came."""
        with suppress(StoreError, UserError):
            async with self._clearing:
                await self._gateway.log.chore(free_space, PATIENCE)

    async def _sweep(self) -> None:
        with suppress(StoreError, UserError):
            await self._gateway.log.chore(delete_expired_files, self.author)
