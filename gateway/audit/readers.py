"""What the readers of every store share."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from operator import itemgetter

from gateway.audit.store import LATEST, Conversation, Detail, InvalidCursor, StoredTurn, Summary
from gateway.core.jsonio import Json, loads_or_none

RECENT_REQUESTS = 50_000  # in which `recent_users` looks
_MESSAGE_BYTES = 64 * 2**20  # in one stretch of a conversation, which a serving gateway may be reading
_EARLIER_TURNS = 50  # enough to reach back over a subagent's work, to the turn that started it


def seq_of(cursor: str) -> int:
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise InvalidCursor("a whole number")
    return int(cursor)


def parsed_detail(request: Json, messages: list[Json], attempts: list[Json], findings: list[Json]) -> Detail:
    for message in messages:
        message["json"] = loads_or_none(message["json"])
    return Detail(request, messages, loads_or_none(request["response_json"] or "null"), attempts, findings)


def conversation_of(totals: Json, first: Summary, latest: Summary) -> Conversation:
    of_latest = {name: latest[name] for name in LATEST}
    return {"id": first["conversation_id"], **totals, "preview": first["preview"], **of_latest}


def stretch(seqs: list[int], first: int, limit: int) -> tuple[list[int], int]:
    """The turns that must be read to list these, and how many of them come before the first."""
    start = min(max(first - 1, 0), len(seqs))
    earlier = min(start, _EARLIER_TURNS)
    return seqs[start - earlier : start + limit], earlier


def affordable(sizes: Iterable[tuple[int, int]]) -> list[int]:
    """Of messages' ids and sizes, the ids of those to load. The largest are left out first."""
    by_size = sorted(sizes, key=itemgetter(1))
    totals = accumulate(size for _, size in by_size)
    return [id for (id, _), total in zip(by_size, totals, strict=True) if total <= _MESSAGE_BYTES]


def stored_turns(
    requests: list[Summary],
    contents: list[tuple[list[int] | None, str | None]],
    attempts: list[Json],
    findings: list[Json],
) -> list[StoredTurn]:
    attempts_of, findings_of = by_request(attempts), by_request(findings)
    return [
        StoredTurn(request, history, reply, attempts_of[request["id"]], findings_of[request["id"]])
        for request, (history, reply) in zip(requests, contents, strict=True)
    ]


def by_request(rows: list[Json]) -> dict[str, list[Json]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["request_id"]].append(row)
    return grouped
