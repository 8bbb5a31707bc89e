"""Runs one batch to its end: keeps a few of its lines under way, and stores their results."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from gateway.audit.events import Author
from gateway.audit.file_lines import in_portions
from gateway.batches import store
from gateway.batches.files import lifetime, require_room
from gateway.batches.line import LineClient, Retry, Setbacks
from gateway.batches.replay import ReplayClient
from gateway.batches.store import Batch, NotMine, Result
from gateway.config.schema import Key, Team
from gateway.core.errors import ApiError, UserError
from gateway.core.jsonio import Json, loads
from gateway.db.connection import StoreError
from gateway.pipeline.state import Gateway

log = logging.getLogger(__name__)

_PAGE_LINES = 1000
_MAX_LINES_AT_ONCE = 256
_MAX_BYTES_AT_ONCE = 4 * 2**20  # or one line, however large
_STARTS_PER_STEP = 16  # each takes its first steps at once, while other requests wait
_SPARE_LINES = 8  # in the queue, so that a slot that is freed is taken at once
# For an upstream whose slots are not known, by whether it is private.
_LINES_WITHOUT_LIMIT = {True: 4, False: 16}
_SAVE_SECONDS = 0.1
_IDLE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 30
_CUT_SHORT_ERRORS = {
    "cancelled": {"code": "batch_cancelled", "message": "The batch was cancelled before this line had ended"},
    "expired": {"code": "batch_expired", "message": "The batch expired before this line had ended"},
}


class Runner:
    def __init__(self, gateway: Gateway, batch: Batch, writing: asyncio.Lock, author: Author) -> None:
        """`writing` is held around each write, so that batches leave the pool's other connections to requests."""
        self.batch = batch  # as it was last read
        self.running: dict[int, LineClient] = {}  # by the line's number
        self.has_masked_lines = False
        self._gateway = gateway
        self._writing = writing
        self._author = author
        self._client_class = ReplayClient if batch.is_replay else LineClient
        self._models: list[str] = loads(batch.models)
        self._waiting: deque[int] = deque()
        self._sizes: dict[int, int] = {}  # of the lines that wait or run
        self._setbacks: dict[int, Setbacks] = {}
        self._read_up_to: int | None = 0  # None after the last line
        self._results: list[Result] = []
        self._has_expired_lines = False
        self._lack_of_room: Json | None = None  # for results: the error with which lines then end
        self._has_news = asyncio.Event()
        self._save_at = 0.0
        # After a refusal that will pass, it pauses and then starts again with one line, and one more for each result.
        self._ramp_limit = _MAX_LINES_AT_ONCE
        self._pause_seconds = self._paused_until = 0.0

    async def run(self) -> None:
        """Returns once the batch has ended, another gateway has taken it on, or this one is stopping."""
        async with asyncio.TaskGroup() as self._lines:
            is_failing = False
            while True:
                try:
                    if await self._step():
                        return
                    is_failing = False
                except NotMine:
                    for client in self.running.values():
                        client.withdraw("Another gateway has taken its batch on")
                    return
                except (StoreError, UserError) as error:
                    if not is_failing:
                        log.warning("Batch %s waits for the log: %s", self.batch.id, error)
                    is_failing = True
                    await asyncio.sleep(1)

    def note_state(self, batch: Batch | None, erased: Iterable[int]) -> None:
        """From the log: the batch unless it has ended, and which of the lines under way have been erased."""
        self.batch = batch if batch and batch.run == self.batch.run else self.batch._replace(run=None)
        for number in erased:
            if client := self.running.get(number):
                client.withdraw("Its line was erased")
        self._has_news.set()

    def withdraw_waiting(self, reason: str) -> None:
        for client in self.running.values():
            if not client.is_at_upstream:
                client.withdraw(reason)

    async def _step(self) -> bool:
        """Says whether there is nothing more to do here."""
        gateway = self._gateway
        if self.batch.run is None:
            raise NotMine
        self._has_news.clear()
        is_leaving, cut_short = gateway.is_stopping or gateway.is_handing_over, self.batch.cut_short
        for client in self.running.values() if cut_short else ():
            client.withdraw(f"Its batch was {cut_short}")
        if is_leaving:
            self.withdraw_waiting("The gateway is stopping")
        has_started = not is_leaving and await self._start_lines()
        is_all_over = not self.running and (is_leaving or not (self._waiting or self._read_up_to is not None))
        if self._results and (is_all_over or time.monotonic() >= self._save_at):
            await self._save()
        if is_all_over:
            if is_leaving or await self._end():
                return True
            self._read_up_to = 0  # to find the lines whose results were lost
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if has_started else _SAVE_SECONDS if self._results else _IDLE_SECONDS):
                await self._has_news.wait()
        return False

    async def _start_lines(self) -> bool:
        """Each line is read just before it starts, so that none is sent after it was erased."""
        gateway = self._gateway
        if self._read_up_to is not None and len(self._waiting) < _PAGE_LINES // 2:
            page = await gateway.log.read(store.unanswered_lines, self.batch, self._read_up_to, _PAGE_LINES)
            self._sizes.update(page)
            self._waiting.extend(number for number, _ in page)
            self._read_up_to = page[-1][0] if len(page) == _PAGE_LINES else None
        if not (numbers := self._next_numbers()):
            return False
        clients = await gateway.log.read(self._client_class.read, gateway, self.batch, numbers)
        for _ in numbers:
            self._waiting.popleft()
        for client in clients:
            self.running[client.line.number] = client
            self._lines.create_task(self._run_line(client))
        return True

    def _next_numbers(self) -> list[int]:
        if len(self._results) >= _PAGE_LINES:
            return []
        if self.batch.cut_short or self._lack_of_room:
            room = 4 * _STARTS_PER_STEP - len(self.running)
        elif time.monotonic() < self._paused_until or self._gateway.refuses_everything:
            return []
        else:
            room = min(min(self._ramp_limit, self._lines_at_once()) - len(self.running), _STARTS_PER_STEP)
        numbers: list[int] = []
        held = sum(self._sizes[number] for number in self.running)
        for number in self._waiting:
            if len(numbers) >= room or (held and held + self._sizes[number] > _MAX_BYTES_AT_ONCE):
                break
            numbers.append(number)
            held += self._sizes[number]
        return numbers

    def _lines_at_once(self) -> int:
        """Enough to keep the slots busy, and no more than the key's limits would let in."""
        router, keyring, batch = self._gateway.router, self._gateway.keyring, self.batch
        stages = (stage for model in self._models for stage in router.plan(model, None).stages)
        upstreams = {each.upstream.name: bool(each.upstream.private) for stage in stages for each in stage}
        has_private = any(upstreams.values())
        limits = [router.backends[name].slots.limit for name, private in upstreams.items() if private == has_private]
        wanted = sum(
            limit + min(limit, _SPARE_LINES) if limit else _LINES_WITHOUT_LIMIT[has_private] for limit in limits
        )
        counts = [wanted or _STARTS_PER_STEP]
        for rules in keyring.rules_of(Key(name=batch.key_name, team=batch.team)) if batch.key_name else ():
            if rules.max_concurrency:  # half of what others share is left to them
                counts.append(rules.max_concurrency // 2 if isinstance(rules, Team) else rules.max_concurrency)
            if batch.end_user and rules.per_user and rules.per_user.max_concurrency:
                counts.append(rules.per_user.max_concurrency // 2)
        return max(min(counts), 1)

    async def _run_line(self, client: LineClient) -> None:
        number, cut_short = client.line.number, self.batch.cut_short
        client.setbacks = self._setbacks.pop(number, client.setbacks)
        outcome = await client.run(_CUT_SHORT_ERRORS[cut_short] if cut_short else self._lack_of_room)
        del self.running[number]
        if isinstance(outcome, Retry):
            self._setbacks[number] = outcome.setbacks
            self._waiting.append(number)
            if outcome.seconds is not None:
                self._pause(outcome.seconds)
        else:
            del self._sizes[number]
            self._results.append(outcome)
            self.has_masked_lines |= outcome.masked_input is not None
            self._has_expired_lines |= cut_short == "expired"
            self._ramp_limit, self._pause_seconds = min(self._ramp_limit + 1, _MAX_LINES_AT_ONCE), 0
        self._has_news.set()

    def _pause(self, seconds: float) -> None:
        now = time.monotonic()
        if now >= self._paused_until:  # lines that were under way together count as one refusal
            self._pause_seconds = min(2 * self._pause_seconds or 1, _MAX_PAUSE_SECONDS)
        self._ramp_limit, self._paused_until = 1, max(self._paused_until, now + max(seconds, self._pause_seconds))

    async def _save(self) -> None:
        sizes = [len(line.data or b"") + len(masked or b"") for line, _, masked in self._results]
        for portion in in_portions(enumerate(sizes)):
            async with self._writing:
                await self._gateway.log.write(
                    store.add_results, self.batch, self._results[: len(portion)], self._author
                )
            del self._results[: len(portion)]
        self._save_at = time.monotonic() + _SAVE_SECONDS
        if not self.batch.is_replay:  # whose results hold nothing
            await self._check_room()

    async def _check_room(self) -> None:
        try:
            await self._gateway.log.read(require_room, self.batch.owner, self._gateway.config.limits)
            self._lack_of_room = None
        except ApiError as error:
            self._lack_of_room = {"code": error.code, "message": error.message}

    async def _end(self) -> bool:
        seconds = lifetime(self._gateway.config.audit, self.batch.output_seconds)
        async with self._writing:
            return await self._gateway.log.write(
                store.end_batch, self.batch, seconds, self._has_expired_lines, self._author
            )
