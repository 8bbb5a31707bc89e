"""From a request's bytes to its `Call`, in steps that are each bounded, with other requests served in between."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from gateway.core.call import Call, Original, Priority
from gateway.core.errors import ApiError
from gateway.core.huge_json import HUGE_BYTES, loads_in_slices
from gateway.core.jsonio import Json
from gateway.core.pacing import Pacer, in_thread, in_thread_if, in_thread_to_its_end
from gateway.pipeline.bounds import (
    LARGE_BYTES,
    check_call,
    check_contents,
    check_outline,
    check_values,
    parse_json,
    too_large,
)
from gateway.pipeline.buffers import LOW_REQUESTS, Allocation
from gateway.pipeline.request import Request
from gateway.routing.catalog import configured_models, models_able_to

T = TypeVar("T")


class Parser:
    """Holds the body's share of `max_buffered_bytes` until `release`."""

    _able_models: list[str] | None = None  # where the request leaves its model out

    def __init__(self, request: Request) -> None:
        self._request = request
        self._gateway = request.gateway
        self._dialect = request.dialect
        self._recorder = request.recorder
        # A body that is too large is refused only when it is read, so that the request counts towards the rates.
        limits = request.gateway.config.limits
        self._declared_size = request.client.body_size(limits)
        self._allocation = Allocation(min(self._declared_size, limits.max_body_bytes))

    @property
    def is_body_here(self) -> bool:
        """Whether it is small and came with the headers, so that reading it costs next to nothing."""
        return self._request.client.is_body_here and self._gateway.buffers.is_small(self._allocation)

    async def read_call(self) -> Call:
        sent = await self._read()
        try:
            call = await self._translate(sent)
        except ApiError:
            if self._is_large:
                await self._note_body(())  # thousands of pieces would hold up everyone's commits
            else:
                self._recorder.note_malformed(self._logged)
            raise
        await self._run(self._recorder.note_call, call, sent)
        await self._pacer.yield_if_due()
        return call

    async def _read(self) -> Any:
        gateway = self._gateway
        if self._declared_size > gateway.config.limits.max_body_bytes:
            raise too_large(gateway.config.limits)
        if not gateway.buffers.take_if_small(self._allocation):
            timeouts, is_low = gateway.config.timeouts, self._request.priority is Priority.LOW
            client, seconds = (LOW_REQUESTS, timeouts.total) if is_low else (self._recorder.client, timeouts.queue)
            await gateway.buffers.wait_for_room(self._allocation, client, seconds)
        data = await self._request.client.read_body(gateway.config.limits, gateway.config.timeouts.idle)
        gateway.buffers.note_arrived(self._allocation, len(data))
        self._pacer, self._size = Pacer(), len(data)
        self._is_large, self._is_huge = self._size > LARGE_BYTES, self._size > HUGE_BYTES
        sent, self._logged = await self._decode(data)
        del data  # it would be one more copy for as long as the steps below take
        try:
            if self._is_large:
                await self._pacer.yield_if_due()
            check_outline(sent, gateway.config.limits, self._dialect.counted_lists)
            if self._is_large:
                await check_contents(sent, gateway.config.limits, self._pacer)
        except ApiError:
            with suppress(RecursionError):
                await self._note_body(())  # in one piece, since splitting it is the work that was refused
            raise
        await self._note_body(self._dialect.repeated_fields)
        return sent

    def release(self) -> None:
        self._gateway.buffers.release(self._allocation)

    async def _decode(self, data: bytes | bytearray) -> tuple[Any, Any]:
        """What the client sent, and what the log keeps of it."""
        dialect, sent = self._dialect, None
        if dialect.has_media:
            content_type = self._request.client.headers.get("Content-Type", "")
            sent = await in_thread_if(self._is_large, dialect.decode, data, content_type)
        if sent is None:
            if self._is_large:
                await check_values([data], self._gateway.config.limits, self._pacer, "the body")
            sent = await in_thread_to_its_end(parse_json, data, loads_in_slices) if self._is_huge else parse_json(data)
        return sent, await in_thread_if(self._is_large, dialect.without_media, sent) if dialect.has_media else sent

    def _note_body(self, repeated_fields: Iterable[str]) -> Awaitable[None]:
        return self._run(self._recorder.note_body, self._logged, repeated_fields, self._is_huge)

    async def _run(self, step: Callable[..., T], *arguments: object) -> T:
        """On a thread for a huge body, over which even a single pass would hold up other requests."""
        return await in_thread_to_its_end(step, *arguments) if self._is_huge else step(*arguments)

    async def _translate(self, sent: Json) -> Call:
        if (kind := self._dialect.infers_model_for) and not sent.get("model"):
            self._able_models = await models_able_to(kind, self._gateway.router, self._request.principal.key)
        await self._pacer.yield_if_due()
        if self._is_huge:
            return await in_thread_to_its_end(self._parse, sent)
        call = await in_thread(self._parse, sent) if self._pacer.is_slow else self._parse(sent)
        if self._is_large:
            await self._pacer.yield_if_due()
        return call

    def _parse(self, sent: Json) -> Call:
        call = self._dialect.parse(sent, self._callable_models)
        call.is_huge = self._is_huge
        check_call(call, self._gateway.config.limits, self._size * self._dialect.max_growth)
        headers = self._headers_under(prefix) if (prefix := self._dialect.header_prefix) else {}
        call.original = call.original or Original(self._recorder.record.endpoint, sent, headers)
        if self._is_large:
            call.original = call.original._replace(is_large=True)
        return call

    def _headers_under(self, prefix: str) -> dict[str, str]:
        values: dict[str, list[str]] = {}
        for name, value in self._request.client.headers.items():
            if name.lower().startswith(prefix):
                values.setdefault(name.lower(), []).append(value)
        return {name: ",".join(values[name]) for name in sorted(values)}

    def _callable_models(self) -> list[str]:
        if self._able_models is not None:
            return self._able_models
        return configured_models(self._gateway.router, self._request.principal.key)


def parser_for(request: Request) -> Parser:
    if request.dialect.has_stored_responses:
        parser: Parser = request.gateway.features.load("stored_responses").parser_for(request)
        return parser
    return Parser(request)
