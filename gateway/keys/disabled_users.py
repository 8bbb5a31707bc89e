"""The end users who are refused under every key. The log has only a hash of each id, and the event not even that."""

from gateway.audit.events import add_event_now
from gateway.core.account import user_digest
from gateway.db.connection import Connection
from gateway.keys.people import end_sign_ins_of


def set_disabled(db: Connection, user: str, is_disabled: bool, by: str, node: str, seal_key: str | None) -> bool:
    """Says whether that is a change. Their sign-ins end, and do not come back when they are enabled."""
    if is_disabled:
        action, statement = "disable", "INSERT INTO disabled_user VALUES (:digest) ON CONFLICT DO NOTHING"
    else:
        action, statement = "enable", "DELETE FROM disabled_user WHERE digest = :digest"
    with db.transaction("keys"):
        if not db.execute(statement, digest=user_digest(user)):
            return False
        add_event_now(db, node, seal_key, "user", {"action": action, "by": by})
    end_sign_ins_of(db, user)  # at `enable` too, for one that began before the gateways had noticed
    return True
