"""The way of every API request: authenticate, read, parse, relay, and whatever happens, record."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from aiohttp import web

from gateway.audit.body import Body
from gateway.audit.record import LABEL_LENGTH, Record
from gateway.config.schema import Key
from gateway.core.call import Call, conversation_of
from gateway.core.errors import ApiError, forget_frames
from gateway.core.jsonio import Json, is_deeper_than
from gateway.dialects.base import Dialect
from gateway.routing.catalog import configured_models
from gateway.routing.relay import Relay, audit_unavailable
from gateway.server.body import MAX_DEPTH, read_json, too_deep
from gateway.server.responder import Responder
from gateway.server.state import Flight, Gateway

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it


class ApiRequest:
    """One POST, which gets exactly one row."""

    def __init__(self, gateway: Gateway, request: web.Request, dialect: type[Dialect], endpoint: str) -> None:
        headers = request.headers
        self.gateway = gateway
        self.request = request
        self.key: Key | None = None
        self.record = record = Record(endpoint)
        record.client_ip = gateway.access.client_ip(request)
        record.user_agent = _label(headers.get("User-Agent"))
        record.client_request_id = _label(headers.get("x-request-id"))
        self._dialect = dialect(record.id)
        self.responder = Responder(request, self._dialect, gateway.access.cors_headers(request))
        self.responder.headers["x-request-id"] = record.id

    async def serve(self, work: Callable[["ApiRequest"], Awaitable[web.StreamResponse]]) -> web.StreamResponse:
        gateway, record = self.gateway, self.record
        task = asyncio.current_task()
        assert task is not None
        flight = gateway.flights[record.id] = Flight(record, task)
        try:
            self._authenticate(flight)
            response = await work(self)
        except ApiError as raised:
            error = forget_frames(raised)
        except (asyncio.CancelledError, ConnectionError) as raised:
            is_cancellation = isinstance(raised, asyncio.CancelledError)
            if flight.stopped_by is None or not is_cancellation or self.responder.has_ended or task.uncancel() > 0:
                self._note_error(flight.stopped_by or ApiError(CLIENT_LEFT, "The client left", outcome="cancelled"))
                if self.responder.has_ended and self.request.transport:
                    self.request.transport.abort()  # closing would wait for a client that may never read
                raise asyncio.CancelledError from None
            error = flight.stopped_by
        except Exception:
            log.exception("Request %s failed inside the gateway", record.id)
            error = ApiError(500, "The gateway failed; its log has the cause", "internal_error", outcome="failed")
        else:
            record.status = response.status
            gateway.finish(record, "ok")
            return response
        finally:
            del gateway.flights[record.id]
            self.responder.close()
        self._note_error(error)
        if self.responder.stream is None:
            return self.responder.refuse(error)
        with suppress(ConnectionError):
            await self.responder.end_stream(self._dialect.stream_error(error))
        return self.responder.stream

    async def relay(self) -> web.StreamResponse:
        gateway, config, key = self.gateway, self.gateway.config, self.key
        call = self._parse(await read_json(self.request, config.limits.max_body_bytes, config.timeouts.idle))
        if gateway.is_stopping:
            raise ApiError(503, "The gateway is stopping", "shutting_down", retry_after=1)
        if key is None:
            return await self._answer(call)
        allowance = gateway.router.allowances[key.name]
        allowance.admit(key, self.responder.headers)
        try:
            return await self._answer(call)
        finally:
            allowance.active -= 1

    async def _answer(self, call: Call) -> web.StreamResponse:
        gateway, record, responder, dialect = self.gateway, self.record, self.responder, self._dialect
        if (local := dialect.local_reply(call)) is not None:
            if not (plan := gateway.router.plan(call.model, self.key)).stages:
                raise plan.refusal()
            if not await gateway.writer.commit(record) and gateway.refuses_everything:
                raise audit_unavailable()
            return await responder.send_whole(local)
        if record.stream:
            responder.start_keepalives(gateway.config.timeouts.keepalive)
        gateway.writer.save(record)  # so that a request in the queue is in the log
        reply, ending = await Relay(gateway.router, gateway.writer, call, self.key, record, responder).run()
        if record.stream:
            return await responder.end_stream(dialect.chunks(ending) + dialect.stream_end(reply))
        body = dialect.reply(reply)
        is_as_recorded = body is reply and call.kind != "embedding"
        return await responder.send_whole(record.reply_json if is_as_recorded and record.reply_json else body)

    def _authenticate(self, flight: Flight) -> None:
        gateway, record = self.gateway, self.record
        try:
            key, flight.key_digest = gateway.access.authenticate(self.request)
        except ApiError as error:
            if not gateway.access.has_row_for_stranger():
                record.is_lost = True
                gateway.writer.count_unrecorded(error.code or "refused")
            raise
        record.keeps_content = gateway.config.audit.bodies if key is None or key.bodies is None else key.bodies
        if key is not None:
            self.key, record.key_name = key, key.name
            if key.user_header:
                record.end_user = _label(self.request.headers.get(key.user_header))

    def _parse(self, sent: Any) -> Call:
        record = self.record
        is_too_deep = is_deeper_than(sent, MAX_DEPTH)
        if record.keeps_content:
            try:
                record.body = Body(sent, () if is_too_deep else self._dialect.repeated_fields)
            except RecursionError:
                raise too_deep() from None
        if type(sent) is not dict:
            raise ApiError(400, "The body must be a JSON object")
        record.model = _label(sent.get("model"))
        record.stream = sent.get("stream") is True
        record.end_user = record.end_user or _end_user(sent)
        if is_too_deep:
            raise too_deep(_label(next(name for name, value in sent.items() if is_deeper_than(value, MAX_DEPTH - 1))))
        try:
            call = self._dialect.parse(sent, lambda: configured_models(self.gateway.router, self.key))
        except ApiError:
            if record.body:
                record.body.set_conversation_if_readable(sent)
            raise
        record.model, record.stream = call.model, call.stream
        if record.body:
            record.body.set_conversation(conversation_of(call.kind, call.body), sent)
            if call.kind == "chat":
                call.encoded_messages = record.body.encoded_messages()
        return call

    def _note_error(self, error: ApiError) -> None:
        record, stream = self.record, self.responder.stream
        record.status = stream.status if stream is not None else error.status
        record.error, record.error_detail = error.message, error.detail
        self.gateway.finish(record, error.outcome)


def _end_user(sent: Json) -> str | None:
    metadata = sent.get("metadata")
    user_id = metadata.get("user_id") if type(metadata) is dict else None
    return _label(sent.get("user")) or _label(user_id) or _label(sent.get("safety_identifier"))


def _label(value: object) -> str | None:
    """Text of a client's that has a column of its own: short, and valid UTF-8 even where a header was not."""
    if type(value) is not str:
        return None
    label = value[:LABEL_LENGTH]
    return label if label.isascii() else label.encode(errors="replace").decode()
