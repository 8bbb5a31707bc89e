"""Requests that the gateway can answer roughly by itself, such as a count of tokens."""

from gateway.audit.recorder import Recorder
from gateway.core.call import Call
from gateway.core.errors import ApiError
from gateway.limits.meter import BudgetRefusal, Meter
from gateway.routing.delivery import Client
from gateway.routing.relay import relay
from gateway.routing.router import Router
from gateway.upstreams.exchange import Answer


async def relay_or_estimate(call: Call, meter: Meter, router: Router, recorder: Recorder, client: Client) -> Answer:
    """Ask upstreams only if the one that would serve the model can answer. A fallback's figure is for another model."""
    plan = router.plan(call.model, meter.key, guard=call.kept_private_by)
    if not plan.stages:
        raise plan.refusal()
    able = [each for each in plan.stages[0] if call.kind in router.backends[each.upstream.name].adapter.kinds]
    if meter.has_budget and any(each.settings.is_priced for each in able):
        try:
            await meter.reserve(billed=0, likely=0)
        except BudgetRefusal:  # the request itself would not go there, so neither does its prompt
            able = [each for each in able if not each.settings.is_priced]
    if able:
        try:
            return await relay(call, meter, router, recorder, client, only=able)
        except ApiError as error:
            if error.verbatim and error.status == 400:  # the request itself would be refused too
                raise
    recorder.ration_unsent_body()
    await recorder.commit()
    return Answer(call.operation.estimate_reply(call.body), [])
