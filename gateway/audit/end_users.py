"""Who a request's end user is, and which rows are theirs."""

import re
from hashlib import sha256

from gateway.audit.record import LABEL_LENGTH
from gateway.core.jsonio import Json
from gateway.db.connection import ByEngine, Connection

USER_FIELDS = frozenset(("user", "metadata", "safety_identifier"))

# Claude Code's id names a device, perhaps an account, and a session. The second form is that of before 2.1.78.
_CLAUDE_CODE_DEVICE = re.compile(r'^\{.*"device_id": ?"([^"]+)"|^user_([0-9a-f]+)_account_[0-9a-f-]*_session_')
_CLAUDE_CODE_ACCOUNT = re.compile(r'"account_uuid": ?"([^"]+)"|_account_([0-9a-f-]+)_session_')
_SHORTENED = re.compile(f".{{{LABEL_LENGTH}}}~[0-9a-f]{{16}}", re.DOTALL)
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")

# Up to 0.2.0, the log kept Claude Code's whole id and only the start of a long one, and had a number only in the body.
# A sealed row cannot be corrected.
_IN_CLAUDE_CODE_ID = """strpos(end_user, :user) > 0 AND (
    strpos(replace(end_user, ' ', ''), '"device_id":"' || :user || '"') > 0
    OR strpos(replace(end_user, ' ', ''), '"account_uuid":"' || :user || '"') > 0
    OR strpos(end_user, 'user_' || :user || '_account_') = 1
    OR strpos(end_user, '_account_' || :user || '_session_') > 0
)"""
_IN_BODY = "end_user IS NULL AND (SELECT {} FROM body WHERE body.request = seq AND strpos(rest, :user) > 0) = :user"
_NUMBER_IN_BODY = ByEngine(
    sqlite=_IN_BODY.format(
        """CAST(coalesce(
            json_extract(rest, '$.user'), json_extract(rest, '$.metadata.user_id'),
            json_extract(rest, '$.safety_identifier')
        ) AS TEXT)"""
    ),
    postgres=_IN_BODY.format(
        """coalesce(
            without_nul(CAST(rest AS json)) ->> 'user', without_nul(CAST(rest AS json)) -> 'metadata' ->> 'user_id',
            without_nul(CAST(rest AS json)) ->> 'safety_identifier'
        )"""
    ),
)


def as_end_user(given: str) -> str:
    """An id as the log keeps it. Of Claude Code's, that is the account, or without a sign-in the device."""
    start = given[:LABEL_LENGTH]
    if device := _CLAUDE_CODE_DEVICE.match(start):
        stable = _CLAUDE_CODE_ACCOUNT.search(start) or device
        return stable[1] or stable[2]
    if len(given) <= LABEL_LENGTH or _SHORTENED.fullmatch(given):
        return given
    return f"{start}~{sha256(given.encode(errors='replace')).hexdigest()[:16]}"


def end_user_in(sent: Json) -> str | None:
    metadata = sent.get("metadata")
    user_id = metadata.get("user_id") if type(metadata) is dict else None
    for given in (sent.get("user"), user_id, sent.get("safety_identifier")):
        if type(given) in (str, int, float) and given != "":
            return as_end_user(str(given))
    return None


def sent_by(db: Connection, end_user: str) -> str:
    """SQL that holds for a `request` of this end user, who is given to it as the value `user`."""
    in_older_rows = _NUMBER_IN_BODY if _NUMBER.fullmatch(end_user) else _IN_CLAUDE_CODE_ID
    return f"(end_user IN (:user, substr(:user, 1, {LABEL_LENGTH})) OR {db.spell(in_older_rows)})"


def requests_by_key(db: Connection, end_user: str) -> list[Json]:
    """How much the log has of them, under each key."""
    query = f"""
        SELECT key_name AS key, count(*) AS requests, min(started_at) AS first, max(started_at) AS last,
            count((SELECT 1 FROM body WHERE body.request = seq)) AS with_content, sum(cost) AS cost
        FROM request WHERE {sent_by(db, end_user)} GROUP BY 1 ORDER BY 3
    """
    return db.objects(query, user=end_user)


def disabled_digests(db: Connection) -> frozenset[str]:
    """Of those who are refused under every key, as `user_digest` gives them."""
    return frozenset(digest for (digest,) in db.rows("SELECT digest FROM disabled_user"))
