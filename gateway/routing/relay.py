"""Takes one request from upstream to upstream until one answers."""

import asyncio
import random

from gateway.audit.recorder import Recorder
from gateway.core.call import Call
from gateway.core.errors import ApiError
from gateway.limits.meter import Meter
from gateway.routing.attempt import AnswerSink, Attempt
from gateway.routing.failures import (
    Decision,
    Failure,
    Step,
    breaks_in,
    decide,
    error_on_giving_up,
    error_when_none_is_left,
    first_refusal_in,
    repairs_for,
)
from gateway.routing.policy import Candidate
from gateway.routing.resumption import Resumption
from gateway.routing.router import Router
from gateway.routing.selection import Selection
from gateway.upstreams.exchange import Answer

_CLEANUP_SECONDS = 10


async def relay(
    call: Call,
    meter: Meter,
    router: Router,
    recorder: Recorder,
    client: AnswerSink,
    only: list[Candidate] | None = None,
) -> Answer:
    """The answer. All but the last chunks of a stream have gone to `client` by then. Raises `ApiError`."""
    selection = Selection(router, call, meter, recorder)
    if only:
        selection.prefer(lambda member: member.candidate in only)
    await selection.look_up_ids()
    history: list[tuple[Failure, Decision]] = []
    resumption: Resumption | None = None
    try:
        while assignment := await selection.next_assignment():
            routing, max_bytes = router.config.routing, router.config.limits.max_body_bytes
            with assignment:
                repairs = repairs_for(assignment.candidate.target, history) if history else {}
                fitted = selection.call_for(assignment)
                splice = resumption.splice_at(assignment.member, max_bytes) if resumption else None
                result = await Attempt(fitted, assignment, repairs, splice, recorder, client, max_bytes).run()
                if isinstance(result, Answer):
                    return result
                decision = decide(result, history, routing)
                assignment.note_failure(result.error, decision)
            history.append((result, decision))
            if decision.step is Step.GIVE_UP:
                raise error_on_giving_up(result)
            if decision.is_done_here:
                selection.exclude(result.target)
            if decision.step is Step.NEXT_PRIVATE:
                selection.keep_private(but_not=assignment.candidate.upstream.type)
            if decision.step is Step.RESUME and result.delivered:
                resumption = Resumption(call, result.delivered, assignment.candidate, routing)
                selection.prefer(*resumption.ranks(breaks_in(history)))
            recorder.save()
            await _pause(result, decision)
        if refusal := first_refusal_in(history):
            raise error_on_giving_up(refusal)
        raise selection.refusal(error_when_none_is_left(call.model, history))
    except ApiError:
        # Whatever kept a broken stream from going on, the client's news is that it broke.
        if breaks := breaks_in(history):
            raise error_on_giving_up(breaks[-1]) from None
        raise


async def _pause(failure: Failure, decision: Decision) -> None:
    if failure.cleanups:
        await asyncio.wait(failure.cleanups, timeout=_CLEANUP_SECONDS)
    if decision.step is Step.RETRY:
        await asyncio.sleep(max(failure.error.retry_after or 0, decision.backoff * random.uniform(0.5, 1)))
