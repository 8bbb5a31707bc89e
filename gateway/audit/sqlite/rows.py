"""What several reads fetch about a list of requests. Summaries come in the order given."""

from gateway.audit.sqlite.connection import Connection, fetch_objects
from gateway.audit.sqlite.filters import LAST_UPSTREAM
from gateway.audit.store import COLUMNS, Summary
from gateway.core.jsonio import Json, dumps

_TOTALS = {
    "requests": "count(*)",
    "ok": "count(*) FILTER (WHERE outcome = 'ok')",
    "rejected": "count(*) FILTER (WHERE outcome = 'rejected')",
    "failed": "count(*) FILTER (WHERE outcome IN ('failed', 'truncated', 'interrupted'))",
    "prompt_tokens": "coalesce(sum(prompt_tokens), 0)",
    "completion_tokens": "coalesce(sum(completion_tokens), 0)",
    "cached_tokens": "coalesce(sum(cached_tokens), 0)",
    "cost": "round(sum(cost), 12)",
    "without_cost": "count(*) - count(cost)",
}
TOTALS = ", ".join(f"{sql} AS {name}" for name, sql in _TOTALS.items())
_COLUMNS = ", ".join(f"{LAST_UPSTREAM} AS upstream" if name == "upstream" else f"requests.{name}" for name in COLUMNS)
_SUMMARIES = rf"""
    SELECT {_COLUMNS}, (
        SELECT substr(CASE
            WHEN json_type(json) = 'text' THEN json_extract(json, '$')
            WHEN json_type(json, '$.content') = 'array' THEN (
                SELECT part.atom FROM json_tree(piece.json, '$.content') AS part WHERE part.key = 'text'
            )
            WHEN json_extract(json, '$.content') GLOB '<system-reminder>*' THEN json_extract(
                -- SQLite cannot split a string, but it can read one as a JSON list.
                '[' || replace(json_quote(json_extract(json, '$.content')), '</system-reminder>', '","') || ']',
                '$[#-1]'
            )
            ELSE json_extract(json, '$.content')
        END, 1, 200)
        FROM (
            -- As in the views: SQLite's JSON functions would end the text at a NUL. GLOB spares copying an image.
            SELECT iif(json GLOB '*\u0000*', replace(replace(json, '\\', '\u005c'), '\u0000', '\u2400'), json) json
            FROM body JOIN piece ON piece.id = coalesce((
                SELECT json_extract(body.messages, '$[#-2]') FROM piece AS final
                WHERE final.id = json_extract(body.messages, '$[#-1]') AND json_extract(final.json, '$.role') = 'system'
            ), json_extract(body.messages, '$[#-1]'))
            WHERE body.request = seq
        ) AS piece
    ) AS preview
    FROM json_each(?) AS wanted
    CROSS JOIN request ON seq = wanted.value
    CROSS JOIN requests ON requests.id = request.id
"""
WANTED = "json_each(?) AS wanted CROSS JOIN request ON seq = wanted.value"


async def summaries(connection: Connection, seqs: list[int]) -> list[Summary]:
    return await fetch_objects(connection, _SUMMARIES, listed(seqs))


async def attempts(connection: Connection, seqs: list[int]) -> list[Json]:
    query = f"SELECT * FROM attempts WHERE request_id IN (SELECT request.id FROM {WANTED}) ORDER BY number"
    return await fetch_objects(connection, query, listed(seqs))


async def findings(connection: Connection, seqs: list[int]) -> list[Json]:
    query = f"SELECT * FROM findings WHERE request_id IN (SELECT request.id FROM {WANTED})"
    return await fetch_objects(connection, query, listed(seqs))


def listed(numbers: list[int]) -> tuple[str]:
    """The values of a query that has `json_each(?)`."""
    return (dumps(numbers).decode(),)
