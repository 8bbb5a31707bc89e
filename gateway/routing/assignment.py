"""What an attempt holds at an upstream, and what it tells that upstream's health."""

import logging
import time
from typing import Self

from gateway.core.errors import Fault, UpstreamError
from gateway.routing.backend import Member
from gateway.routing.failures import Decision, Step
from gateway.routing.observations import Observations
from gateway.upstreams.slots import Slot

log = logging.getLogger(__name__)

_NOT_THE_UPSTREAMS_FAULT = (Fault.BAD_REQUEST, Fault.CONTEXT, Fault.UNSUPPORTED, Fault.DIVERGED, Fault.OVERLOADED)


class Assignment:
    """A slot; an adapter that no reload closes meanwhile; and the one probe of an upstream whose rest is over."""

    __slots__ = (
        "_client",
        "_probes",
        "_streams_at",
        "adapter",
        "backend",
        "candidate",
        "is_last_resort",
        "member",
        "slot",
    )

    def __init__(self, member: Member, slot: Slot, client: str, is_last_resort: bool) -> None:
        self.member = member
        self.candidate, self.backend = member
        self.slot = slot
        self.is_last_resort = is_last_resort
        self._client = client
        self._streams_at: Observations | None = None  # a reload may replace the backend's

    def __enter__(self) -> Self:
        self.adapter = self.backend.borrow()
        self._probes = self.backend.health.claim_probe(self.candidate.settings.name, self._client)
        return self

    def __exit__(self, *exception: object) -> None:
        for probe in self._probes:
            probe.is_probed = False
        if self._streams_at:
            self._streams_at.streams -= 1
        self.slot.release()
        self.backend.give_back(self.adapter)

    def note_answer(self, is_whole: bool) -> None:
        self.backend.observed.answered_at = time.monotonic()
        if not is_whole:
            self._streams_at = self.backend.observed
            self._streams_at.streams += 1
        if self.backend.health.answered(self.candidate.settings.name, self._client, is_whole):
            self.backend.queue.wake_all()

    def note_failure(self, error: UpstreamError, decision: Decision) -> None:
        health, model = self.backend.health, self.candidate.settings.name
        if decision.step is not Step.REPAIR and self._is_to_blame(error):
            self.backend.observed.note_failure(error.message, is_unreachable=error.fault is Fault.CONNECT)
        if decision.rest:
            health.rest(model, decision.rest)
        elif not (
            decision.counts_for_health and health.failed(error.fault, model, self._client, self.backend.cooldown)
        ):
            return
        log.warning("Resting upstream '%s': it %s", self.candidate.upstream.name, error.message)
        self.backend.queue.wake_all()

    def _is_to_blame(self, error: UpstreamError) -> bool:
        if error.fault is Fault.NOT_FOUND:  # only the file's names are promised
            return self.candidate.model in self.candidate.upstream.models
        return not (error.is_verdict or error.fault in _NOT_THE_UPSTREAMS_FAULT)
