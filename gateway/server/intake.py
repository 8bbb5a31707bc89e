"""From a request's bytes to its `Call`, in steps that are each bounded, with other requests served in between."""

import functools
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from aiohttp import web

from gateway.audit.recorder import Recorder
from gateway.config.schema import Key
from gateway.core.call import Call, Original
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dialects.base import Dialect
from gateway.routing.catalog import configured_models
from gateway.server.body import parse_json, read_body, size_to_expect
from gateway.server.bounds import LARGE_BYTES, check_call, check_contents, check_outline, check_values
from gateway.server.buffers import Claim
from gateway.server.pacing import Pacer, beside_the_loop
from gateway.server.state import Gateway


class Intake:
    """Holds the body's share of `max_buffered_bytes` until `release`."""

    _is_refused = False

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
        data = await read_body(self._request, gateway.config.limits, gateway.config.timeouts.idle)
        gateway.buffers.note_arrived(self._claim, len(data))
        self._pacer, self._size, self._is_large = Pacer(), len(data), len(data) > LARGE_BYTES
        sent, logged = await self._decode(data)
        del data  # it would be one more copy for as long as the steps below take
        await self._check_size(sent, logged)
        self._recorder.note_body(logged, self._dialect.repeated_fields)
        try:
            call = await self._translate(sent)
        except ApiError:
            if self._is_large:
                self._recorder.note_body(logged, ())  # thousands of pieces would hold up everyone's commits
            else:
                self._recorder.note_malformed(logged)
            raise
        self._recorder.note_call(call, sent)
        await self._pacer.give_way()
        return call

    async def note_refused_call(self) -> None:
        """A body that is here anyway lets the row say what was refused."""
        self._is_refused = True
        if self.is_body_here:
            with suppress(ApiError):
                await self.read_call()

    def release(self) -> None:
        self._gateway.buffers.release(self._claim)

    async def _decode(self, data: bytes | bytearray) -> tuple[Any, Any]:
        """What the client sent, and what the log keeps of it."""
        if self._is_large:
            await check_values([data], self._gateway.config.limits, self._pacer, "the body")
        sent = parse_json(data)
        return sent, sent

    async def _check_size(self, sent: Any, logged: Any) -> None:
        limits = self._gateway.config.limits
        try:
            if self._is_large:
                await self._pacer.give_way()
            check_outline(sent, limits, self._dialect.counted_lists)
            if self._is_large:
                await check_contents(sent, limits, self._pacer)
        except ApiError:
            with suppress(RecursionError):
                self._recorder.note_body(logged, ())  # in one piece, since splitting it is the work that was refused
            raise

    async def _translate(self, sent: Json) -> Call:
        await self._pacer.give_way()
        call = await beside_the_loop(self._parse, sent) if self._pacer.is_slow else self._parse(sent)
        if self._is_large:
            await self._pacer.give_way()
        return call

    def _parse(self, sent: Json) -> Call:
        call = self._dialect.parse(sent, self._callable_models)
        check_call(call, self._gateway.config.limits, self._size * self._dialect.max_growth)
        own_headers = {}
        if prefix := self._dialect.header_prefix:
            headers = self._request.headers
            names = sorted({name.lower() for name in headers if name.lower().startswith(prefix)})
            own_headers = {name: ",".join(headers.getall(name)) for name in names}
        call.original = Original(self._recorder.record.endpoint, sent, own_headers)
        return call

    def _callable_models(self) -> list[str]:
        return configured_models(self._gateway.router, self._key)


def intake_for(dialect: Dialect) -> type[Intake]:
    """A few dialects need more than their request's JSON."""
    if dialect.has_media:
        return _special("MediaIntake")
    if dialect.infers_model_for:
        return _special("ModelInferringIntake")
    return _special("ResponsesIntake") if dialect.has_stored_responses else Intake


@functools.cache
def _special(name: str) -> type[Intake]:
    intake: type[Intake] = resolve_name(f"gateway.server.special_intakes:{name}")
    return intake
