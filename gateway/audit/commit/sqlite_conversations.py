"""Gives each new row its `conversation_id`, by the rules in gateway/audit/conversation.py."""

import sqlite3

from gateway.audit.conversation import qualified
from gateway.audit.record import Record
from gateway.core.jsonio import dumps

Sender = tuple[str | None, str | None]  # the key and the end user

_OWNER = """
    SELECT key_name, end_user FROM request WHERE id = ?1
    UNION ALL SELECT key_name, end_user FROM request WHERE conversation_id = ?1 AND conversation_id != id
    LIMIT 1
"""
_CONTINUED = """
    SELECT conversation_id FROM (
        SELECT
            seq, conversation_id, messages = CAST(?4 AS TEXT) AS has_same_history,
            (SELECT ?5 != '' AND instr(json, ?5) FROM reply WHERE reply.request = seq) IS TRUE AS is_quoted
        FROM request JOIN body ON body.request = seq
        WHERE last_piece = coalesce((SELECT id FROM piece WHERE sha256 = ?6), ?1)
            AND key_name IS ?2 AND end_user IS ?3
        ORDER BY seq DESC LIMIT 20
    )
    WHERE has_same_history OR is_quoted
    ORDER BY has_same_history DESC, is_quoted DESC, seq DESC LIMIT 1
"""


class Conversations:
    """For one transaction, whose own rows are not in the table yet."""

    def __init__(self, cursor: sqlite3.Cursor) -> None:
        self._cursor = cursor
        self._owners: dict[str, Sender] = {}

    def id_for(self, record: Record, message_ids: list[int]) -> str | None:
        sender = record.key_name, record.end_user
        if name := record.conversation_name:
            owner = self._owners.get(name) or self._owner_of(name)
            if owner is None and not self._owner_of(qualified(name, *sender)):
                owner = sender
            if owner:
                self._owners[name] = owner
            return name if owner == sender else qualified(name, *sender)
        if record.body is None or record.body.earlier_turns is None:
            return None
        for length, quote, marked_digest in record.body.earlier_turns:
            marked = marked_digest and bytes.fromhex(marked_digest)
            values = (message_ids[length - 1], *sender, dumps(message_ids[:length]), quote, marked)
            if found := self._cursor.execute(_CONTINUED, values).fetchall():
                return str(found[0][0])
        return record.id

    def _owner_of(self, conversation_id: str) -> Sender | None:
        owner: Sender | None = self._cursor.execute(_OWNER, (conversation_id,)).fetchone()
        return owner
