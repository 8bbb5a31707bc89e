"""Which events a receiver has yet to get. They go in order, each from whichever gateway claims it first."""

import hashlib
from typing import NamedTuple

from gateway.alerts.faults import shared_time
from gateway.alerts.messages import Alert
from gateway.audit.events import EVENT_ID
from gateway.audit.record import timestamp
from gateway.config.schema import Receiver
from gateway.core.jsonio import loads
from gateway.db.connection import Connection

_DAY = 86400  # after which an alert is given up
_CLAIM_SECONDS = 30  # longer than a sending. After it, its gateway is taken to have died

_NEXT = """
    SELECT {id}, at, node, event.kind, detail, coalesce(tries, 0), coalesce(due_at, 0) FROM event
    JOIN alert_subscription AS wanted ON wanted.receiver = :receiver AND wanted.kind = event.kind AND at >= since
    LEFT JOIN alert_delivery AS sent ON sent.receiver = :receiver AND sent.event = {id}
    WHERE event.kind IN :kinds AND at >= :oldest AND (sent.event IS NULL OR NOT is_done) ORDER BY at, 1 LIMIT 1
"""
_CLAIM = """
    INSERT INTO alert_delivery VALUES (:receiver, :event, 1, :due_at, false)
    ON CONFLICT (receiver, event) DO UPDATE SET tries = :tries + 1, due_at = :due_at
    WHERE alert_delivery.tries = :tries AND NOT alert_delivery.is_done
"""
_WAS_SENT_TODAY = """
    SELECT 1 FROM event JOIN alert_delivery AS sent ON sent.receiver = :receiver AND sent.event = {id}
    WHERE kind = :kind AND at >= :today AND detail = :detail AND is_done LIMIT 1
"""


class Claim(NamedTuple):
    event: int
    alert: Alert
    tries: int  # with this one


class Outbox:
    def __init__(self, receiver: Receiver) -> None:
        self._receiver = hashlib.sha256(f"{receiver.format} {receiver.url}".encode()).hexdigest()  # a URL is a secret
        self._kinds = list(receiver.events)
        self._since = timestamp()

    def subscribe(self, db: Connection) -> None:
        """A new receiver is not sent the past. Call it again and again, since a promoted replica may lack the rows."""
        known = db.rows("SELECT kind FROM alert_subscription WHERE receiver = :receiver", receiver=self._receiver)
        if missing := sorted(set(self._kinds) - {kind for (kind,) in known}):
            rows = [(self._receiver, kind, self._since) for kind in missing]
            with db.transaction("events"):
                db.insert("alert_subscription", rows, "ON CONFLICT DO NOTHING")

    def claim(self, db: Connection) -> Claim | None:
        """The oldest, unless it has to wait or another gateway has it."""
        id, receiver = f"event.{db.spell(EVENT_ID)}", self._receiver
        now = shared_time(db)
        while found := db.rows(_NEXT.format(id=id), receiver=receiver, kinds=self._kinds, oldest=timestamp(now - _DAY)):
            event, at, node, kind, detail, tries, due_at = found[0]
            if due_at > now:
                break
            with db.transaction("events"):
                if not db.execute(_CLAIM, receiver=receiver, event=event, tries=tries, due_at=now + _CLAIM_SECONDS):
                    break
            claim = Claim(event, Alert(kind, at, node, loads(detail)), tries + 1)
            # Users are not named, so a thousand who reach their budgets would give a thousand equal alerts.
            same = {"receiver": receiver, "kind": kind, "detail": detail, "today": f"{at[:10]} 00:00:00"}
            if not (claim.alert.detail.get("per_user") and db.rows(_WAS_SENT_TODAY.format(id=id), **same)):
                return claim
            self.settle(db, claim, retry_in=None)
        return None

    def settle(self, db: Connection, claim: Claim, retry_in: float | None) -> None:
        now = shared_time(db)
        update = (
            "UPDATE alert_delivery SET is_done = :done, due_at = :due WHERE receiver = :receiver AND event = :event"
        )
        with db.transaction("events"):
            db.execute(
                update, done=retry_in is None, due=now + (retry_in or 0), receiver=self._receiver, event=claim.event
            )
            db.execute("DELETE FROM alert_delivery WHERE due_at < :old", old=now - 2 * _DAY)
