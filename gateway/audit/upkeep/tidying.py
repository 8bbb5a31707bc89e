"""What is due now and then, whatever the settings."""

from gateway.audit.record import timestamp
from gateway.audit.spend import USER_SPEND, first_counted_day
from gateway.db.connection import ByEngine, Connection

_ROWS_PER_TRANSACTION = 1000
_UNNOTED_REQUESTS = 20_000  # few enough to read whenever the keys are listed
_ROW_ID = ByEngine(sqlite="rowid", postgres="ctid")

# No request writes its key's last use. That is noted here and by retention, and a reader adds the requests since.
NOTE_KEY_USE = """
    INSERT INTO key_use SELECT key_name, max(started_at) FROM request
    WHERE {} AND key_name IS NOT NULL AND coalesce(status, 0) <> 401 GROUP BY 1
    ON CONFLICT (key_name) DO UPDATE SET at = greatest(key_use.at, excluded.at)
"""


def tidy(db: Connection) -> None:
    _delete_users_past_spend(db)
    if db.rows("SELECT 1 FROM sign_in WHERE ends_at < :now LIMIT 1", now=timestamp()):
        with db.transaction("keys"):
            db.execute("DELETE FROM sign_in WHERE ends_at < :now", now=timestamp())
    if db.engine == "sqlite":  # PostgreSQL has an index for it
        _note_key_use(db)


def _delete_users_past_spend(db: Connection) -> None:
    (table, user), row = USER_SPEND[db.engine], db.spell(_ROW_ID)
    past = f"SELECT {row} FROM {table} WHERE {user} <> '' AND day < :first LIMIT {_ROWS_PER_TRANSACTION}"
    while db.value(f"SELECT EXISTS ({past})", first=first_counted_day()):
        with db.transaction():
            db.execute(f"DELETE FROM {table} WHERE {row} IN ({past})", first=first_counted_day())


def _note_key_use(db: Connection) -> None:
    while db.value("SELECT (SELECT max(seq) FROM request) - seq >= :due FROM key_use_noted", due=_UNNOTED_REQUESTS):
        with db.transaction():
            noted = db.value("SELECT seq FROM key_use_noted")
            last = min(noted + _UNNOTED_REQUESTS, db.value("SELECT max(seq) FROM request"))
            db.execute(NOTE_KEY_USE.format("seq > :noted AND seq <= :last"), noted=noted, last=last)
            db.execute("UPDATE key_use_noted SET seq = :last", last=last)
