"""Fills in a request's record as the request goes its way. Nothing else sets what the log says."""

from collections.abc import Iterable, Mapping
from typing import Any

from gateway.audit.body import Body
from gateway.audit.conversation import conversation_named, earlier_turns, named_conversation
from gateway.audit.credentials import Credentials
from gateway.audit.end_users import USER_FIELDS, end_user_in
from gateway.audit.masks import NO_MASKS, MaskerFor, Masks, mask_names, mask_request
from gateway.audit.ownership import Owner
from gateway.audit.record import (
    LABEL_LENGTH,
    AttemptRecord,
    Finding,
    Record,
    milliseconds_since,
    provider_id_digest,
    without_content,
)
from gateway.audit.tool_calls import ToolCall, calls_in
from gateway.audit.writer import Writer
from gateway.config.schema import Key
from gateway.core.account import Account
from gateway.core.call import Call
from gateway.core.counts import Cost, Counts
from gateway.core.errors import ApiError, Outcome, UpstreamError
from gateway.core.jsonio import Json, dumps
from gateway.core.usage import Usage

_MAX_CHANGES = 200  # clients can invent parameters
_MAX_ERROR_LENGTH = 2000  # an error can name what a client sent
_NOBODY = Owner()


class Recorder:
    __slots__ = (
        "_is_rationed",
        "_is_required",
        "_masker_for",
        "_replys_calls",
        "_unmasked_reply",
        "_writer",
        "masks",
        "owner",
        "record",
    )

    def __init__(self, writer: Writer, endpoint: str, is_required: bool, masker_for: MaskerFor | None = None) -> None:
        """`is_required` says that the request may not be sent without its row."""
        self.record = Record(endpoint)
        self.owner = _NOBODY
        self.masks = NO_MASKS
        self._writer = writer
        self._is_required = is_required
        self._is_rationed = False
        self._masker_for = masker_for  # until the request has been masked
        self._replys_calls: tuple[ToolCall, ...] = ()  # until the end, since another attempt can give another reply
        self._unmasked_reply: bytes | None = None  # until `mask_reply`

    @property
    def client(self) -> str:
        """Who takes turns in the queue: the person, the key, or without keys the address."""
        return self.owner.person or self.record.key_name or self.record.client_ip or ""

    def note_connection(self, client_ip: str | None, headers: Mapping[str, str]) -> None:
        record = self.record
        record.client_ip = client_ip
        record.user_agent = label(headers.get("User-Agent"))
        if "x-request-id" in headers:
            record.client_request_id = label(headers["x-request-id"])
        if "traceparent" in headers:
            record.trace_context = headers["traceparent"], headers.get("tracestate")

    def note_key(self, name: str, team: str | None, owner: Owner) -> None:
        record, self.owner = self.record, owner
        record.key_name, record.team, record.end_user = name, team, owner.person

    def note_sender(self, headers: Mapping[str, str], keeps_content: bool) -> None:
        """Once the client is authenticated."""
        record = self.record
        if name := named_conversation(headers):
            record.conversation_name = label(name)
        record.keeps_content = keeps_content
        record.content_missing = "refused" if keeps_content else "not_kept"

    def note_end_user(self, end_user: str | None) -> None:
        """One that is known before the body is read, and wins over it."""
        self.record.end_user = end_user

    def note_batch(self, batch_id: str) -> None:
        self.record.batch_id = batch_id

    def note_replay(self, request_id: str, key: Key | None, owner: Owner) -> None:
        """It may refer to what the original could, such as an earlier response."""
        self.record.replay_of, self.record.replayed_key, self.owner = request_id, key, owner

    def note_conversation(self, name: str) -> None:
        """For a client that names it in the body. A header comes first."""
        self.record.conversation_name = self.record.conversation_name or label(conversation_named(name))

    def note_user_budgets(self, accounts: tuple[Account, ...]) -> None:
        self.record.user_budgets = accounts

    def note_body(self, sent: Any, repeated_fields: Iterable[str], is_huge: bool = False) -> None:
        """The client's JSON, before it is known to be valid."""
        record = self.record
        if record.keeps_content:
            if credentials := Credentials.of(sent):
                self.masks = Masks(credentials, self.masks.masker)
            record.body = Body(credentials.redacted if credentials else sent, repeated_fields, is_huge)
            record.request_masked = credentials is not None
        if type(sent) is dict:
            record.model = label(sent.get("model"))
            record.stream = sent.get("stream") is True
            if not (record.end_user or USER_FIELDS.isdisjoint(sent)):
                record.end_user = end_user_in(sent)

    def note_malformed(self, sent: Json) -> None:
        if self.record.body:
            credentials = self.masks.credentials
            self.record.body.set_conversation_if_readable(credentials.redacted if credentials else sent)

    def note_call(self, call: Call, sent: Json) -> None:
        record = self.record
        record.stream = call.stream
        if (model := call.model) is not record.model:
            record.model = label(model)
        if record.body:
            conversation = call.operation.conversation(call.body)
            if self.masks.credentials:
                conversation = Credentials(conversation).redacted
            encoded = record.body.set_conversation(conversation, sent)
            if call.operation.is_turn:
                record.body.earlier_turns = earlier_turns(conversation) if len(conversation) > 1 else []
            if encoded and conversation is call.body.get("messages"):
                call.encoded_messages = encoded

    def note_response_digest(self, digest: bytes) -> None:
        """Before the record is first saved."""
        self.record.response_digest = digest

    def note_findings(self, findings: Iterable[Finding]) -> None:
        """Before the record is first saved."""
        self.record.findings = tuple(findings)

    def note_masked_history(self) -> None:
        """The request goes on from text that the log has masked."""
        self.record.request_masked = True

    async def mask_request(self, is_refused: bool = False) -> None:
        """Before the record is first saved. Without this, a body that a guard might mask is not kept."""
        if self._masker_for and (masker := self._masker_for(self.record)):
            self.masks = Masks(self.masks.credentials, masker)
            if is_refused:
                self.ration_unsent_body()  # which also bounds the work that refused requests can cause
            await mask_request(self.record, masker, self.masks.credentials)
        self._masker_for = None

    def _forget_unmasked(self, masker_for: MaskerFor) -> None:
        """For a request that ends before it could be searched, as when its client leaves."""
        record, self._masker_for = self.record, None
        if masker := masker_for(record):
            record.body, self.masks = None, Masks(self.masks.credentials, masker)
            mask_names(record, masker)

    def note_wait(self, seconds: float, upstreams: Iterable[str]) -> None:
        self.record.waited_for = ", ".join(upstreams)
        self.record.queue_ms = round((self.record.queue_ms or 0) + seconds * 1000, 3)

    def note_first_token(self) -> None:
        self.record.first_token_ms = milliseconds_since(self.record.clock)

    def note_reply(self, logged_reply: Json) -> None:
        """What the client got, whole or in part. `mask_reply` has to follow the last call."""
        if self.masks is NO_MASKS:
            self._keep_reply(logged_reply)
        else:
            self._unmasked_reply = dumps(logged_reply)

    async def mask_reply(self) -> None:
        if encoded := self._unmasked_reply:
            self._unmasked_reply = None
            await self.masks.apply_to_reply(encoded, self._keep_reply)

    def _keep_reply(self, reply: Json, is_masked: bool = False) -> None:
        if is_masked:
            self.record.reply_masked, self.record.cache_digest = True, None
        choices = reply.get("choices")  # in an embedding or a count, this is an unknown field like any other
        if type(choices) is list and choices and type(choices[0]) is dict:
            reason = choices[0].get("finish_reason")
            self.record.finish_reason = reason if type(reason) is str else None
        self.record.reply_json = dumps(reply)
        self._replys_calls = calls_in(reply)

    def note_tool_call(self, call: ToolCall) -> None:
        """The request is one. Before the record is first saved."""
        self.record.tool_calls = (call,)

    def offer_to_cache(self, digest: str) -> None:
        """After `note_reply`, for a whole answer. The digest is stored with the reply, and goes when that does."""
        self.record.cache_digest = digest

    def note_cache_hit(self, original_id: str) -> None:
        """Before the record is first saved. It has no tokens, since no model read or wrote any."""
        self.record.cached_from, self.record.cost = original_id, 0.0

    def note_usage(self, usage: Usage) -> None:
        record = self.record
        record.prompt_tokens, record.completion_tokens = usage.prompt, usage.completion
        record.cached_tokens, record.usage_estimated = usage.cached, usage.is_estimated

    def begin_attempt(self, upstream: str, upstream_model: str, private: bool) -> "AttemptRecorder":
        """Add a row to `attempts`. Nothing may be sent for it before `commit`."""
        if masker := self.masks.masker:
            upstream_model = masker.mask(upstream_model)  # it can be the client's own word
        record, row = self.record, AttemptRecord(upstream, upstream_model, private)
        record.attempts.append(row)
        record.upstream, record.upstream_model = upstream, upstream_model
        record.queue_ms = record.queue_ms or 0.0
        return AttemptRecorder(self, row)

    def save(self) -> None:
        """Have the record written soon."""
        self._writer.save(self.record)

    async def commit(self) -> None:
        """Return once the record is safely in the log."""
        if self._masker_for:
            await self.mask_request()
        if not await self._writer.commit(self.record) and self._is_required:
            raise ApiError(
                503, "The request cannot be recorded, so it was not sent", "audit_unavailable", retry_after=1
            )

    def ration_unsent_body(self) -> None:
        """For a request that will reach no upstream, and so costs its sender nothing."""
        record = self.record
        is_unsent = record.seq is None and not record.attempts
        if is_unsent and record.body and not self._is_rationed:
            self._is_rationed = True
            if not self._writer.refusals.take(record.key_name, self.owner.person, record.body.size):
                record.body = None

    def count_only(self, reason: str) -> None:
        """Give the request no row."""
        self.record.is_lost = True
        self._writer.count_unrecorded(reason)

    def exempt(self) -> None:
        """It turns out to be no request for a model or a tool, so it gets no row, figure or trace."""
        self.record.is_lost = self.record.is_exempt = True

    async def commit_end(self) -> bool:
        """After `finish`, and before the last bytes leave. False where it fails, and rows are required."""
        return (self._writer.failure is None and await self._writer.commit(self.record)) or not self._is_required

    def finish(self, status: int, error: ApiError | None = None) -> None:
        """End the record, or correct its end. There is nothing to await, so a cancellation cannot skip it."""
        record = self.record
        outcome = error.outcome if error else "ok"
        record.status, record.duration_ms = status, milliseconds_since(record.clock)
        if self._masker_for:
            self._forget_unmasked(self._masker_for)
        if error:
            record.error = self.masks.apply(error.message[: 2 * _MAX_ERROR_LENGTH])[:_MAX_ERROR_LENGTH]
            record.error_detail = self.masks.apply(error.detail)
            self.ration_unsent_body()
        if calls := self._replys_calls:  # a provider does not run its own again for an answer from the cache
            record.tool_calls = tuple(call for call in calls if call.source == "model" or not record.cached_from)
        for attempt in record.attempts:
            if attempt.outcome == "running":
                attempt.outcome = outcome
        record.outcome = outcome  # last, since the writer's thread may be reading the record
        self._writer.save(record)


class AttemptRecorder:
    """One row of `attempts`: one sending of the prompt."""

    __slots__ = ("_row", "request", "request_id")

    def __init__(self, request: Recorder, row: AttemptRecord) -> None:
        self.request = request
        self.request_id = request.record.id
        self._row = row

    async def begin_another(self) -> "AttemptRecorder":
        """The committed row for a further sending to the same upstream, such as to have the prompt's tokens counted."""
        another = self.request.begin_attempt(self._row.upstream, self._row.upstream_model, self._row.private)
        try:
            await self.request.commit()
        except ApiError:
            another.end("rejected", None)
            raise
        return another

    @property
    def started_at(self) -> str:
        return self._row.started_at

    def expect_cost(self, prompt: Counts, cost: Cost | None) -> None:
        """What the attempt is charged if the gateway dies before it ends."""
        row = self._row
        row.prompt_tokens, row.billed = prompt.prompt, dumps([prompt]).decode()
        if cost:
            row.cost, row.cost_source = cost.amount, cost.source

    def charge(self, usage: Usage | None, calls: list[Counts], cost: Cost | None) -> None:
        """The request has the tokens of the last attempt that had any, and the cost of them all."""
        record, row = self.request.record, self._row
        row.prompt_tokens = row.billed = row.cost = row.cost_source = None
        if usage:
            row.usage = usage
            row.prompt_tokens, row.billed = usage.prompt, dumps(calls).decode()
            self.request.note_usage(usage)
        if cost:
            row.cost, row.cost_source = cost.amount, cost.source
            record.cost, record.cost_source = (record.cost or 0) + cost.amount, cost.source
            record.usage_estimated = record.usage_estimated or cost.is_guess

    def note_changes(self, names: list[str]) -> None:
        if names:
            labels = [label(name) for name in dict.fromkeys(names)][:_MAX_CHANGES]
            changes = dumps(self.request.masks.apply(labels)).decode()
            self._row.changes = changes if self.request.record.keeps_content else without_content(changes)

    def note_provider_ids(self, ids: Iterable[str]) -> None:
        self.request.record.provider_ids += tuple((provider_id_digest(id), self._row.upstream) for id in set(ids))

    def note_resumed(self, delivered_characters: int) -> None:
        self._row.resumed_at = delivered_characters

    def note_upstream_id(self, upstream_request_id: str | None) -> None:
        self._row.upstream_request_id = upstream_request_id
        self.request.save()

    def end(
        self,
        outcome: Outcome,
        status: int | None,
        upstream_request_id: str | None = None,
        error: UpstreamError | None = None,
    ) -> None:
        """The outcome `running` leaves it to the request's end to say why the attempt was abandoned."""
        row = self._row
        row.status, row.upstream_request_id = status, upstream_request_id
        row.duration_ms = milliseconds_since(row.clock)
        if error:
            row.error_code, row.error = error.fault.value, self.request.masks.apply(error.message)
            row.error_detail = self.request.masks.apply(error.detail)
        row.outcome = outcome


def label(value: object) -> str | None:
    """Text of a client's that has a column of its own: short, and valid UTF-8 even where a header was not."""
    if type(value) is not str:
        return None
    text = value[:LABEL_LENGTH]
    return text if text.isascii() else text.encode(errors="replace").decode()
