"""When each key was last used, and what it has spent.

No request writes its key's last use. Upkeep notes it now and then, and a reader adds the requests that came since.
"""

from typing import TYPE_CHECKING

from gateway.audit.record import timestamp
from gateway.audit.sqlite.connection import Connection
from gateway.audit.store import KeyActivity

if TYPE_CHECKING:
    from gateway.audit.sqlite.deletion import Deleter

_UNNOTED = """
    SELECT key_name, max(started_at) AS at FROM request
    WHERE seq > (SELECT seq FROM key_use_noted) AND key_name IS NOT NULL AND status IS NOT 401 GROUP BY 1
"""
_ACTIVITY = f"""
    SELECT key_name, max(at), total(cost) FILTER (WHERE day = :today), total(cost) FROM (
        SELECT key_name, at, NULL AS day, NULL AS cost FROM key_use
        UNION ALL SELECT key_name, at, NULL, NULL FROM ({_UNNOTED})
        UNION ALL SELECT key_name, NULL, day, cost FROM spend WHERE day >= substr(:today, 1, 7)
    ) GROUP BY 1
"""
_NOTE = "INSERT INTO key_use VALUES (?, ?) ON CONFLICT DO UPDATE SET at = max(at, excluded.at)"


async def key_activity(connection: Connection) -> dict[str, KeyActivity]:
    rows = await connection.fetch(_ACTIVITY, {"today": timestamp()[:10]})
    return {name: KeyActivity(*activity) for name, *activity in rows}


def note_key_use(deleter: "Deleter", min_requests: int = 1) -> None:
    """Does nothing until that many requests have come since the last time."""
    newest = deleter.value("SELECT coalesce(max(seq), 0) FROM request")
    if newest - deleter.value("SELECT seq FROM key_use_noted") < min_requests:
        return
    uses = deleter.connection.execute(_UNNOTED).fetchall()
    with deleter.transaction():
        deleter.connection.executemany(_NOTE, uses)
        deleter.connection.execute("UPDATE key_use_noted SET seq = max(seq, ?)", (newest,))
