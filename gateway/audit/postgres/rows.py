"""What several reads fetch about a list of requests. Summaries come in the order given."""

from gateway.audit.postgres.filters import LAST_UPSTREAM
from gateway.audit.postgres.session import Session
from gateway.audit.postgres.values import objects
from gateway.audit.store import COLUMNS, Summary
from gateway.core.jsonio import Json

_TOTALS = {
    "requests": "count(*)",
    "ok": "count(*) FILTER (WHERE outcome = 'ok')",
    "rejected": "count(*) FILTER (WHERE outcome = 'rejected')",
    "failed": "count(*) FILTER (WHERE outcome IN ('failed', 'truncated', 'interrupted'))",
    "prompt_tokens": "coalesce(sum(prompt_tokens), 0)::bigint",
    "completion_tokens": "coalesce(sum(completion_tokens), 0)::bigint",
    "cached_tokens": "coalesce(sum(cached_tokens), 0)::bigint",
    "cost": "round(sum(cost)::numeric, 12)::float8",
    "without_cost": "count(*) - count(cost)",
}
TOTALS = ", ".join(f"{sql} AS {name}" for name, sql in _TOTALS.items())
_COLUMNS = ", ".join(f"{LAST_UPSTREAM} AS upstream" if name == "upstream" else f"requests.{name}" for name in COLUMNS)
_SUMMARIES = f"""
    SELECT {_COLUMNS}, (
        SELECT left(CASE
            WHEN said ^@ '<system-reminder>' THEN split_part(said, '</system-reminder>', -1) ELSE said
        END, 200)
        FROM body
        CROSS JOIN generate_series(greatest(first_message, last_message - 1), last_message) AS at
        JOIN piece ON piece.id = pieces[at]
        CROSS JOIN without_nul(piece.json::json) AS message
        CROSS JOIN message_text(message) AS said
        WHERE body.request = seq
        ORDER BY at = last_message AND message ->> 'role' IS DISTINCT FROM 'system' DESC, at
        LIMIT 1
    ) AS preview
    FROM unnest($1::bigint[]) WITH ORDINALITY wanted (seq, place)
    JOIN request USING (seq)
    JOIN requests USING (id)
    ORDER BY place
"""
_IDS = "SELECT id FROM request WHERE seq = ANY ($1)"


async def summaries(session: Session, seqs: list[int]) -> list[Summary]:
    return objects(await session.fetch(_SUMMARIES, seqs))


async def attempts(session: Session, seqs: list[int]) -> list[Json]:
    return objects(await session.fetch(f"SELECT * FROM attempts WHERE request_id IN ({_IDS}) ORDER BY number", seqs))


async def findings(session: Session, seqs: list[int]) -> list[Json]:
    return objects(await session.fetch(f"SELECT * FROM findings WHERE request_id IN ({_IDS})", seqs))
