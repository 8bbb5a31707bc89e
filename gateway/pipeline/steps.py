"""The steps of every call of a model or a tool, whoever makes it. Start reading at `take_steps`."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pkgutil import resolve_name

from gateway.core.call import Call
from gateway.core.errors import ApiError
from gateway.core.jsonio import dumps
from gateway.limits.ledger import Charge
from gateway.limits.meter import Meter
from gateway.pipeline.parser import Parser, parser_for
from gateway.pipeline.request import Request
from gateway.routing.policy import Plan
from gateway.routing.relay import relay
from gateway.routing.spending import Spending
from gateway.upstreams.exchange import Answer


def call_model(request: Request) -> Awaitable[None]:
    """The work for `Request.serve`."""
    return take_steps(request, parser_for(request), ask_model)


async def take_steps(
    request: Request, parser: Parser, ask: Callable[[Request, Call], Awaitable[Answer]], is_limited: bool = True
) -> None:
    """Every rule has passed a call before `ask` applies the policy and gets its answer."""
    gateway, record = request.gateway, request.record
    meter = request.meter = Meter(
        gateway.ledger,
        gateway.keyring,
        request.principal.key if is_limited else None,
        record.id,
        request.client.reply_headers,
    )
    try:
        call = await _receive(request, parser)
        await _limit(request, call)
        for rule in gateway.features.rules:
            await rule(request, call)
        await request.recorder.mask_request()
        try:
            answer = await ask(request, call)
        finally:
            await request.recorder.mask_reply()
        await _deliver(request, call, answer)
    except ApiError as error:
        await request.recorder.mask_request(is_refused=True)
        if error.status != 429:  # a faulty request counts towards the rates, whichever limits its key has
            await meter.apply_in_turn()
            with suppress(ApiError):
                await meter.take_deferred()
        raise
    finally:
        tokens = (record.prompt_tokens or 0) + (record.completion_tokens or 0)
        meter.settle(Charge(record.started_at[:10], tokens, record.cost or 0))
        parser.release()


async def _receive(request: Request, parser: Parser) -> Call:
    if request.meter.has_deferred and not parser.is_body_here:
        await request.meter.apply_in_turn()  # before any memory is spent on the body
    request.set_priority()
    call = await parser.read_call()
    call.priority = request.priority
    if request.gateway.is_stopping:
        raise ApiError(503, "The gateway is stopping", "shutting_down", retry_after=1)
    return call


async def _limit(request: Request, call: Call) -> None:
    """The limits on tokens and on the end user. Budgets wait for an attempt, since prices differ."""
    request.gateway.keyring.refuse_disabled(request.record.end_user)
    await request.meter.admit_call(call, request.record.end_user)
    request.recorder.note_user_budgets(request.meter.counted_users)


def _apply_policy(request: Request, call: Call) -> Plan:
    plan = request.gateway.router.plan_for(call, request.principal.key)
    if not plan.stages:
        raise plan.refusal()
    if shares := request.gateway.config.routing.splits.get(call.model):
        call.side = resolve_name("gateway.routing.splits:other_side")(shares, call, request.record)
    return plan


async def ask_model(request: Request, call: Call) -> Answer:
    gateway, plan = request.gateway, _apply_policy(request, call)
    if call.stream:
        request.client.start_keepalives(gateway.config.timeouts.keepalive)
    for answerer in gateway.features.answerers:
        if answer := await answerer(request, call):
            await request.meter.take_deferred()  # those limits would otherwise be applied with an attempt's budget
            return answer
    if call.operation.can_estimate_reply:
        return await _relay_or_estimate(request, call, plan)
    return await relay(call, request.meter, gateway.router, request.recorder, request.client)


async def _relay_or_estimate(request: Request, call: Call, plan: Plan) -> Answer:
    """Ask upstreams only if the one that would serve the model can answer. A fallback's figure is for another model."""
    router, meter, recorder = request.gateway.router, request.meter, request.recorder
    members = [each for each in map(router.member_of, plan.stages[0]) if call.kind in each.backend.adapter.kinds]
    if able := [each.candidate for each in await Spending(call, meter, recorder).affordable(members)]:
        try:
            return await relay(call, meter, router, recorder, request.client, only=able)
        except ApiError as error:
            if error.verbatim and error.status == 400:  # the request itself would be refused too
                raise
    recorder.ration_unsent_body()
    await recorder.commit()
    return Answer(call.operation.estimate_reply(call.body), [])


async def _deliver(request: Request, call: Call, answer: Answer) -> None:
    client, is_stream = request.client, call.stream or request.client.has_begun
    last_bytes = _encode_ending(request, answer) if is_stream else _encode_body(request, call, answer)
    # A client that has the whole answer must find it in the log, whatever happens to the gateway next.
    request.recorder.finish(200)
    if request.record.cached_from:
        await request.recorder.commit()  # the row's first, and so one that has to succeed
        client.reply_headers["x-gateway-cache"] = "hit"
    elif not await request.recorder.commit_end() and call.operation.needs_recorded_reply:
        raise ApiError(503, "The result cannot be recorded, so it is withheld", "audit_unavailable", outcome="failed")
    await (client.end_stream(last_bytes) if is_stream else client.send_whole(last_bytes))


def _encode_ending(request: Request, answer: Answer) -> bytes:
    request.client.stop_keepalives()  # none may follow the last event
    ending = request.dialect.chunks(answer.ending)
    return ending if answer.is_verbatim else ending + request.dialect.stream_end(answer.reply)


def _encode_body(request: Request, call: Call, answer: Answer) -> bytes:
    body = answer.verbatim or request.dialect.reply(answer.reply)
    # Where the log keeps the very reply that the client gets, it is encoded already.
    is_logged = body is call.operation.logged_reply(answer.reply) and not request.record.reply_masked
    encoded = request.record.reply_json if is_logged else None
    return encoded or (body if isinstance(body, bytes) else dumps(body))
