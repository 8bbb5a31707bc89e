"""Runs an operator's own SQL, which may read anything and write nothing."""

import sqlite3

from gateway.core.errors import UserError

_READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
_DESCRIBING = ("table_info", "table_xinfo", "table_list", "index_list", "index_info", "integrity_check", "quick_check")
_SETTINGS = ("page_count", "page_size", "freelist_count", "user_version", "journal_mode")


def run_read_only(connection: sqlite3.Connection, query: str) -> sqlite3.Cursor:
    """A read-only connection is not enough: ATTACH and VACUUM INTO write other files, and PRAGMA can checkpoint."""
    was_refused = False

    def authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
        nonlocal was_refused
        if action == sqlite3.SQLITE_PRAGMA:
            name = (first or "").lower()
            is_allowed = name in _DESCRIBING or (name in _SETTINGS and second is None)
        else:
            # SQLite asks for this, and does not do it, when it first sets up a function such as json_each.
            is_allowed = action in _READING or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
        was_refused |= not is_allowed
        return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY

    connection.execute("PRAGMA query_only = ON")
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    connection.set_authorizer(authorize)
    try:
        cursor = connection.execute(query)
    except sqlite3.Error as error:
        if str(error) == "interrupted":
            raise
        if was_refused or "readonly" in str(error) or "because it is a view" in str(error):
            raise UserError("`gateway sql` is read-only. To delete, use `gateway prune` or `gateway erase`.") from None
        hint = ". `gateway sql --help` names the views." if "no such table" in str(error) else ""
        raise UserError(f"The query failed: {error}{hint}") from None
    if cursor.description is None:
        raise UserError("That is not a query. Try: SELECT * FROM requests LIMIT 5")
    return cursor
