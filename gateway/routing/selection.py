"""Finds one request its next upstream, and a slot there. The policy is applied afresh before every attempt."""

import asyncio
from collections.abc import Callable, Iterator
from itertools import product
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from gateway.audit.recorder import Recorder
from gateway.core.call import Call, Priority
from gateway.core.errors import ApiError, forget_frames
from gateway.core.patterns import first_match
from gateway.limits.meter import Meter
from gateway.routing.assignment import Assignment
from gateway.routing.backend import Member
from gateway.routing.model_settings import apply_settings, changes_requests
from gateway.routing.policy import Candidate, Target
from gateway.routing.router import Router
from gateway.routing.spending import Spending
from gateway.upstreams.slots import Slot, Slots, Waiter

if TYPE_CHECKING:
    from gateway.routing.shared_account import SharedAccount

_UNNAMED = "unnamed"


class Selection:
    def __init__(self, router: Router, call: Call, meter: Meter, recorder: Recorder) -> None:
        self._router = router
        self._call = call
        self._meter = meter
        self._key = meter.key
        self._recorder = recorder
        self._client = recorder.client
        self._features = call.operation.features(call.body)
        has_files = "files" in self._features
        self._account: SharedAccount | None = None
        if call.is_translated or has_files:
            self._account = resolve_name("gateway.routing.shared_account:SharedAccount")(
                router, call, meter.key, has_files
            )
        self._spending = Spending(call, meter, recorder, self._account.second_models if self._account else None)
        self._fitted: dict[Target, Call] = {}  # the call within the rules of each upstream's account
        self._tried: set[Target] = set()
        self._excluded: set[Target] = set()
        self._refusing_types: tuple[str, ...] = ()
        self._last_resort: Target | None = None
        self._ranks: tuple[Callable[[Member], bool] | None, ...] = (None,)
        # Of the search for the next attempt's slot.
        self._full: tuple[Slots, ...] = ()  # shared with other gateways, and just asked in vain
        self._waited = self._waits_since = 0.0
        # Why upstreams were passed over, for the refusal.
        self._waited_too_long = False
        self._lacking: str | None = None
        self._beyond_rules: ApiError | None = None

    async def look_up_ids(self) -> None:
        """First of all: which upstream gave this key each id that the request names."""
        if self._account:
            await self._account.look_up(self._recorder.owner)

    async def would_allow(self, candidate: Candidate) -> bool:
        """Whether every rule would let the request go there, for an answer that needs no attempt."""
        await self.look_up_ids()
        if candidate not in self._router.plan_for(self._call, self._key).candidates_for(candidate.model):
            return False
        member = self._router.member_of(candidate)
        return self._suits(member) and bool(await self._spending.affordable([member]))

    def call_for(self, assignment: Assignment) -> Call:
        return self._fitted[assignment.candidate.target] if self._account else self._call

    async def next_assignment(self) -> Assignment | None:
        """A slot at the first upstream that is allowed, able, healthy and within budget; None when none is left.

        The members are chosen once and paid for once. Only a refusal or a wait leads to another look.
        """
        while members := self._next_stage():
            config = self._router.config
            if unprobed := [backend for _, backend in members if not backend.probed.is_set()]:
                await self._meter.apply_in_turn()  # before it waits, and before its body is stored
                self._recorder.save()
                await unprobed[0].probed.wait()
                continue
            if not await self._spending.reserve_for(members) or self._router.config is not config:
                continue
            if assignment := await self._take_slot(members):
                self._full, self._waited, self._waits_since = (), 0.0, 0.0
                return assignment
        return None

    def exclude(self, target: Target) -> None:
        self._excluded.add(target)

    def keep_private(self, but_not: str) -> None:
        """From now on use only private upstreams, and none of the type `but_not`."""
        self._refusing_types += (but_not,)

    def prefer(self, *ranks: Callable[[Member], bool]) -> None:
        """From now on use only members that pass one of these tests, and all that pass an earlier one first."""
        self._ranks = ranks

    def refusal(self, upstreams_error: ApiError | None) -> ApiError:
        """What the client is told once no upstream is left."""
        if self._waited_too_long:
            return ApiError(429, "No upstream had a free slot in time", "queue_timeout", retry_after=1)
        # Where those that were asked are unable, it is the budget that stands in the way.
        is_unable = upstreams_error is not None and upstreams_error.code == "unsupported_feature"
        if error := (is_unable and self._spending.refusal) or upstreams_error or self._spending.refusal:
            return error
        if self._beyond_rules:
            return self._beyond_rules
        if self._lacking == _UNNAMED:
            message = (
                f"An upstream that is not private serves {self._call.operation.plural} only for names in its "
                f"`models` or `prices`, and '{self._call.model}' is in neither"
            )
            return ApiError(404, message, "model_not_found", param="model")
        if self._lacking:
            names = {
                "n": "n above 1",
                "prefill": "continuing a final assistant message (prefill)",
                self._call.kind: self._call.operation.plural,
            }
            message = f"No upstream that serves '{self._call.model}' supports {names.get(self._lacking, self._lacking)}"
            param = self._lacking if self._lacking in self._call.body else None
            return ApiError(400, message, "unsupported_feature", param=param)
        return self._router.plan_for(self._call, self._key).refusal()

    def _next_stage(self) -> list[Member]:
        """The usable members of the first pool, or lone upstream, that has any."""
        resting = []
        stages = self._router.plan_for(self._call, self._key).stages
        for is_in_rank, (place, stage) in product(self._ranks, enumerate(stages)):
            members = []
            for candidate in stage:
                member = Member(candidate, self._router.backends[candidate.upstream.name])
                if self._excluded and candidate.target in self._excluded:
                    continue
                if (is_in_rank and not is_in_rank(member)) or not self._suits(member):
                    continue
                if self._spending.rules_out(member, place):
                    continue
                is_resting = member.backend.health.is_resting(candidate.settings.name, self._client)
                if is_resting and candidate.target not in self._tried and candidate.target != self._last_resort:
                    resting.append(member)
                else:
                    members.append(member)
            if members:
                return members
        if resting and self._last_resort not in self._tried and not self._waited_too_long:
            # Trying one beats refusing. The one whose failure is oldest has had the longest to recover.
            member = min(resting, key=lambda each: (each.backend.health.is_down, each.backend.health.last_failure))
            self._last_resort = member.candidate.target
            return [member]
        return []

    def _suits(self, member: Member) -> bool:
        call, (candidate, backend) = self._call, member
        if self._refusing_types and (not candidate.upstream.private or candidate.upstream.type in self._refusing_types):
            return False
        features = self._features
        if changes_requests(candidate):
            features = call.operation.features(apply_settings(call, candidate)[0])
        lacking = backend.cannot(call.kind, features, candidate.settings)
        if call.wants_prefill and backend.capability("prefill", candidate.settings) is False:
            lacking = lacking or "prefill"
        if call.operation.must_be_named and not _is_private_or_named(candidate):
            lacking = lacking or _UNNAMED
        if lacking:
            self._lacking = self._lacking or lacking
            return False
        if self._account:
            try:
                self._fitted[candidate.target] = self._account.fit(member)
            except ApiError as error:
                self._beyond_rules = self._beyond_rules or forget_frames(error)
                return False
        return True

    async def _take_slot(self, members: list[Member]) -> Assignment | None:
        model = members[0].candidate.model
        free = [member for member in members if _may_have_room(member.backend.slots, model, self._full)]
        if not free:
            self._full = ()
            return await self._wait_for_slot(members)
        member = free[0] if len(free) == 1 else self._router.pools.choose(free, self._call, self._client)
        slots = member.backend.slots
        if not slots.must_ask:
            return self._assign(member, slots.take(model))
        if (slot := await slots.ask(model, self._call.priority)) is None:
            self._full += (slots,)
            return None
        return await self._assign_if_still_wanted(slot, waited_for=None)

    async def _wait_for_slot(self, members: list[Member]) -> Assignment | None:
        """Stand in the queue, for what is left of the longest `timeouts.queue` among the members.

        A low request has `timeouts.total` instead, for its waits at all stages together.
        """
        self._recorder.save()  # so that a request in the queue is in the log
        router, backends, now = self._router, [backend for _, backend in members], asyncio.get_running_loop().time()
        self._waits_since = self._waits_since or now
        queue_seconds = max(backend.timeouts.queue for backend in backends)
        total_seconds = max(queue_seconds, *(backend.timeouts.total for backend in backends))
        priority, user = self._call.priority, self._recorder.record.end_user
        if priority is Priority.LOW:
            queue_seconds = total_seconds = max(backend.timeouts.total for backend in backends)
        model, wanted = members[0].candidate.model, [backend.slots for backend in backends]
        waiter = Waiter(self._client, model, wanted, queue_seconds - self._waited, user, priority)
        try:
            seconds_left = self._waits_since + total_seconds - now
            slot = await router.queue.wait(waiter, router.config.limits.max_queue, seconds_left)
        finally:
            self._recorder.note_wait(waiter.waited, [candidate.upstream.name for candidate, _ in members])
        self._waited += waiter.waited
        if slot and (assignment := await self._assign_if_still_wanted(slot, members)):
            return assignment
        if waiter.has_timed_out:
            self._excluded.update(candidate.target for candidate, _ in members)
            self._waited_too_long = True
            if priority is not Priority.LOW:
                self._waited = self._waits_since = 0.0
        return None

    async def _assign_if_still_wanted(self, slot: Slot, waited_for: list[Member] | None) -> Assignment | None:
        """The wait may have outlasted the upstream's health, the budget or the file."""
        assignment = None
        try:
            if waited_for:
                await self._spending.confirm_for(waited_for)
            members = [
                each
                for each in self._next_stage()
                if each.backend.slots is slot.slots and each.candidate.model == slot.model
            ]
            if members and self._spending.covers(members):
                assignment = self._assign(members[0], slot)
            return assignment
        finally:
            if assignment is None:
                slot.release()

    def _assign(self, member: Member, slot: Slot) -> Assignment:
        candidate = member.candidate
        target = candidate.target
        if self._router.on_spill and not candidate.upstream.private:
            for upstream, reason in self._private_ones_ahead(candidate):
                self._router.on_spill(upstream, candidate.upstream.name, reason)
        self._tried.add(target)
        self._spending.begin_attempt()
        self._waited_too_long = False
        if candidate.upstream.pool:
            self._router.pools.remember(self._call, self._client, candidate.upstream.name)
        return Assignment(member, slot, self._client, is_last_resort=target == self._last_resort)

    def _private_ones_ahead(self, chosen: Candidate) -> Iterator[tuple[str, str]]:
        """The upstreams that would have had the request if they were not `down` or `full`."""
        for stage in self._router.plan_for(self._call, self._key).stages:
            is_last = any(each.target == chosen.target for each in stage)
            for candidate in stage:
                name, backend = candidate.upstream.name, self._router.backends[candidate.upstream.name]
                is_able = not backend.cannot(self._call.kind, self._features, candidate.settings)
                if not (candidate.upstream.private and is_able):
                    continue
                if candidate.target in self._tried:
                    if backend.observed.failures_after(self._recorder.record.clock):
                        yield name, "down"
                elif backend.health.is_resting(candidate.settings.name, self._client):
                    yield name, "down"
                elif candidate.target in self._excluded or (
                    is_last and not _may_have_room(backend.slots, candidate.model, self._full)
                ):
                    yield name, "full"
            if is_last:
                return


def _is_private_or_named(candidate: Candidate) -> bool:
    """A list price does not count: it says nothing of what the operator wants sent there."""
    model, upstream, _ = candidate
    return bool(upstream.private) or model in upstream.models or first_match(upstream.prices, model) is not None


def _may_have_room(slots: Slots, model: str, full: tuple[Slots, ...]) -> bool:
    return slots.has_room(model) or (slots.must_ask and slots not in full)
