"""The way of every API request: authenticate, read, parse, admit, relay, respond, and whatever happens, record."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiohttp import web

from gateway.audit.recorder import Recorder, label
from gateway.config.schema import Key
from gateway.core.call import Call, Original
from gateway.core.errors import ApiError, forget_frames
from gateway.core.jsonio import is_deeper_than
from gateway.dialects.base import Dialect
from gateway.routing.catalog import configured_models
from gateway.routing.relay import relay
from gateway.server.body import MAX_DEPTH, read_json, too_deep
from gateway.server.responder import Responder
from gateway.server.state import Gateway, RunningRequest

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it


class ApiRequest:
    """One POST, which gets exactly one row."""

    def __init__(self, gateway: Gateway, request: web.Request, dialect: type[Dialect], endpoint: str) -> None:
        headers = request.headers
        self.gateway = gateway
        self.request = request
        self.key: Key | None = None
        self._recorder = recorder = Recorder(gateway.writer, endpoint, gateway.config.audit.on_failure == "refuse")
        recorder.note_connection(
            gateway.access.client_ip(request), headers.get("User-Agent"), headers.get("x-request-id")
        )
        self._dialect = dialect(recorder.record.id)
        self.responder = Responder(request, self._dialect, gateway.access.cors_headers(request))
        self.responder.headers["x-request-id"] = recorder.record.id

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
        except Exception:
            log.exception("Request %s failed inside the gateway", record.id)
            error = ApiError(500, "The gateway failed; its log has the cause", "internal_error", outcome="failed")
        else:
            self._recorder.finish(response.status)
            gateway.note_finished(record)
            return response
        finally:
            del gateway.running[record.id]
            self.responder.close()
        self._finish_with(error)
        if self.responder.stream is None:
            return self.responder.refuse(error)
        with suppress(ConnectionError):
            await self.responder.end_stream(self._dialect.stream_error(error))
        return self.responder.stream

    async def call_model(self) -> web.StreamResponse:
        """The work of every dialect's route."""
        gateway, config = self.gateway, self.gateway.config
        call = self._parse(await read_json(self.request, config.limits.max_body_bytes, config.timeouts.idle))
        if gateway.is_stopping:
            raise ApiError(503, "The gateway is stopping", "shutting_down", retry_after=1)
        if self.key is None:
            return await self._answer(call)
        with gateway.router.allowances[self.key.name].admit(self.key, self.responder.headers):
            return await self._answer(call)

    def _authenticate(self, running: RunningRequest) -> None:
        gateway = self.gateway
        try:
            running.credential = gateway.access.authenticate(self.request)
        except ApiError as error:
            if not gateway.access.has_row_for_stranger():
                self._recorder.count_only(error.code or "refused")
            raise
        self.key = key = running.credential.key if running.credential else None
        self._recorder.note_key(
            name=key.name if key else None,
            end_user=self.request.headers.get(key.user_header) if key and key.user_header else None,
            keeps_content=gateway.config.audit.bodies if key is None or key.bodies is None else key.bodies,
        )

    def _parse(self, sent: Any) -> Call:
        recorder = self._recorder
        is_too_deep = is_deeper_than(sent, MAX_DEPTH)
        try:
            recorder.note_body(sent, () if is_too_deep else self._dialect.repeated_fields)
        except RecursionError:
            raise too_deep() from None
        if type(sent) is not dict:
            raise ApiError(400, "The body must be a JSON object")
        if is_too_deep:
            raise too_deep(label(next(name for name, value in sent.items() if is_deeper_than(value, MAX_DEPTH - 1))))
        try:
            call = self._dialect.parse(sent, lambda: configured_models(self.gateway.router, self.key))
        except ApiError:
            recorder.note_malformed(sent)
            raise
        call.original = Original(recorder.record.endpoint, sent)
        recorder.note_call(call, sent)
        return call

    async def _answer(self, call: Call) -> web.StreamResponse:
        gateway, recorder, responder, dialect = self.gateway, self._recorder, self.responder, self._dialect
        if (local := dialect.local_reply(call)) is not None:
            if not (plan := gateway.router.plan(call.model, self.key)).stages:
                raise plan.refusal()
            await recorder.commit()
            return await responder.send_whole(local)
        if call.stream:
            responder.start_keepalives(gateway.config.timeouts.keepalive)
        recorder.save()  # so that a request in the queue is in the log
        reply, ending = await relay(call, self.key, gateway.router, recorder, responder)
        if call.stream:
            return await responder.end_stream(dialect.chunks(ending) + dialect.stream_end(reply))
        body = dialect.reply(reply)
        # Where the log keeps the very reply that the client gets, it is encoded already.
        encoded = recorder.record.reply_json if body is call.operation.logged_reply(reply) else None
        return await responder.send_whole(encoded or body)

    def _finish_with(self, error: ApiError) -> None:
        stream = self.responder.stream
        self._recorder.finish(stream.status if stream is not None else error.status, error)
        self.gateway.note_finished(self._recorder.record)
