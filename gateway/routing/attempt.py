"""One attempt at one upstream: commit its row, let the adapter make the call, and say how it went."""

import asyncio
from collections.abc import Awaitable
from typing import Protocol

from msgspec import to_builtins
from msgspec.structs import replace

from gateway.audit.recorder import Recorder
from gateway.core.billing import counts_of
from gateway.core.call import Call
from gateway.core.chunks import Chunk
from gateway.core.counts import Cost, Counts
from gateway.core.errors import Fault, Outcome, UpstreamError, cut_short, forget_frames
from gateway.core.jsonio import Json
from gateway.core.usage import Usage
from gateway.routing.assignment import Assignment
from gateway.routing.failures import Failure
from gateway.routing.model_settings import apply_settings
from gateway.routing.splice import Delivered, Splice
from gateway.upstreams.deadline import Deadline
from gateway.upstreams.exchange import Answer, Exchange


class AnswerSink(Protocol):
    """Where an answer goes."""

    @property
    def is_preemptible(self) -> bool:
        """Whether it gives up a private upstream's slot to a request that waits."""
        return False

    def set_origin(self, upstream: str, dropped: list[str], is_resumed: bool = False) -> None: ...

    async def send(self, chunks: list[Chunk]) -> None: ...

    def send_at_once(self, chunks: list[Chunk]) -> bool: ...

    def forget_unshown(self, said: Json) -> Json | None: ...


class Attempt:
    def __init__(
        self,
        call: Call,
        assignment: Assignment,
        repairs: Json,
        splice: Splice | None,
        recorder: Recorder,
        client: AnswerSink,
        max_bytes: int,
    ) -> None:
        candidate, timeouts = assignment.candidate, assignment.backend.timeouts
        upstream, model, is_stream = candidate.upstream, candidate.settings, call.stream
        body, dropped = apply_settings(call, candidate)
        if splice:
            splice.prepare(body)
            call = splice.call
        is_prefill = call.wants_prefill and bool(assignment.backend.capability("prefill", model))
        if call.wants_prefill and not is_prefill:
            dropped.append("prefill")
        self._assignment = assignment
        self._splice = splice
        self._client = client
        self._ends_at = asyncio.get_running_loop().time() + timeouts.total
        self._recorder = recorder
        self._delivery = _Delivery(client, assignment, splice, recorder, dropped)
        self._exchange = Exchange(
            call=call,
            body=body,
            dropped=dropped,
            repairs=repairs,
            model=model,
            public_name=candidate.model,
            slot=assignment.slot,
            timeouts=timeouts,
            deadline=Deadline(timeouts, is_stream),
            max_bytes=max_bytes,
            recorder=recorder.begin_attempt(upstream.name, model.name, bool(upstream.private)),
            deliver=self._delivery.send if is_stream else None,
            deliver_at_once=self._delivery.send_at_once if is_stream else None,
            is_prefill=is_prefill,
            is_resumed=splice is not None,
            is_preemptible=client.is_preemptible and bool(upstream.private),
        )
        if is_prefill and not assignment.adapter.capabilities_of(model).prefill:  # only the file says that it can
            self._exchange.allow_echo()
        if splice:
            self._exchange.recorder.note_resumed(len(splice.delivered.text))
        self._prices = assignment.backend.prices
        if call.operation.is_billed and self._prices.tariff(candidate.model):
            prompt = self._counts_of_prompt()
            self._exchange.recorder.expect_cost(prompt, self._cost([prompt]))

    async def run(self) -> Answer | Failure:
        try:
            await self._recorder.commit()  # no record, no request
            own = await self._ask_upstream()
            answer = self._splice.conclude(own) if self._splice else own
        except UpstreamError as error:
            return self._fail(forget_frames(error))
        except BaseException:
            self._abandon()
            raise
        finally:
            self._delivery.name_origin()
        self._succeed(own, answer)
        return answer

    async def _ask_upstream(self) -> Answer:
        exchange = self._exchange
        try:
            with exchange.deadline:
                if exchange.is_preemptible:
                    with exchange.slot.slots.preemptible(exchange.slot, exchange.deadline.preempt):
                        await self._assignment.adapter.answer(exchange)
                else:
                    await self._assignment.adapter.answer(exchange)
            if not exchange.is_answered:
                raise cut_short()
        except UpstreamError as error:
            # What breaks off after its last finish_reason lacks only the usage or the end marker.
            if not (exchange.has_every_finish and error.fault in (Fault.RESET, Fault.TIMEOUT, Fault.PREEMPTED)):
                await exchange.flush_content()
                raise
        return exchange.conclude()

    def _succeed(self, own: Answer, answer: Answer) -> None:
        """`own` is what this attempt gave, and `answer` what the client has in all."""
        if self._exchange.deliver:
            self._delivery.commit()
        self._assignment.note_answer(is_whole=True)
        self._charge(own.reply)
        self._note_reply(answer.reply)
        if (digest := self._exchange.call.digest) and not self._splice:
            self._recorder.offer_to_cache(self._assignment.candidate.digest_with(digest))
        self._end("ok")

    def _fail(self, error: UpstreamError) -> Failure:
        exchange, is_committed = self._exchange, self._delivery.is_committed
        is_preempted = error.fault is Fault.PREEMPTED  # which is not the client's to pay for
        partial = None if is_preempted else exchange.partial_reply()
        self._charge(partial, exchange.was_sent and _may_be_billed(error, exchange.status))
        delivered = None
        if partial and is_committed:
            so_far = self._note_partial(partial)
            delivered = self._delivered(so_far)
        self._end("truncated" if is_committed else "cancelled" if is_preempted else "failed", error)
        assignment = self._assignment
        return Failure(
            assignment.candidate.target, error, is_committed, assignment.is_last_resort, delivered, exchange.cleanups
        )

    def _delivered(self, so_far: Json) -> Delivered | None:
        """What the client has, unless no other attempt should go on from it."""
        chunks = self._exchange.count_content_chunks()
        if chunks is None or self._exchange.needs_original or asyncio.get_running_loop().time() >= self._ends_at:
            return None
        delivered = Delivered.of(
            self._exchange.stream.form, so_far, self._splice.count_chunks() if self._splice else chunks
        )
        shown = self._client.forget_unshown(delivered.said)
        return None if shown is None else delivered._replace(said=shown)

    def _abandon(self) -> None:
        """The request is over for a reason of the client's or the gateway's, which its handler knows."""
        partial = self._exchange.partial_reply()
        self._charge(partial, self._exchange.was_sent)
        if partial:
            self._note_partial(partial)
        self._end("running")

    def _charge(self, reply: Json | None, is_prompt_billed: bool = True) -> None:
        """For a whole or partial reply, or without one for the prompt."""
        exchange = self._exchange
        operation = exchange.call.operation
        if not ((reply or is_prompt_billed) and operation.is_billed):
            exchange.recorder.charge(None, [], None)
            return
        if reply:
            usage = Usage.of(reply["usage"])
            calls = counts_of(reply, usage)
            if operation.is_passthrough:
                calls[0] = replace(calls[0], **to_builtins(operation.count_units(exchange.body, reply)))
        else:
            calls = [self._counts_of_prompt()]
            usage = Usage(calls[0].prompt)
        exchange.recorder.charge(usage, calls, self._cost(calls))

    def _counts_of_prompt(self) -> Counts:
        operation, body = self._exchange.call.operation, self._exchange.body
        counts = operation.count_units(body)
        counts.prompt = operation.estimate_prompt_tokens(body)
        return counts

    def _cost(self, calls: list[Counts]) -> Cost | None:
        return self._prices.cost(self._exchange.public_name, calls, self._exchange.recorder.started_at)

    def _note_partial(self, partial: Json) -> Json:
        so_far = self._splice.reply_so_far(partial["usage"]) if self._splice else partial
        self._note_reply(so_far)
        return so_far

    def _note_reply(self, reply: Json) -> None:
        if self._exchange.provider_ids:
            self._exchange.recorder.note_provider_ids(self._exchange.provider_ids)
        if self._splice:
            self._recorder.note_usage(Usage.of(reply["usage"]))
        self._recorder.note_reply(self._exchange.call.operation.logged_reply(reply))

    def _end(self, outcome: Outcome, error: UpstreamError | None = None) -> None:
        exchange = self._exchange
        exchange.recorder.note_changes(exchange.dropped)
        exchange.recorder.end(outcome, exchange.status, exchange.upstream_request_id, error)


class _Delivery:
    """Passes chunks to the client. The first are the commit point: no other answer can take their place."""

    __slots__ = ("_assignment", "_client", "_dropped", "_recorder", "_splice", "is_committed")

    def __init__(
        self, client: AnswerSink, assignment: Assignment, splice: Splice | None, recorder: Recorder, dropped: list[str]
    ) -> None:
        self.is_committed = False
        self._client = client
        self._assignment = assignment
        self._splice = splice
        self._recorder = recorder
        self._dropped = dropped

    def send(self, chunks: list[Chunk]) -> Awaitable[None]:
        if self._splice:
            chunks = self._splice.join(chunks)
        if chunks and not self.is_committed:
            self.commit()
        return self._client.send(chunks)

    def send_at_once(self, chunks: list[Chunk]) -> bool:
        return self.is_committed and self._splice is None and self._client.send_at_once(chunks)

    def commit(self) -> None:
        if self.is_committed:
            return
        self.is_committed = True
        self._client.set_origin(self._assignment.candidate.upstream.name, self._dropped, is_resumed=bool(self._splice))
        self._assignment.note_answer(is_whole=False)
        if not self._splice:
            self._recorder.note_first_token()

    def name_origin(self) -> None:
        """For a reply that is not a stream, or an error: say which upstream was asked, and what it was not sent."""
        if not (self.is_committed or self._splice):
            self._client.set_origin(self._assignment.candidate.upstream.name, self._dropped)


def _may_be_billed(error: UpstreamError, status: int | None) -> bool:
    """Whether the upstream seems to have worked on the prompt, as opposed to refusing it."""
    was_accepted = status is not None and 200 <= status < 300
    return error.fault is Fault.TIMEOUT or (was_accepted and error.fault in (Fault.RESET, Fault.BAD_REPLY))
