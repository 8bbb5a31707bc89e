"""One attempt at one upstream: its deadlines, its commit point, and its part of the record."""

import asyncio
from typing import Any, Protocol

from gateway.audit.record import Attempt, Record, milliseconds_since
from gateway.audit.writer import Writer
from gateway.core.alarm import Alarm
from gateway.core.call import Call
from gateway.core.chunks import AnyChunk
from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json, dumps
from gateway.core.normalise import is_count
from gateway.core.usage import estimate_usage, reported_cost
from gateway.routing.pools import Member
from gateway.routing.router import Router
from gateway.routing.selection import Selection
from gateway.routing.tailor import tailor
from gateway.upstreams.base import Adapter
from gateway.upstreams.exchange import Exchange


class Client(Protocol):
    """Where a relay's answer goes."""

    def set_origin(self, upstream: str, dropped: list[str]) -> None: ...

    async def send(self, chunks: list[AnyChunk]) -> None: ...


class Hop:
    def __init__(
        self,
        member: Member,
        call: Call,
        record: Record,
        router: Router,
        writer: Writer,
        client: Client,
        selection: Selection,
    ) -> None:
        candidate, self._backend = member
        upstream, settings = candidate.upstream, candidate.settings
        self.attempt = Attempt(upstream.name, settings.name, bool(upstream.private))
        self.is_committed = False  # content has reached the client, so no other upstream can take over
        self._timeouts = self._backend.timeouts
        self._record, self._router, self._writer, self._client = record, router, writer, client
        self._selection, self._candidate, self.caller = selection, candidate, selection.client
        self.keeps_content = record.keeps_content
        self._loop = asyncio.get_running_loop()
        self._is_stream = call.stream
        self._expired: str | None = None
        self._is_sending = False
        self._ends_at = 0.0
        body, dropped = tailor(call, candidate)
        max_bytes = router.config.limits.max_body_bytes
        self.exchange = Exchange(
            call, body, dropped, settings, candidate.model, record.id, self._timeouts, max_bytes, self
        )

    async def run(self, adapter: Adapter) -> tuple[Json, list[AnyChunk]]:
        """Make the call. Returns the whole reply, and the chunks that end its stream."""
        exchange = self.exchange
        self._task = task = asyncio.current_task()
        assert task is not None
        self._alarm = Alarm(self._loop, self._expire)
        self.restart_clock()
        try:
            try:
                await adapter.answer(exchange)
            except asyncio.CancelledError:
                if self._expired is None or task.uncancel() > 0:
                    raise
                raise UpstreamError(Fault.TIMEOUT, self._expired) from None
        except UpstreamError as error:
            # What breaks off after its last finish_reason lacks only the usage or the end marker.
            if not (exchange.has_every_finish and error.fault in (Fault.RESET, Fault.TIMEOUT)):
                await exchange.flush_content()
                raise
        finally:
            self._alarm.close()
        if not exchange.has_every_finish:
            await exchange.flush_content()
        return exchange.conclude()

    async def deliver(self, chunks: list[AnyChunk]) -> None:
        if not self.is_committed:
            if not self._is_stream:
                return
            self._commit()
        self._is_sending = True
        await self._client.send(chunks)
        self._is_sending = False
        due = self._loop.time() + self._timeouts.idle
        self._alarm.set(due if due < self._ends_at else self._ends_at)

    def identified(self, upstream_request_id: str) -> None:
        self.attempt.upstream_request_id = upstream_request_id
        self._writer.save(self._record)

    def restart_clock(self, seconds: float | None = None) -> None:
        now, timeouts = self._loop.time(), self._timeouts
        self._ends_at = now + (seconds or timeouts.total)
        waits_for_token = self._is_stream and seconds is None
        self._alarm.set(min(now + timeouts.first_token, self._ends_at) if waits_for_token else self._ends_at)

    def queue_seconds_left(self) -> float:
        return self._timeouts.queue - self._selection.waited_at(self._candidate)

    def queued(self, seconds: float) -> None:
        self._selection.note_wait(self._candidate, seconds)

    def succeed(self, reply: Json) -> None:
        if self._is_stream and not self.is_committed:
            self._commit()
        self._note_health(is_whole=True)
        self._end("ok")
        self._note_reply(reply)

    def fail(self, error: UpstreamError) -> None:
        attempt = self.attempt
        attempt.error_code, attempt.error, attempt.error_detail = error.fault.value, error.message, error.detail
        if self.is_committed:
            self._note_reply(self.exchange.partial_reply())
        self._end("truncated" if self.is_committed else "failed")

    def abandon(self, was_sent: bool) -> None:
        """The request is over for a reason of the client's or the gateway's. Its handler knows the outcome."""
        partial = self.exchange.partial_reply()
        if partial is None and was_sent:
            # The upstream has the prompt, and may charge for it.
            self._note_usage(estimate_usage(self.exchange.call.kind, self.exchange.body, {"choices": []}))
        self._note_reply(partial)
        self._end("running")

    def close(self) -> list[asyncio.Task[Any]]:
        """Returns the clean-ups still to wait for. Without the cycle, the request's memory is freed at once."""
        cleanups = self.exchange.cleanups
        del self.exchange
        return cleanups

    def _commit(self) -> None:
        self.is_committed = True
        self._record.first_token_ms = milliseconds_since(self._record.clock)
        self._client.set_origin(self.attempt.upstream, self.exchange.dropped)
        self._note_health(is_whole=False)

    def _note_health(self, is_whole: bool) -> None:
        if self._backend.health.answered(self.attempt.upstream_model, self.caller, is_whole):
            self._router.queue.wake_all()

    def _expire(self) -> None:
        is_total = self._alarm.due >= self._ends_at
        if self._is_sending and not is_total:
            # A slow client is no fault of the upstream. The server drops one that has stalled.
            self._alarm.set(min(self._loop.time() + self._timeouts.idle, self._ends_at))
        elif self._task:
            silence = "stalled (timeouts.idle)" if self.is_committed else "sent no token in time (timeouts.first_token)"
            self._expired = "did not finish in time (timeouts.total)" if is_total else silence
            self._task.cancel()

    def _end(self, outcome: str) -> None:
        attempt = self.attempt
        attempt.status = self.exchange.status
        attempt.upstream_request_id = self.exchange.upstream_request_id
        attempt.duration_ms = milliseconds_since(attempt.clock)
        attempt.outcome = outcome

    def _note_reply(self, reply: Json | None) -> None:
        if reply is None:
            return
        record = self._record
        self._note_usage(reply["usage"])
        if self.exchange.call.kind == "embedding":
            reply = reply | {"data": [{"object": "embedding", "index": item["index"]} for item in reply["data"]]}
        elif reply["choices"]:
            record.finish_reason = reply["choices"][0].get("finish_reason")
        record.reply_json = dumps(reply)

    def _note_usage(self, usage: Json) -> None:
        record, price = self._record, self.exchange.model.price
        record.prompt_tokens = prompt = usage["prompt_tokens"]
        record.completion_tokens = completion = (
            0 if self.exchange.call.kind == "embedding" else usage["completion_tokens"]
        )
        cached = usage.get("prompt_tokens_details", {}).get("cached_tokens")
        record.cached_tokens = cached if is_count(cached) else None
        record.usage_estimated = usage.get("estimated") is True
        record.cost = reported_cost(usage)
        if record.cost is None and price:
            record.cost = (prompt * price.input + completion * price.output) / 1e6
