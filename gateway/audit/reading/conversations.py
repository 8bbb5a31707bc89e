"""Reads conversations. The `conversations` view groups the whole log, so nothing here uses it."""

from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from gateway.audit.layout import layouts, piece_sizes, piece_texts
from gateway.audit.ownership import EVERYTHING, Scope
from gateway.audit.reading.filters import Filters, condition, matching
from gateway.audit.reading.requests import Page, Summary, attempts_of, findings_of, seq_of, summaries
from gateway.audit.reading.usage import TOTALS, selection_of, with_rounded_cost
from gateway.core.jsonio import Json
from gateway.db.connection import LARGEST, ByEngine, Connection

# Its `id`, TOTALS, `started_at` and `last_at`; the `preview` of its first request, which `opening_id` names; and
# `_OF_LATEST` of its latest.
Conversation = Json

_OF_LATEST = ("key_name", "team", "end_user", "model", "upstream", "outcome")
_MESSAGE_BYTES = 64 * 2**20  # in one stretch of a conversation, which a serving gateway may be reading
_EARLIER_TURNS = 50  # enough to reach back over a subagent's work, to the turn that started it
_TOTALS = f"""
    SELECT conversation_id AS id, min(started_at) AS started_at, max(started_at) AS last_at,
        {selection_of(TOTALS)}
    FROM request NOT INDEXED WHERE seq IN :seqs GROUP BY 1
"""
_LATEST_OF_EACH = """
    SELECT seq, id, conversation_id FROM (
        SELECT seq, id, conversation_id FROM request NOT INDEXED
        WHERE seq < :before AND conversation_id >= '' AND {where}
    ) AS candidate
    WHERE (SELECT seq FROM request WHERE (seq <= :newest AND {where}) IS TRUE AND {is_later} LIMIT 1) IS NULL
    ORDER BY seq DESC LIMIT :limit
"""
# Each is worded for its engine's index. IS TRUE, above, keeps the filters from becoming joins or index conditions.
_IS_LATER = ByEngine(
    sqlite="conversation_id = candidate.conversation_id AND conversation_id != id AND seq > candidate.seq",
    postgres="""
        (conversation_id, seq) > (candidate.conversation_id, candidate.seq)
        AND conversation_id <= candidate.conversation_id ORDER BY conversation_id, seq
    """,
)


class StoredTurn(NamedTuple):
    request: Summary
    history: list[int] | None  # the messages that it sent, as keys of `Turns.messages`; None if they are not kept
    reply: str | None  # `response_json`
    attempts: list[Json]
    findings: list[Json]


class Turns(NamedTuple):
    """A stretch of a conversation as it is stored, oldest first. transcripts/conversation.py makes it readable."""

    conversation: Conversation
    first: int  # the number of the first of `listed`, from 1
    listed: list[StoredTurn]
    earlier: list[StoredTurn]  # some that came just before, to compare with
    messages: dict[int, str]  # the JSON of each distinct message, but for the largest where they are too much


def conversation_page(db: Connection, filters: Filters, limit: int, before: str | None = None) -> Page:
    """Each `Conversation` that has a request which passes the filters, by the latest such request.

    Its totals are those of all its requests in the scope, and `request_id` is that latest one's. Later pages keep the
    order that the first one had, since a conversation that goes on would move to a page that has been read.
    """
    last, newest = (LARGEST, LARGEST) if before is None else _read_cursor(before)
    with db.snapshot():
        where, values = condition(db, filters)
        query = _LATEST_OF_EACH.format(where=where, is_later=db.spell(_IS_LATER))
        found = db.rows(query, **values, before=last, newest=newest, limit=limit + 1)
        conversations = _conversations(db, [name for _, _, name in found[:limit]], filters.scope)
    listed = [conversations[name] | {"request_id": id} for _, id, name in found[:limit]]
    if len(found) <= limit:
        return Page(listed, None)
    return Page(listed, f"{found[limit - 1][0]}-{found[0][0] if before is None else newest}")


def _read_cursor(cursor: str) -> tuple[int, int]:
    """The `seq` at which the last page ended, and that at which the first began."""
    last, _, newest = cursor.partition("-")
    return seq_of(last), seq_of(newest) if newest else LARGEST


def conversation_turns(db: Connection, conversation_id: str, first: int, limit: int) -> Turns | None:
    """Its requests from number `first` on, counted from 1. None if there is no such conversation."""
    with db.snapshot(by_index=True):
        every = _seqs(db, conversation_id) if conversation_id else []
        if not every:
            return None
        start = min(max(first - 1, 0), len(every))
        earlier = min(start, _EARLIER_TURNS)
        seqs = every[start - earlier : start + limit]
        histories = {seq: layout.messages for seq, layout in layouts(db, seqs).items()}
        replies = dict(db.rows("SELECT request, json FROM reply WHERE request IN :seqs", seqs=seqs))
        attempts, findings = attempts_of(db, seqs), findings_of(db, seqs)
        read = [
            StoredTurn(request, histories.get(seq), replies.get(seq), attempts[request["id"]], findings[request["id"]])
            for seq, request in zip(seqs, summaries(db, seqs), strict=True)
        ]
        sizes = piece_sizes(db, sorted(set().union(*histories.values())))
        messages = piece_texts(db, _affordable(sizes))
        (conversation,) = _conversations(db, [conversation_id]).values()
        return Turns(conversation, max(first, 1), read[earlier:], read[:earlier], messages)


def turn_number(db: Connection, request_id: str) -> int | None:
    """A request's number in its conversation. None if it is in none."""
    query = "SELECT seq, conversation_id FROM request WHERE id = :id AND conversation_id IS NOT NULL"
    for seq, conversation_id in db.rows(query, id=request_id):
        return sum(other < seq for other in _seqs(db, conversation_id)) + 1
    return None


def first_turn_with(db: Connection, filters: Filters) -> int | None:
    """The number of the first request of `filters.conversation` that passes. Later ones resend what it said."""
    found = matching(db, filters)
    return _seqs(db, filters.conversation or "").index(found[0]) + 1 if found else None


def _seqs(db: Connection, conversation_id: str, scope: Scope = EVERYTHING) -> list[int]:
    where, values = condition(db, Filters(conversation=conversation_id, scope=scope))
    return db.numbers(f"SELECT seq FROM request WHERE {where}", **values)


def _conversations(db: Connection, ids: list[str], scope: Scope = EVERYTHING) -> dict[str, Conversation]:
    """By their ids. All are read together, since each query can be a round trip."""
    with db.snapshot(by_index=True):
        turns = [_seqs(db, id, scope) for id in ids]
        totals = {row["id"]: row for row in db.objects(_TOTALS, seqs=[seq for seqs in turns for seq in seqs])}
        early = [seq for seqs in turns for seq in seqs[:2]]
        with_tools = {seq for seq, layout in layouts(db, early).items() if "tools" in layout.fields}
        shown = sorted({*early, *(seqs[-1] for seqs in turns)})
        requests = dict(zip(shown, summaries(db, shown), strict=True))
    found = {}
    for seqs in turns:
        # Clients ask for a title before the answer, so the second request counts as first if only it is streamed or
        # has tools.
        first = requests[max(seqs[:2], key=lambda seq: (requests[seq]["stream"], seq in with_tools))]
        id, of_latest = first["conversation_id"], {name: requests[seqs[-1]][name] for name in _OF_LATEST}
        found[id] = {
            **with_rounded_cost(totals[id]),
            "preview": first["preview"],
            "opening_id": first["id"],
            **of_latest,
        }
    return found


def _affordable(sizes: dict[int, int]) -> list[int]:
    """The ids of the messages to load. The largest are left out first."""
    by_size = sorted(sizes.items(), key=itemgetter(1))
    totals = accumulate(size for _, size in by_size)
    return [id for (id, _), total in zip(by_size, totals, strict=True) if total <= _MESSAGE_BYTES]
