"""When each key was last used, and what it has spent."""

from gateway.audit.postgres.session import Session
from gateway.audit.postgres.values import as_timestamp, moment
from gateway.audit.record import timestamp
from gateway.audit.store import KeyActivity

# The recursion hops through the index from one key to the next, so it reads two entries for each.
_ACTIVITY = """
    WITH RECURSIVE used (name) AS (
        SELECT min(key_name) FROM request WHERE status IS DISTINCT FROM 401
        UNION ALL
        SELECT (SELECT min(key_name) FROM request WHERE status IS DISTINCT FROM 401 AND key_name > name)
        FROM used WHERE name IS NOT NULL
    ), facts (name, at, day, cost) AS (
        SELECT name, NULL::timestamptz, day, cost FROM spend
        WHERE owner = 'key' AND user_digest = '' AND day >= $2
        UNION ALL
        SELECT key_name, at, NULL, NULL FROM key_use
        UNION ALL
        SELECT name, (SELECT max(started_at) FROM request WHERE status IS DISTINCT FROM 401 AND key_name = name),
            NULL, NULL
        FROM used WHERE name IS NOT NULL
    )
    SELECT name, max(at), coalesce(sum(cost) FILTER (WHERE day = $1), 0), coalesce(sum(cost), 0) FROM facts GROUP BY 1
"""


async def key_activity(session: Session) -> dict[str, KeyActivity]:
    today = moment(timestamp()).date()
    rows = await session.fetch(_ACTIVITY, today, today.replace(day=1))
    return {name: KeyActivity(at and as_timestamp(at), day, month) for name, at, day, month in rows}
