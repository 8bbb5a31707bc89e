"""Turns records and events into the arguments of `write_batch`, the one statement that commits them."""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from gateway.audit.body import Body, Digest
from gateway.audit.conversation import qualified
from gateway.audit.events import Event
from gateway.audit.layout import as_array_layout
from gateway.audit.record import ATTEMPT_COLUMNS, END_COLUMNS, START_COLUMNS, Record
from gateway.core.jsonio import Json, dumps
from gateway.db.postgres.values import as_array, storable_json

if TYPE_CHECKING:
    from gateway.audit.seal.proving import Proven, Prover

_WHILE_RUNNING, _ONCE_ENDED = (*START_COLUMNS, "outcome"), (*START_COLUMNS, *END_COLUMNS)
_at_start, _at_end, _of_attempt = (attrgetter(*names) for names in (_WHILE_RUNNING, _ONCE_ENDED, ATTEMPT_COLUMNS))


class WriteBatch:
    """The records as they are now. `known` has the ids of pieces that need not be sent again."""

    def __init__(
        self,
        records: Sequence[Record],
        events: Sequence[Event],
        known: Mapping[Digest, int],
        prover: "Prover | None" = None,
    ) -> None:
        self.digests: list[Digest] = []
        self.contents: list[bytes] = []  # the pieces in the order of their digests, and then the other content
        self.has_ended = [record.outcome != "running" for record in records]
        self.uses_known_pieces = False
        self._known = known
        self._new: dict[Digest, int] = {}  # a negative id stands for a place in `digests`
        for record in records:
            if prover:
                prover.hold_body(record)
            if record.body is not None:
                self._add_pieces(record.body)
        items = [self._describe(record) for record in records]
        described = [[at, kind, dumps(detail).decode()] for at, kind, detail in events]
        self.proven: list[Proven] = []
        if prover:
            self.proven = list(map(prover.prove, records))
            for item, proven in zip(items, self.proven, strict=True):
                item["proof"] = {name: _bytes_as_text(value) for name, value in proven.proof._asdict().items()}
            for columns, event in zip(described, events, strict=True):
                columns.append(_bytes_as_text(prover.tag_event(event)))
        self.records, self.events = storable_json(items), storable_json(described)

    def _add_pieces(self, body: Body) -> None:
        unknown = [digest for digest in body.pieces if digest not in self._known]
        self.uses_known_pieces |= len(unknown) < len(body.pieces)
        for digest in unknown:
            if digest not in self._new:
                self.digests.append(digest)
                self._new[digest] = -self._add_content(body.pieces[digest])

    def _add_content(self, content: bytes) -> int:
        self.contents.append(content)
        return len(self.contents)

    def _describe(self, record: Record) -> Json:
        has_ended = record.outcome != "running"
        names, values = (_ONCE_ENDED, _at_end) if has_ended else (_WHILE_RUNNING, _at_start)
        item: Json = dict(zip(names, values(record), strict=True))
        item["attempts"] = [dict(zip(ATTEMPT_COLUMNS, _of_attempt(each), strict=True)) for each in record.attempts]
        if record.response_digest:
            item["response_digest"] = _bytes_as_text(record.response_digest)
        if record.seq is None:
            item |= self._describe_start(record)
            if record.is_in_doubt:
                item["may_be_charged"] = True
        else:
            item["has_row"] = True
        if record.tool_calls:
            item["tool_calls"] = [call._asdict() for call in record.tool_calls]
        if record.provider_ids and has_ended and not record.is_settled:
            item["provider_ids"] = [
                {"digest": _bytes_as_text(id), "upstream": name} for id, name in record.provider_ids
            ]
        if record.keeps_content:
            if has_ended and record.reply_json and not record.is_settled:
                item["reply"] = self._add_content(record.reply_json)
                if record.cache_digest:
                    item["cache_digest"] = record.cache_digest
            details = [record.error_detail if has_ended else None, *[each.error_detail for each in record.attempts]]
            if any(details):
                item["error_details"] = {number: text for number, text in enumerate(details) if text}
        return item

    def _describe_start(self, record: Record) -> Json:
        item: Json = self._describe_body(record.body) if record.body else {"content_missing": record.content_missing}
        if record.user_budgets:
            item["user_budgets"] = list(map(list, record.user_budgets))
        if name := record.conversation_name:
            item["conversation"] = [name, qualified(name, record.key_name, record.end_user)]
        if record.findings:
            item["findings"] = [finding._asdict() for finding in record.findings]
        return item

    def _describe_body(self, body: Body) -> Json:
        layout = as_array_layout(body.fields, body.messages)
        ids = list(map(self._known.get, layout.pieces, map(self._new.get, layout.pieces)))
        item = layout._asdict() | {"pieces": as_array(ids), "rest": self._add_content(body.rest)}
        if body.earlier_turns is not None:
            item["earlier_turns"] = list(map(list, body.earlier_turns))
        return item


def _bytes_as_text(value: Any) -> Any:
    return rf"\x{value.hex()}" if type(value) is bytes else value
