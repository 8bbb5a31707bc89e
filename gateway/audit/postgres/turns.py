"""Reads conversations. The `conversations` view groups the whole log, so nothing here uses it."""

from gateway.audit.postgres import rows
from gateway.audit.postgres.filters import Parameters, condition
from gateway.audit.postgres.session import Session, snapshot
from gateway.audit.postgres.values import objects, storable
from gateway.audit.readers import RECENT_REQUESTS, affordable, conversation_of, stored_turns, stretch
from gateway.audit.store import Conversation, Filters, Page, Turns

_LARGEST = 2**63 - 1
# The planner has no statistics of `conversation_id`. Told that it is equal, it would look for a later turn by `seq`.
# IS TRUE keeps the filters from becoming joins or index conditions, which would be run whole for each candidate.
_LATEST_OF_EACH = """
    SELECT seq, id, conversation_id FROM (
        SELECT seq, id, conversation_id FROM request WHERE seq < $1 AND conversation_id >= '' AND {where}
    ) AS candidate
    WHERE (
        SELECT seq FROM request
        WHERE (conversation_id, seq) > (candidate.conversation_id, candidate.seq)
            AND conversation_id <= candidate.conversation_id AND ({where}) IS TRUE
        ORDER BY conversation_id, seq LIMIT 1
    ) IS NULL
    ORDER BY seq DESC LIMIT $2
"""
_OPENING = """
    SELECT seq FROM (SELECT seq, stream FROM request WHERE conversation_id = name ORDER BY seq LIMIT 2) AS early
    LEFT JOIN body ON body.request = early.seq
    ORDER BY stream DESC, (body.fields @> '[["tools"]]') IS NOT TRUE, seq LIMIT 1
"""
_TOTALS = f"""
    SELECT totals.* FROM unnest($1::text[]) WITH ORDINALITY wanted (name, place), LATERAL (
        SELECT
            min(started_at) AS started_at, max(started_at) AS last_at, ({_OPENING}) AS first, max(seq) AS latest,
            {rows.TOTALS}
        FROM request WHERE conversation_id = name
    ) AS totals
    ORDER BY place
"""
_EVERY_TURN = "SELECT array_agg(seq) FROM request WHERE conversation_id = $1"
_CONTENTS = """
    SELECT
        (SELECT pieces[first_message:last_message] FROM body WHERE body.request = seq),
        (SELECT json FROM reply WHERE reply.request = seq)
    FROM unnest($1::bigint[]) WITH ORDINALITY wanted (seq, place) ORDER BY place
"""
_TURN_NUMBER = """
    SELECT (SELECT count(*) FILTER (WHERE seq <= turn.seq) FROM request WHERE conversation_id = turn.conversation_id)
    FROM request AS turn WHERE id = $1 AND conversation_id IS NOT NULL
"""
_RECENT_USERS = """
    SELECT end_user FROM (SELECT seq, end_user FROM request ORDER BY seq DESC LIMIT $1) AS recent
    WHERE end_user IS NOT NULL GROUP BY end_user ORDER BY max(seq) DESC LIMIT $2
"""


async def conversations(session: Session, filters: Filters, limit: int, before: int | None) -> Page:
    async with snapshot(session):
        parameters = Parameters([_LARGEST if before is None else before, limit + 1])
        where = await condition(session, filters, parameters)
        found = await session.fetch(_LATEST_OF_EACH.format(where=where), *parameters)
        totals = await _conversations(session, [row["conversation_id"] for row in found[:limit]])
    listed = [each | {"request_id": row["id"]} for each, row in zip(totals, found[:limit], strict=True)]
    return Page(listed, str(found[limit - 1]["seq"]) if len(found) > limit else None)


async def turns(session: Session, conversation_id: str, first: int, limit: int) -> Turns | None:
    conversation_id = storable(conversation_id)
    async with snapshot(session):
        ((every,),) = await session.fetch(_EVERY_TURN, conversation_id)
        if not every:
            return None
        seqs, earlier = stretch(sorted(every), first, limit)
        contents = [(ids, reply) for ids, reply in await session.fetch(_CONTENTS, seqs)]
        distinct = await session.compute(lambda: sorted({id for ids, _ in contents for id in ids or ()}))
        sizes = await session.fetch("SELECT id, octet_length(json) FROM piece WHERE id = ANY ($1)", distinct)
        loaded = await session.compute(lambda: affordable((id, size) for id, size in sizes))
        pieces = await session.fetch("SELECT id, json FROM piece WHERE id = ANY ($1)", loaded)
        messages = {piece["id"]: piece["json"] for piece in pieces}
        read = stored_turns(
            await rows.summaries(session, seqs),
            contents,
            await rows.attempts(session, seqs),
            await rows.findings(session, seqs),
        )
        (conversation,) = await _conversations(session, [conversation_id])
    return Turns(conversation, max(first, 1), read[earlier:], read[:earlier], messages)


async def turn_number(session: Session, request_id: str) -> int | None:
    found = await session.fetch(_TURN_NUMBER, storable(request_id))
    return found[0][0] if found else None


async def recent_users(session: Session, limit: int) -> list[str]:
    return [name for (name,) in await session.fetch(_RECENT_USERS, RECENT_REQUESTS, limit)]


async def _conversations(session: Session, ids: list[str]) -> list[Conversation]:
    totals = objects(await session.fetch(_TOTALS, ids))
    firsts = await rows.summaries(session, [row.pop("first") for row in totals])
    latests = await rows.summaries(session, [row.pop("latest") for row in totals])
    return list(map(conversation_of, totals, firsts, latests))
