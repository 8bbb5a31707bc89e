"""The way of every API request: authenticate, admit, read, parse, relay, respond, and whatever happens, record."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from gateway.audit.recorder import Recorder
from gateway.config.schema import Key
from gateway.core.call import Call
from gateway.core.errors import ApiError, forget_frames
from gateway.core.jsonio import dumps
from gateway.core.shortage import shortage_behind
from gateway.dialects.base import Dialect
from gateway.keys.keyring import KeyRefused
from gateway.limits.batching_meter import BatchingMeter
from gateway.limits.ledger import Charge
from gateway.limits.meter import Meter
from gateway.routing.estimates import relay_or_estimate
from gateway.routing.relay import relay
from gateway.server.intake import intake_for
from gateway.server.responder import ByteResponder, Responder
from gateway.server.state import Gateway, RunningRequest
from gateway.upstreams.exchange import Answer

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it


class ApiRequest:
    """One POST, which gets exactly one row."""

    def __init__(self, gateway: Gateway, request: web.Request, dialect: type[Dialect], endpoint: str) -> None:
        self.gateway = gateway
        self.request = request
        self.key: Key | None = None
        self._recorder = recorder = Recorder(gateway.writer, endpoint, gateway.config.audit.on_failure == "refuse")
        recorder.note_connection(gateway.access.client_ip(request), request.headers)
        self._dialect = dialect(recorder.record.id)
        self._dialect.max_bytes = gateway.config.limits.max_body_bytes
        responder = ByteResponder if dialect.streams_bytes else Responder
        self.responder = responder(request, self._dialect, gateway.access.cors_headers(request))
        self.responder.headers["x-request-id"] = recorder.record.id
        if gateway.is_handing_over:
            self.responder.headers["Connection"] = "close"

    async def serve(self, work: Callable[["ApiRequest"], Awaitable[web.StreamResponse]]) -> web.StreamResponse:
        """Do `work` for an authenticated client, and finish the record however that ends."""
        gateway, record = self.gateway, self._recorder.record
        task = asyncio.current_task()
        assert task is not None
        running = gateway.running[record.id] = RunningRequest(record, task)
        try:
            self._authenticate(running)
            response = await work(self)
        except ApiError as raised:
            error = forget_frames(raised)
        except (asyncio.CancelledError, ConnectionError) as raised:
            is_cancellation = isinstance(raised, asyncio.CancelledError)
            if running.stopped_by is None or not is_cancellation or self.responder.has_ended or task.uncancel() > 0:
                self._finish_with(running.stopped_by or ApiError(CLIENT_LEFT, "The client left", outcome="cancelled"))
                if self.responder.has_ended and self.request.transport:
                    self.request.transport.abort()  # closing would wait for a client that may never read
                raise asyncio.CancelledError from None
            error = running.stopped_by
        except Exception as raised:
            error = _internal_error(raised, record.id)
        else:
            if record.outcome == "running":
                self._recorder.finish(response.status)
            gateway.note_finished(record)
            return response
        finally:
            del gateway.running[record.id]
            self.responder.close()
        self._finish_with(error)
        await self._recorder.commit_end()
        if self.responder.stream is None:
            return self.responder.refuse(error)
        with suppress(ConnectionError):
            await self.responder.break_stream(error)
        return self.responder.stream

    async def call_model(self) -> web.StreamResponse:
        """The work of every dialect's route."""
        gateway, record = self.gateway, self._recorder.record
        intake = intake_for(self._dialect)(gateway, self.request, self.key, self._dialect, self._recorder)
        is_shared = gateway.peers is not None
        meter_type = BatchingMeter if is_shared else Meter
        meter = meter_type(gateway.ledger, gateway.access.keyring, self.key, record.id, self.responder.headers)
        try:
            try:
                await meter.admit(is_shared and intake.is_body_here)  # before any memory is spent on the body
            except ApiError:
                await intake.note_refused_call()
                raise
            call = await intake.read_call()
            if gateway.is_stopping:
                raise ApiError(503, "The gateway is stopping", "shutting_down", retry_after=1)
            await meter.admit_call(call, record.end_user)
            self._recorder.note_user_budgets(meter.user_budgets)
            if gateway.guards:
                await meter.catch_up()  # a guard's work is not for a request that is over a limit
                await gateway.guards.apply(call, self.key, self._recorder)
            return await self._answer(call, meter)
        except ApiError as error:
            if error.status != 429:  # a faulty request counts towards the rates, whichever limits its key has
                await meter.catch_up()
                with suppress(ApiError):
                    await meter.take_deferred()
            raise
        finally:
            tokens = (record.prompt_tokens or 0) + (record.completion_tokens or 0)
            meter.settle(Charge(record.started_at[:10], tokens, record.cost or 0))
            intake.release()

    def _authenticate(self, running: RunningRequest) -> None:
        gateway, recorder = self.gateway, self._recorder
        try:
            running.credential = gateway.access.authenticate(self.request)
        except ApiError as error:
            if isinstance(error, KeyRefused):
                recorder.note_key(error.key.name, error.key.team)
            if not gateway.access.has_row_for_stranger():
                recorder.count_only(error.code or "refused")
            raise
        if running.credential is None:
            recorder.note_sender(self.request.headers, None, gateway.config.audit.bodies)
            return
        self.key = key = running.credential.key
        team = gateway.access.keyring.team_of(key)
        header = key.user_header or (team.user_header if team else None)
        choices = {key.bodies, team.bodies if team else None} - {None}
        keeps_content = all(choices) if choices else gateway.config.audit.bodies
        recorder.note_key(key.name, key.team)
        recorder.note_sender(self.request.headers, header, keeps_content)

    async def _answer(self, call: Call, meter: Meter) -> web.StreamResponse:
        gateway, recorder, responder, is_stream = self.gateway, self._recorder, self.responder, call.stream
        if is_stream:
            responder.start_keepalives(gateway.config.timeouts.keepalive)
        ask = relay_or_estimate if call.operation.can_estimate_reply else relay
        answer = await ask(call, meter, gateway.router, recorder, responder)
        last_bytes = self._encode_ending(answer) if is_stream else self._encode_body(call, answer)
        # A client that has the whole answer must find it in the log, whatever happens to the gateway next.
        recorder.finish(200)
        await recorder.commit_end()
        return await (responder.end_stream(last_bytes) if is_stream else responder.send_whole(last_bytes))

    def _encode_ending(self, answer: Answer) -> bytes:
        self.responder.close()  # no keep-alive may follow the last event
        ending = self._dialect.chunks(answer.ending)
        return ending if answer.is_verbatim else ending + self._dialect.stream_end(answer.reply)

    def _encode_body(self, call: Call, answer: Answer) -> bytes:
        dialect, reply = self._dialect, answer.reply
        body = answer.verbatim or dialect.reply(reply)
        # Where the log keeps the very reply that the client gets, it is encoded already.
        encoded = self._recorder.record.reply_json if body is call.operation.logged_reply(reply) else None
        return encoded or (body if isinstance(body, bytes) else dumps(body))

    def _finish_with(self, error: ApiError) -> None:
        stream = self.responder.stream
        status = error.verbatim.status if error.verbatim else error.status
        self._recorder.finish(stream.status if stream is not None else status, error)
        self.gateway.note_finished(self._recorder.record)


def _internal_error(error: Exception, request_id: str) -> ApiError:
    if shortage := shortage_behind(error):
        return ApiError(503, f"The gateway is overloaded ({shortage})", "overloaded", retry_after=1, outcome="failed")
    log.error("Request %s failed inside the gateway", request_id, exc_info=error)
    return ApiError(500, "The gateway failed; its log has the cause", "internal_error", outcome="failed")
