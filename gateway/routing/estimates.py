"""Requests that the gateway can answer roughly by itself, such as a count of tokens."""

from gateway.access.meter import Meter
from gateway.audit.recorder import Recorder
from gateway.core.call import Call
from gateway.core.errors import ApiError
from gateway.routing.delivery import Client
from gateway.routing.relay import relay
from gateway.routing.router import Router
from gateway.upstreams.exchange import Answer


async def relay_or_estimate(call: Call, meter: Meter, router: Router, recorder: Recorder, client: Client) -> Answer:
    """Ask upstreams only if the one that would serve the model can answer. A fallback's figure is for another model."""
    plan = router.plan(call.model, meter.key)
    if not plan.stages:
        raise plan.refusal()
    if any(call.kind in router.backends[candidate.upstream.name].adapter.kinds for candidate in plan.stages[0]):
        try:
            return await relay(call, meter, router, recorder, client, only=plan.stages[0])
        except ApiError as error:
            if error.verbatim and error.status == 400:  # the request itself would be refused too
                raise
    await recorder.commit()
    return Answer(call.operation.estimate_reply(call.body), [])
