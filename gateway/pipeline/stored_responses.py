"""Stateful Responses. There is no state but the log: a response is rebuilt from its request's record."""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import Awaitable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from gateway.audit.end_users import as_end_user
from gateway.audit.ownership import Owner
from gateway.audit.reading import responses
from gateway.audit.reading.provider_ids import find_givers
from gateway.audit.reading.responses import NO_HISTORY, History, LoggedResponse, digest_of
from gateway.audit.record import LABEL_LENGTH, Finding
from gateway.core.call import Call
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps, loads
from gateway.core.pacing import Pacer, in_thread_if
from gateway.db.connection import Connection, StoreError
from gateway.dialects.responses.dialect import Responses
from gateway.dialects.responses.references import (
    ITEMS_WITH_TOOLS,
    ItemPlace,
    References,
    Restored,
    item_not_found,
    items_at,
    passed_items,
    place_of,
    previous_not_found,
    references_in,
    response_not_found,
    token_in,
    usable_blocks,
    usable_output,
    without_instructions,
)
from gateway.dialects.responses.verbatim import self_contained
from gateway.keys.principal import Principal
from gateway.pipeline.access import user_in_header
from gateway.pipeline.bounds import LARGE_BYTES, check_contents, too_large
from gateway.pipeline.buffers import Allocation
from gateway.pipeline.earlier_items import MAX_TURNS, items_before
from gateway.pipeline.features import Feature
from gateway.pipeline.parser import Parser
from gateway.pipeline.request import Request
from gateway.pipeline.state import Gateway

T = TypeVar("T")

log = logging.getLogger(__name__)

_WITH_HISTORY = "The request, with the earlier responses that it refers to,"
_MASK = re.compile(rb"\[redacted[]:]|;base64,|\"file_data\"")  # a file may hold it unseen
_MAX_READS = 4  # at once
_READ_SECONDS = 10


class Asker(NamedTuple):
    owner: Owner
    end_user: str | None
    has_user_header: bool  # then a request that names nobody is not everybody's

    def may_use(self, response: LoggedResponse) -> bool:
        """One of its owner's."""
        named = as_end_user(response.end_user) if response.end_user else None
        is_same = named in (self.end_user, self.end_user and self.end_user[:LABEL_LENGTH])  # as up to 0.2.0
        return is_same or not (self.has_user_header or (named and self.end_user))


class Located(NamedTuple):
    """What a request refers to, before any of its content has been read."""

    references: References
    previous: LoggedResponse | None
    places: dict[str, ItemPlace]  # by item id
    responses: dict[bytes, LoggedResponse]  # by digest, the previous one included
    digests: dict[str, bytes]  # by item id, which may also be a provider's
    size: int


class StoredResponses(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self._log = gateway.log
        self._retrievals = asyncio.Semaphore(_MAX_READS)  # each holds a whole request and its reply
        self._is_failing = False

    def parser_for(self, request: Request) -> Parser:
        return _ResponsesParser(request)

    async def locate(self, references: References, asker: Asker) -> Located:
        """Raises `ApiError` unless all of it is there, and small enough to be read."""
        previous_id, item_ids = references
        is_many = len(item_ids) > 1000
        places = await in_thread_if(is_many, lambda: {id: place for id in item_ids if (place := place_of(id))})
        by_token = {token: digest_of(token) for token in {place.token for place in places.values()}}
        digests = {id: by_token[place.token] for id, place in places.items()}
        if others := [id for id in item_ids if id not in places]:
            givers = await self._read(self._log.read(find_givers, asker.owner, others))
            digests |= {id: giver.response_digest for id, giver in givers.items() if giver.response_digest}
        previous_digest = digest_of(token) if (token := token_in(previous_id or "")) else None
        found = await self._find(asker, set(digests.values()), previous_digest)
        ended = {digest: response for digest, response in found.items() if response.outcome != "running"}
        previous = ended.get(previous_digest or b"")
        if previous_id and (previous is None or previous.holds_erased):
            raise self._unless_unwritten(previous_not_found(previous_id))
        for id in item_ids:
            if digests.get(id) not in ended:
                raise self._unless_unwritten(item_not_found(id))
        size = sum(response.reply_bytes + response.history_bytes for response in ended.values())
        limits = self._gateway.config.limits
        if size > limits.max_body_bytes:
            raise too_large(limits, _WITH_HISTORY)
        return Located(references, previous, places, ended, digests, size)

    async def restore(self, located: Located, sent: Json) -> tuple[Restored, bool]:
        """Also says whether it is large. It has been held to the limits, together with what was `sent`."""
        limits, previous = self._gateway.config.limits, located.previous
        history = (
            await self._read(self._log.read(responses.history, previous.seq, ITEMS_WITH_TOOLS))
            if previous
            else NO_HISTORY
        )
        replies = await self._read(
            self._log.read(responses.replies, [response.seq for response in located.responses.values()])
        )
        restored, size = await in_thread_if(located.size > LARGE_BYTES, _rebuild, located, history, replies)
        if size > limits.max_body_bytes:
            raise too_large(limits, _WITH_HISTORY)
        given = sent["input"] if type(sent.get("input")) is list else [sent.get("input")]
        if len(restored.messages) + len(restored.output) + len(given) > limits.max_messages:
            message = f"{_WITH_HISTORY} has more than {limits.max_messages:,} messages and items (limits.max_messages)"
            raise ApiError(400, message, "too_many_messages", param="previous_response_id")
        is_large = size > LARGE_BYTES
        if is_large:
            referred = [restored.items[id] for id in located.references.item_ids]
            whole = {"messages": restored.messages, "input": restored.output + referred + given}
            await check_contents(whole, limits, Pacer())
        return restored, is_large

    async def with_earlier_items(self, restored: Restored, located: Located, owner: Owner) -> tuple[Restored, int]:
        """For a response that passed through. Also gives the size that this adds."""
        turns = sum(message["role"] == "assistant" for message in restored.messages)
        has_passed = any("id" in item for item in restored.output)
        if not (located.previous and has_passed and turns < MAX_TURNS):
            return restored, 0
        limits = self._gateway.config.limits

        def read(db: Connection, previous: LoggedResponse) -> tuple[Restored, int]:
            items = items_before(db, owner, previous, limits.max_body_bytes - previous.reply_bytes)
            text = dumps(items)
            # A mask may hide what the messages never held, and then nothing would name it.
            if not items or len(items) > limits.max_messages or (b"[redacted" in text and not restored.is_masked):
                return restored, 0
            return restored._replace(earlier=items), len(text)

        return await self._read(self._log.read(read, located.previous))

    async def findings(self, located: Located) -> list[Finding]:
        return await self._read(self._log.read(responses.findings, list(located.responses.values())))

    async def retrieve(self, response_id: str, principal: Principal, headers: Mapping[str, str]) -> bytes:
        header = self._gateway.access.user_header(principal.key)
        asker = Asker(principal.owner, user_in_header(headers, header) if header else None, bool(header))
        self._gateway.keyring.refuse_disabled(asker.end_user)
        return await self._read(self._retrieve(response_id, asker))

    async def _retrieve(self, response_id: str, asker: Asker) -> bytes:
        token = token_in(response_id)
        async with self._retrievals:
            found = (await self._find(asker, {digest_of(token)}, None)).get(digest_of(token)) if token else None
            if token is None or found is None:
                raise self._unless_unwritten(response_not_found(response_id))
            # In this order, since the two are deleted together.
            reply = (await self._log.read(responses.replies, [found.seq])).get(found.seq) if found.reply_bytes else None
            sent = await self._log.read(responses.request_json, found.seq)
            if sent is None:
                raise response_not_found(response_id)
            is_large = len(sent) + found.reply_bytes > LARGE_BYTES
            return await in_thread_if(is_large, lambda: dumps(_response(token, found, sent, reply)))

    async def _find(self, asker: Asker, digests: set[bytes], measured: bytes | None) -> dict[bytes, LoggedResponse]:
        wanted = list(filter(None, digests | {measured}))
        if not (wanted and self._gateway.config.responses.store):
            return {}
        found = await self._read(self._log.read(responses.find, asker.owner, wanted, measured))
        return {response.digest: response for response in found if asker.may_use(response)}

    async def _read(self, reading: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(_READ_SECONDS):
                result = await reading
        except (StoreError, TimeoutError) as error:
            if not self._is_failing:
                log.warning("Earlier responses cannot be read: %s", str(error) or "the log did not answer in time")
            self._is_failing = True
            raise _unavailable() from None
        self._is_failing = False
        return result

    def _unless_unwritten(self, not_found: ApiError) -> ApiError:
        """While the log cannot be written, a response may be missing only for now."""
        is_behind = self._gateway.writer.failure is not None and self._gateway.config.responses.store
        return _unavailable() if is_behind else not_found


class _ResponsesParser(Parser):
    """First gets the earlier responses that the request refers to."""

    _dialect: Responses
    _history_allocation: Allocation | None = None

    def release(self) -> None:
        super().release()
        if self._history_allocation:
            self._gateway.buffers.release(self._history_allocation)

    async def _translate(self, sent: Json) -> Call:
        dialect, recorder = self._dialect, self._recorder
        dialect.can_store = self._gateway.config.responses.store and recorder.record.keeps_content
        if references := references_in(sent):
            await self._request.meter.apply_in_turn()
            await self._restore(references, sent)
        call = await super()._translate(sent)
        if call.original:
            call.original = call.original._replace(make_readable=partial(self_contained, restored=dialect.restored))
        # Whatever the guards are by now, and although the text that they found may be masked.
        keepers = (finding.guard for finding in recorder.record.findings if finding.action == "keep_private")
        call.kept_private_by = next(keepers, None)
        if dialect.is_stored:
            recorder.note_response_digest(digest_of(dialect.token))
        return call

    async def _restore(self, references: References, sent: Json) -> None:
        stored = self._gateway.features.get(StoredResponses)
        gateway, buffers, recorder = self._gateway, self._gateway.buffers, self._recorder
        record, header = recorder.record, gateway.access.user_header(self._request.principal.key)
        located = await stored.locate(references, Asker(recorder.owner, record.end_user, bool(header)))
        allocation = self._history_allocation = Allocation(located.size)
        if not buffers.take_if_small(allocation):
            await buffers.wait_for_room(allocation, recorder.client, gateway.config.timeouts.queue)
        restored, is_large = await stored.restore(located, sent)
        self._dialect.restored, added = await stored.with_earlier_items(restored, located, recorder.owner)
        recorder.note_findings(await stored.findings(located))
        if self._dialect.restored.is_masked:
            recorder.note_masked_history()
        buffers.note_arrived(allocation, located.size + added)
        self._is_large |= is_large or added > LARGE_BYTES
        self._pacer = Pacer()  # the wait for the log was no work
        self._pacer.is_slow = self._is_large


def _rebuild(located: Located, history: History, replies: dict[int, str]) -> tuple[Restored, int]:
    """Also gives the size, with an item counted as often as it is referred to. Anything may have been deleted since."""
    (previous_id, item_ids), previous = located.references, located.previous
    messages: list[Json] = []
    output: list[Json] = []
    if previous_id and previous:
        if not history.messages or (previous.reply_bytes and previous.seq not in replies):
            raise previous_not_found(previous_id)
        messages = without_instructions(list(map(loads, history.messages)), loads(history.instructions or '""'))
        output = usable_output(loads(replies.get(previous.seq, "null")), previous.is_whole)
    ids_in = defaultdict(list)
    for id, digest in located.digests.items():
        ids_in[digest].append(id)
    items: dict[str, Json] = {}
    for digest, ids in ids_in.items():
        response = located.responses[digest]
        reply = loads(replies.get(response.seq, "null"))
        passed = {item.get("id"): item for item in passed_items(reply) or ()}
        places = {located.places[id] for id in ids if id in located.places}
        at_place = dict(items_at(places, usable_blocks(reply, response.is_whole)))
        for id in ids:
            if not (item := at_place.get(located.places[id]) if id in located.places else passed.get(id)):
                raise item_not_found(id)
            items[id] = item
    sizes = {id: len(dumps(item)) for id, item in items.items()}
    size = sum(sizes[id] for id in item_ids)
    size += previous.history_bytes + previous.reply_bytes if previous else 0
    may_be_masked = any(response.is_masked for response in located.responses.values())
    is_masked = may_be_masked and _has_masked_text([messages, output, items])
    return Restored(messages, output, items, history.item_types, is_masked), size


def _has_masked_text(restored: object) -> bool:
    """A row also counts as masked for a tool's credential, which is not restored."""
    return bool(_MASK.search(dumps(restored)))


def _response(token: str, found: LoggedResponse, sent: str, reply: str | None) -> Json:
    dialect = Responses.as_before(token, loads(sent), found.model)
    if reply and found.is_whole:
        response = dialect.reply(loads(reply))
        return response | {"completed_at": response["completed_at"] and int(found.ended_at or 0)}
    return dialect.unfinished(loads(reply or "null"), found.outcome, found.error)


def _unavailable() -> ApiError:
    message = "The log is unavailable, so earlier responses cannot be read"
    return ApiError(503, message, "audit_unavailable", retry_after=1)
