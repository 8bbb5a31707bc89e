"""Which tools were called, and by whom."""

from gateway.audit.reading.filters import FAILURES, NULLABLE, Filters, condition
from gateway.core.jsonio import Json
from gateway.db.connection import Connection

BACKLOG_NOTICE = "Older requests do not all have their tool calls listed yet. A running gateway adds them."
_USE = f"""
    SELECT {{by}} AS owner, name, source, server, count(*) AS calls, max(started_at) AS last_at,
        count(*) FILTER (WHERE source = 'mcp' AND outcome = 'rejected') AS refused,
        count(*) FILTER (WHERE source = 'mcp' AND (outcome IN {FAILURES} OR finish_reason = 'tool_error')) AS failed
    FROM request JOIN tool_call ON tool_call.request = seq WHERE {{where}}
    GROUP BY 1, 2, 3, 4 ORDER BY calls DESC, name, source LIMIT :limit
"""


def tool_use(db: Connection, filters: Filters, by: str, limit: int) -> list[Json]:
    """For each key or team, as `owner`, and each tool. The most called come first."""
    where, values = condition(db, filters)
    return db.objects(_USE.format(by=NULLABLE[by], where=where), **values, limit=limit)


def backlog(db: Connection) -> int | None:
    """The newest request whose calls may be missing, since it is from before they were rows."""
    last: int | None = db.value("SELECT max(seq) FROM tool_call_backlog")
    return last
