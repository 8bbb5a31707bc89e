"""Takes one request from upstream to upstream until one answers."""

import asyncio
import random

from gateway.audit.recorder import Recorder
from gateway.config.schema import Key
from gateway.core.call import Call
from gateway.routing.attempt import Attempt
from gateway.routing.delivery import Client
from gateway.routing.failures import (
    Decision,
    Failure,
    Step,
    decide,
    error_on_giving_up,
    error_when_none_is_left,
    repairs_for,
)
from gateway.routing.policy import Candidate
from gateway.routing.router import Router
from gateway.routing.selection import Selection
from gateway.upstreams.exchange import Answer

_CLEANUP_SECONDS = 10


async def relay(
    call: Call, key: Key | None, router: Router, recorder: Recorder, client: Client, only: list[Candidate] | None = None
) -> Answer:
    """The answer. All but the last chunks of a stream have gone to `client` by then. Raises `ApiError`."""
    selection = Selection(router, call, key, recorder)
    if only:
        selection.prefer(lambda member: member.candidate in only)
    history: list[tuple[Failure, Decision]] = []
    while lease := await selection.next_lease():
        async with lease:
            repairs = repairs_for(lease.candidate.target, history) if history else {}
            result = await Attempt(call, lease, repairs, recorder, client, router.config.limits.max_body_bytes).run()
            if isinstance(result, Answer):
                return result
            decision = decide(result, history, router.config.routing.retries)
            if decision.rest:
                lease.rest(result.error, decision.rest)
            elif decision.counts_for_health:
                lease.note_failure(result.error)
        if decision.step is Step.GIVE_UP:
            raise error_on_giving_up(result)
        if decision.step is Step.NEXT:
            selection.exclude(result.target)
        history.append((result, decision))
        recorder.save()
        await _pause(result, decision)
    raise selection.refusal(error_when_none_is_left(call.model, history))


async def _pause(failure: Failure, decision: Decision) -> None:
    if failure.cleanups:
        await asyncio.wait(failure.cleanups, timeout=_CLEANUP_SECONDS)
    if decision.step is Step.RETRY:
        await asyncio.sleep(max(failure.error.retry_after or 0, decision.backoff * random.uniform(0.5, 1)))
