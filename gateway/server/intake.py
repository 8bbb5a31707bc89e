"""From a request's bytes to its `Call`, in steps that are each bounded, with other requests served in between."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiohttp import web

from gateway.audit.recorder import Recorder
from gateway.config.schema import Key
from gateway.core.call import Call, Original
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dialects.base import Dialect
from gateway.dialects.responses.dialect import Responses
from gateway.dialects.responses.ids import digest_of
from gateway.dialects.responses.references import References, references_in
from gateway.routing.catalog import configured_models, models_able_to
from gateway.server.body import parse_json, read_body, size_to_expect
from gateway.server.bounds import LARGE_BYTES, check_call, check_contents, check_outline, check_values
from gateway.server.buffers import Claim
from gateway.server.pacing import Pacer, beside_the_loop
from gateway.server.state import Gateway


class Intake:
    """Holds the body's share of `max_buffered_bytes` until `release`."""

    _able_models: list[str] | None = None
    _history_claim: Claim | None = None

    def __init__(
        self, gateway: Gateway, request: web.Request, key: Key | None, dialect: Dialect, recorder: Recorder
    ) -> None:
        self._gateway = gateway
        self._request = request
        self._key = key
        self._dialect = dialect
        self._recorder = recorder
        self._claim = Claim(size_to_expect(request, gateway.config.limits))

    @property
    def is_body_here(self) -> bool:
        """Whether it is small and came with the headers, so that reading it costs next to nothing."""
        return self._request.content.is_eof() and self._gateway.buffers.is_small(self._claim)

    async def read_call(self) -> Call:
        gateway = self._gateway
        if not gateway.buffers.take_if_small(self._claim):
            await gateway.buffers.wait_for_room(self._claim, self._recorder.client, gateway.config.timeouts.queue)
        return await self._read()

    async def note_refused_call(self) -> None:
        """A small body that came with the headers is here anyway, and lets the row say what was refused."""
        if self._request.content.is_eof() and self._gateway.buffers.take_if_small(self._claim):
            with suppress(ApiError):
                await self._read(is_refused=True)

    def release(self) -> None:
        self._gateway.buffers.release(self._claim)
        if self._history_claim:
            self._gateway.buffers.release(self._history_claim)

    async def _read(self, is_refused: bool = False) -> Call:
        config, recorder, dialect = self._gateway.config, self._recorder, self._dialect
        data = await read_body(self._request, config.limits, config.timeouts.idle)
        self._gateway.buffers.note_arrived(self._claim, len(data))
        pacer, is_large = Pacer(), len(data) > LARGE_BYTES
        sent: Any = None
        if dialect.has_media:
            sent = await _do(is_large, dialect.decode, data, self._request.headers.get("Content-Type", ""))
        if sent is None:
            if is_large:
                await check_values([data], config.limits, pacer, "the body")
            sent = parse_json(data)
        del data  # it would be one more copy for as long as the steps below take
        await pacer.give_way()
        logged = await _do(is_large, dialect.without_media, sent) if dialect.has_media else sent
        try:
            check_outline(sent, config.limits, dialect.counted_lists)
            if is_large:
                await check_contents(sent, config.limits, pacer)
        except ApiError:
            with suppress(RecursionError):
                recorder.note_body(logged, ())  # in one piece, since splitting it is the work that was refused
            raise
        recorder.note_body(logged, dialect.repeated_fields)
        if dialect.infers_model_for and not sent.get("model"):
            self._able_models = await models_able_to(dialect.infers_model_for, self._gateway.router, self._key)
        await pacer.give_way()
        try:
            if type(dialect) is Responses:
                dialect.can_store = config.responses.store and recorder.record.keeps_content
                if not is_refused and (references := references_in(sent)):
                    is_large |= await self._restore(dialect, references, sent)
                    pacer = Pacer()  # the wait for the log was no work
                    pacer.is_slow = is_large
            call = await beside_the_loop(self._translate, sent) if pacer.is_slow else self._translate(sent)
        except ApiError:
            if is_large:
                recorder.note_body(logged, ())  # thousands of pieces would hold up everyone's commits
            else:
                recorder.note_malformed(logged)
            raise
        await pacer.give_way()
        recorder.note_call(call, sent)
        if type(dialect) is Responses and dialect.is_stored:
            recorder.note_response_digest(digest_of(dialect.token))
        await pacer.give_way()
        return call

    async def _restore(self, dialect: Responses, references: References, sent: Json) -> bool:
        """Give the dialect the earlier responses that the request refers to. Returns whether they are large."""
        gateway, buffers, recorder = self._gateway, self._gateway.buffers, self._recorder
        located = await gateway.stored_responses.locate(references, recorder.record.key_name)
        claim = self._history_claim = Claim(located.size)
        if not buffers.take_if_small(claim):
            await buffers.wait_for_room(claim, recorder.client, gateway.config.timeouts.queue)
        dialect.restored, is_large = await gateway.stored_responses.restore(located, sent)
        buffers.note_arrived(claim, located.size)
        return is_large

    def _callable_models(self) -> list[str]:
        return configured_models(self._gateway.router, self._key) if self._able_models is None else self._able_models

    def _translate(self, sent: Json) -> Call:
        call = self._dialect.parse(sent, self._callable_models)
        check_call(call, self._gateway.config.limits)
        prefix, headers = self._dialect.header_prefix, self._request.headers
        names = {name.lower() for name in headers if name.lower().startswith(prefix)} if prefix else ()
        own_headers = {name: ",".join(headers.getall(name)) for name in names}
        call.original = Original(self._recorder.record.endpoint, sent, own_headers)
        return call


async def _do(is_long: bool, step: Callable[..., Any], *arguments: object) -> Any:
    return await beside_the_loop(step, *arguments) if is_long else step(*arguments)
