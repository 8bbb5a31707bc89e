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
_CONTINUED = r"""
    SELECT min(conversation_id), count(DISTINCT conversation_id) FROM (
        SELECT
            conversation_id, messages = CAST(?4 AS TEXT) AS has_same_history,
            (
                SELECT ?5 != '' AND instr(replace(replace(json, '\n', ''), ' ', ''), ?5)
                FROM reply WHERE reply.request = seq
            ) IS TRUE AS is_quoted
        FROM request JOIN body ON body.request = seq
        WHERE last_piece = coalesce((SELECT id FROM piece WHERE sha256 = ?6), ?1)
            AND key_name IS ?2 AND end_user IS ?3
        ORDER BY seq DESC LIMIT 20
    )
    WHERE is_quoted OR has_same_history AND ?7
    GROUP BY is_quoted, has_same_history ORDER BY is_quoted DESC, has_same_history DESC LIMIT 1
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
        for length, quote, marked_digest, follows_answer in record.body.earlier_turns:
            marked = marked_digest and bytes.fromhex(marked_digest)
            values = (message_ids[length - 1], *sender, dumps(message_ids[:length]), quote, marked, follows_answer)
            for conversation_id, equally_likely in self._cursor.execute(_CONTINUED, values).fetchall():
                if equally_likely == 1:
                    return str(conversation_id)
        return record.id

    def _owner_of(self, conversation_id: str) -> Sender | None:
        owner: Sender | None = self._cursor.execute(_OWNER, (conversation_id,)).fetchone()
        return owner
