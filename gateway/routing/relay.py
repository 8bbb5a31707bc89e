"""Takes one request from upstream to upstream until one answers: the failure rules live here."""

import asyncio
import logging
import random

from gateway.audit.record import Record
from gateway.audit.writer import Writer
from gateway.config.schema import Key
from gateway.core.call import Call
from gateway.core.chunks import AnyChunk
from gateway.core.errors import ApiError, Fault, QueueTimeout, Revision, UpstreamError, forget_frames
from gateway.core.jsonio import Json
from gateway.routing.hop import Client, Hop
from gateway.routing.pools import Member
from gateway.routing.router import Router
from gateway.routing.selection import Place, Selection, place_of

log = logging.getLogger(__name__)

_WORTH_RETRYING = (Fault.RESET, Fault.RATE_LIMITED, Fault.UNAVAILABLE, Fault.SERVER_ERROR)
_MAX_RETRY_AFTER_SECONDS = 5
_FIRST_BACKOFF_SECONDS = 0.2
_CLEANUP_SECONDS = 10


class Relay:
    def __init__(
        self, router: Router, writer: Writer, call: Call, key: Key | None, record: Record, client: Client
    ) -> None:
        self._router, self._writer, self._call, self._record, self._client = router, writer, call, record, client
        self._selection = Selection(router, call, key, record)
        self._failures: dict[Place, UpstreamError] = {}  # the last at each place, the latest last
        self._revisions: dict[Place, Revision] = {}
        self._needs_fresh_connection = False

    async def run(self) -> tuple[Json, list[AnyChunk]]:
        """The whole reply and the chunks that end its stream. Earlier chunks have gone to the client."""
        selection = self._selection
        while member := await selection.take_slot():
            selection.waited_too_long = False
            hop = Hop(member, self._call, self._record, self._router, self._writer, self._client, selection)
            try:
                return await self._try(hop, member)
            except UpstreamError as error:
                pause = self._after_failure(forget_frames(error), hop, member)
            finally:
                self._router.queue.release(member.backend.slots)
                cleanups = hop.close()
            self._writer.save(self._record)
            if cleanups:
                await asyncio.wait(cleanups, timeout=_CLEANUP_SECONDS)
            if pause:
                await asyncio.sleep(pause)
        raise self._verdict()

    async def _try(self, hop: Hop, member: Member) -> tuple[Json, list[AnyChunk]]:
        candidate, backend = member
        record, exchange = self._record, hop.exchange
        record.attempts.append(hop.attempt)
        record.upstream, record.upstream_model = candidate.upstream.name, candidate.settings.name
        record.queue_ms = record.queue_ms or 0.0
        exchange.needs_fresh_connection = self._needs_fresh_connection
        if self._revisions and (revision := self._revisions.get(place_of(candidate))):
            exchange.body.update(revision.fields)
            exchange.dropped.append(revision.reported_as)
        if candidate.upstream.pool:
            self._router.pools.remember(self._call, self._selection.client, candidate.upstream.name)
        probes = backend.health.claim_probe(candidate.settings.name, self._selection.client)
        adapter = backend.borrow()
        was_sent = False
        try:
            if not await self._writer.commit(record) and self._router.config.audit.on_failure == "refuse":
                raise audit_unavailable()
            was_sent = True
            answer = await hop.run(adapter)
        except UpstreamError as error:
            hop.fail(error)
            raise
        except BaseException:
            hop.abandon(was_sent)
            raise
        finally:
            backend.give_back(adapter)
            for probe in probes:
                probe.is_probed = False
            if not hop.is_committed:
                self._client.set_origin(candidate.upstream.name, exchange.dropped)
        hop.succeed(answer[0])
        return answer

    def _after_failure(self, error: UpstreamError, hop: Hop, member: Member) -> float:
        """Raise if the request ends here. Otherwise return how long to pause before the next attempt."""
        candidate, backend = member
        selection, routing = self._selection, self._router.config.routing
        name, place = candidate.upstream.name, place_of(candidate)
        if isinstance(error, QueueTimeout):
            selection.exhausted.add(place)
            selection.waited_too_long = True
            return 0
        if self._can_mend(error, place):
            selection.tries.setdefault(place, 0)
            return 0
        tries = selection.tries[place] = selection.tries.get(place, 0) + 1
        self._failures.pop(place, None)
        # A resting upstream was expected to fail, so it must not hide what a healthy one said.
        if place != selection.last_resort or not self._failures:
            self._failures[place] = error
        must_wait_long = (error.retry_after or 0) > _MAX_RETRY_AFTER_SECONDS and error.fault in _WORTH_RETRYING
        if must_wait_long:
            backend.health.rest(error.retry_after or 0)
        # A request counts once against an upstream's health, however often it is retried.
        if must_wait_long or (
            tries == 1
            and backend.health.failed(error.fault, candidate.settings.name, selection.client, routing.cooldown)
        ):
            log.warning("Resting upstream '%s': it %s", name, error.message)
            self._router.queue.wake_all()
        if hop.is_committed:
            status, code = (504, "upstream_timeout") if error.fault is Fault.TIMEOUT else (502, "upstream_error")
            message = f"The answer is incomplete: upstream '{name}' {error.message}"
            raise ApiError(status, message, code, detail=error.detail, outcome="truncated")
        if error.fault is Fault.BAD_REQUEST:
            status = 400 if error.status in (None, 422) or not 400 <= (error.status or 0) < 500 else error.status or 400
            message = f"Upstream '{name}' refused the request"
            raise ApiError(status, message, error.code, param=error.param, detail=error.detail, outcome="failed")
        if error.fault in _WORTH_RETRYING and error.repeatable and tries <= routing.retries and not must_wait_long:
            backoff = min(_FIRST_BACKOFF_SECONDS * 2.0 ** min(tries - 1, 10), _MAX_RETRY_AFTER_SECONDS)
            return max(error.retry_after or 0, backoff * random.uniform(0.5, 1))
        selection.exhausted.add(place)
        return 0

    def _can_mend(self, error: UpstreamError, place: Place) -> bool:
        """Arrange a free second attempt, once, for a failure that is no fault of the upstream's."""
        if error.fault is Fault.STALE and not self._needs_fresh_connection:
            self._needs_fresh_connection = True
        elif error.revision and place not in self._revisions:
            self._revisions[place] = error.revision
        else:
            return False
        return True

    def _verdict(self) -> ApiError:
        """The error for a request that no upstream answered."""
        if not self._failures or self._selection.waited_too_long:
            return self._selection.refusal()
        # An upstream that lacks the model says nothing about the request, so the others' failures decide.
        telling = {place: error for place, error in self._failures.items() if error.fault is not Fault.NOT_FOUND}
        (_, name), last = next(reversed((telling or self._failures).items()))
        faults = {error.fault for error in telling.values()}
        retry_after, param = None, None
        if not telling:
            status, code, lead, param = (
                404,
                "model_not_found",
                f"No upstream has the model '{self._call.model}'",
                "model",
            )
        elif faults == {Fault.CONTEXT}:
            status, code, lead = 400, "context_length_exceeded", "The request is too long for the model's context"
        elif faults <= {Fault.UNSUPPORTED, Fault.CONTEXT}:
            status, code, lead = 400, "unsupported_feature", "No upstream can honour this request"
        elif last.fault is Fault.RATE_LIMITED:
            status, code, lead, retry_after = 429, "rate_limit_exceeded", "No upstream had room", last.retry_after or 1
        elif last.fault is Fault.TIMEOUT or (last.fault is Fault.CONNECT and last.code == "timeout"):
            status, code, lead = 504, "upstream_timeout", "No upstream answered in time"
        else:
            status, code, lead = 502, "upstream_error", "No upstream gave an answer"
        # What an upstream says of the gateway's credentials can hold a part of them.
        detail = None if last.fault is Fault.UNAUTHORIZED else last.detail
        message = f"{lead}. Upstream '{name}' {last.message}"
        return ApiError(status, message, code, param=param, detail=detail, retry_after=retry_after, outcome="failed")


def audit_unavailable() -> ApiError:
    return ApiError(503, "The request cannot be recorded, so it was not sent", "audit_unavailable", retry_after=1)
