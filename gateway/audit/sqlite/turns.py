"""Reads conversations. The `conversations` view groups the whole log, so nothing here uses it."""

from gateway.audit.readers import RECENT_REQUESTS, affordable, conversation_of, stored_turns, stretch
from gateway.audit.sqlite import rows
from gateway.audit.sqlite.connection import Connection, fetch_objects, snapshot
from gateway.audit.sqlite.filters import condition, matching
from gateway.audit.store import Conversation, Filters, Page, Turns
from gateway.core.jsonio import loads

_LARGEST = 2**63 - 1
# The index leaves out the request that opens a conversation, which is never the later of two.
_LATEST_OF_EACH = """
    SELECT seq, id, conversation_id FROM (
        SELECT seq, id, conversation_id FROM request NOT INDEXED
        WHERE seq < :before AND conversation_id IS NOT NULL AND {where}
    ) AS candidate
    WHERE NOT EXISTS (
        SELECT 1 FROM request
        WHERE conversation_id = candidate.conversation_id AND conversation_id != id AND seq > candidate.seq AND {where}
    )
    ORDER BY seq DESC LIMIT :limit
"""
_OPENING = """
    SELECT seq FROM (SELECT seq, stream FROM request WHERE {where} ORDER BY seq LIMIT 2) AS early
    LEFT JOIN body ON body.request = early.seq
    ORDER BY stream DESC, json_type(body.fields, '$.tools') IS NULL, seq LIMIT 1
"""
_CONTENTS = f"""
    SELECT (SELECT messages FROM body WHERE body.request = seq), (SELECT json FROM reply WHERE reply.request = seq)
    FROM {rows.WANTED}
"""
_PIECES = "json_each(?) AS wanted CROSS JOIN piece ON piece.id = wanted.value"
_SIZES = f"SELECT piece.id, length(CAST(piece.json AS BLOB)) FROM {_PIECES}"
_MESSAGES = f"SELECT piece.id, piece.json FROM {_PIECES}"
_RECENT_USERS = """
    SELECT end_user FROM (SELECT seq, end_user FROM request ORDER BY seq DESC LIMIT ?)
    WHERE end_user IS NOT NULL GROUP BY end_user ORDER BY max(seq) DESC LIMIT ?
"""


async def conversations(connection: Connection, filters: Filters, limit: int, before: int | None) -> Page:
    async with snapshot(connection):
        where, values = await condition(connection, filters)
        bounds = {"before": _LARGEST if before is None else before, "limit": limit + 1}
        found = await connection.fetch(_LATEST_OF_EACH.format(where=where), values | bounds)
        listed = [await _conversation(connection, name) | {"request_id": id} for _, id, name in found[:limit]]
    return Page(listed, str(found[limit - 1]["seq"]) if len(found) > limit else None)


async def turns(connection: Connection, conversation_id: str, first: int, limit: int) -> Turns | None:
    async with snapshot(connection):
        every = await matching(connection, Filters(conversation=conversation_id)) if conversation_id else []
        if not every:
            return None
        seqs, earlier = stretch(every, first, limit)
        stored = await connection.fetch(_CONTENTS, rows.listed(seqs))
        contents = await connection.compute(lambda: [(ids and loads(ids), reply) for ids, reply in stored])
        distinct = await connection.compute(lambda: sorted({id for ids, _ in contents for id in ids or ()}))
        sizes = await connection.fetch(_SIZES, rows.listed(distinct))
        loaded = await connection.compute(lambda: affordable((id, size) for id, size in sizes))
        pieces = await connection.fetch(_MESSAGES, rows.listed(loaded))
        messages = {piece["id"]: piece["json"] for piece in pieces}
        read = stored_turns(
            await rows.summaries(connection, seqs),
            contents,
            await rows.attempts(connection, seqs),
            await rows.findings(connection, seqs),
        )
        conversation = await _conversation(connection, conversation_id)
    return Turns(conversation, max(first, 1), read[earlier:], read[:earlier], messages)


async def turn_number(connection: Connection, request_id: str) -> int | None:
    query = "SELECT seq, conversation_id FROM request WHERE id = ? AND conversation_id IS NOT NULL"
    for seq, conversation_id in await connection.fetch(query, (request_id,)):
        return len(await matching(connection, Filters(conversation=conversation_id), before=seq)) + 1
    return None


async def recent_users(connection: Connection, limit: int) -> list[str]:
    return [name for (name,) in await connection.fetch(_RECENT_USERS, (RECENT_REQUESTS, limit))]


async def _conversation(connection: Connection, conversation_id: str) -> Conversation:
    where, values = await condition(connection, Filters(conversation=conversation_id))
    opening = _OPENING.format(where=where)
    span = f"min(started_at) AS started_at, max(started_at) AS last_at, ({opening}) AS first, max(seq) AS latest"
    (totals,) = await fetch_objects(connection, f"SELECT {span}, {rows.TOTALS} FROM request WHERE {where}", values)
    first, latest = await rows.summaries(connection, [totals.pop("first"), totals.pop("latest")])
    return conversation_of(totals, first, latest)
