"""Finds one request its next upstream, and a slot there. The policy is applied afresh before every hop."""

import time

from gateway.audit.record import Record
from gateway.config.schema import Key
from gateway.core.call import Call, features_of
from gateway.core.errors import ApiError
from gateway.routing.policy import Candidate
from gateway.routing.pools import Member
from gateway.routing.router import Router
from gateway.routing.tailor import changes_requests, tailor

Place = tuple[str, str]  # a model and an upstream's name


def place_of(candidate: Candidate) -> Place:
    return candidate.model, candidate.upstream.name


def _stage_of(candidate: Candidate) -> Place:
    return candidate.model, candidate.upstream.pool or candidate.upstream.name


class Selection:
    def __init__(self, router: Router, call: Call, key: Key | None, record: Record) -> None:
        self.client = record.key_name or record.client_ip or ""
        # How often each place has been tried, and those that this request is done with.
        self.tries: dict[Place, int] = {}
        self.exhausted: set[Place] = set()
        self.waited_too_long = False
        self._router = router
        self._call = call
        self._key = key
        self._record = record
        self._features = features_of(call.body)
        self._lacking: str | None = None
        self._overdraft: ApiError | None = None
        self.last_resort: Place | None = None
        self._last_wait: tuple[Place | None, float] = (None, 0.0)  # an upstream or pool, and the seconds queued there

    async def take_slot(self) -> Member | None:
        """The next member to try, with one of its slots taken; None when there is none left."""
        router = self._router
        waits_since = None
        while members := self._next_stage():
            if unprobed := [backend for _, backend in members if not backend.probed.is_set()]:
                await unprobed[0].probed.wait()
            elif free := [member for member in members if member.backend.slots.has_room]:
                member = free[0] if len(free) == 1 else router.pools.choose(free, self._call, self.client)
                member.backend.slots.active += 1
                return member
            else:
                waits_since = waits_since or time.monotonic()
                deadline = waits_since + max(backend.timeouts.queue for _, backend in members)
                if time.monotonic() + 0.001 >= deadline:
                    self.exhausted.update(place_of(candidate) for candidate, _ in members)
                    self.waited_too_long, waits_since = True, None
                elif granted := await self._wait(members, deadline):
                    return granted
        return None

    def waited_at(self, candidate: Candidate) -> float:
        stage, seconds = self._last_wait
        return seconds if stage == _stage_of(candidate) else 0.0

    def note_wait(self, candidate: Candidate, seconds: float) -> None:
        self._last_wait = _stage_of(candidate), self.waited_at(candidate) + seconds
        self._record.queue_ms = round((self._record.queue_ms or 0) + seconds * 1000, 3)

    def refusal(self) -> ApiError:
        """Why no upstream was tried."""
        if self.waited_too_long:
            return ApiError(429, "No upstream had a free slot in time", "queue_timeout", retry_after=1)
        if self._overdraft:
            return self._overdraft
        if self._lacking:
            message = f"No upstream that serves '{self._call.model}' supports {_describe(self._lacking)}"
            param = self._lacking if self._lacking in self._call.body else None
            return ApiError(400, message, "unsupported_feature", param=param)
        return self._router.plan(self._call.model, self._key, self._call.body.get("models")).refusal()

    async def _wait(self, members: list[Member], deadline: float) -> Member | None:
        router, clock = self._router, time.monotonic()
        wanted = [backend.slots for _, backend in members]
        try:
            slots = await router.queue.wait(self.client, wanted, deadline - clock, router.config.limits.max_queue)
        finally:
            self.note_wait(members[0].candidate, time.monotonic() - clock)
        if slots is None:
            return None
        # The wait may have outlasted the upstream's health, the key's budget or the file.
        granted = next((member for member in self._next_stage() if member.backend.slots is slots), None)
        if granted is None:
            router.queue.release(slots)
        return granted

    def _next_stage(self) -> list[Member]:
        router = self._router
        resting = []
        for stage in router.plan(self._call.model, self._key, self._call.body.get("models")).stages:
            members = []
            for candidate in stage:
                place = place_of(candidate)
                member = Member(candidate, router.backends[place[1]])
                if place in self.exhausted or not self._suits(member):
                    continue
                is_retry = place in self.tries or place == self.last_resort
                if is_retry or not member.backend.health.is_resting(candidate.settings.name, self.client):
                    members.append(member)
                else:
                    resting.append(member)
            if members:
                return members
        if resting and self.last_resort not in self.tries and not self.waited_too_long:
            # Trying one beats refusing. The one whose failure is oldest has had the longest to recover.
            member = min(resting, key=lambda each: (each.backend.health.is_down, each.backend.health.last_failure))
            self.last_resort = place_of(member.candidate)
            return [member]
        return []

    def _suits(self, member: Member) -> bool:
        candidate, backend = member
        features = features_of(tailor(self._call, candidate)[0]) if changes_requests(candidate) else self._features
        if lacking := backend.cannot(self._call.kind, features, candidate.settings):
            self._lacking = self._lacking or lacking
            return False
        key = self._key and self._router.keys.get(self._key.name, self._key)
        if key and key.budget and self._is_priced(candidate):
            self._overdraft = self._router.allowances[key.name].overdraft(key.budget)
            return self._overdraft is None
        return True

    def _is_priced(self, candidate: Candidate) -> bool:
        others = (candidate.upstream.models.get(name) for name in self._call.body.get("models") or ())
        return candidate.settings.is_priced or any(other and other.is_priced for other in others)


def _describe(feature: str) -> str:
    return {"n": "n above 1", "embedding": "embeddings", "completion": "completions"}.get(feature, feature)
