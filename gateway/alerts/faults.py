"""Turns what gateways keep seeing into one event when it begins, and one when it is over.

A fault is over once no gateway has seen it for a while, its *calm*. One that comes back soon needs a longer calm.
"""

import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gateway.audit.events import EVENT_ID, add_event_now
from gateway.core.jsonio import Json, dumps, loads
from gateway.db.connection import Connection

UPSTREAM_DOWN_EVENT = "upstream_down"
UPSTREAM_UP_EVENT = "upstream_up"
SPILL_EVENT = "spill"
NODE_LOST_EVENT = "node_lost"
GUARD_EVENT = "guard"
KEY_EXPIRING_EVENT = "key_expiring"

_HOUR, _DAY = 3600, 86400
CALM_SECONDS = 15
EXPIRY_NOTICE_SECONDS = 7 * _DAY
_LONGER_CALMS = {SPILL_EVENT: 60, GUARD_EVENT: 900, KEY_EXPIRING_EVENT: EXPIRY_NOTICE_SECONDS + _DAY}
_FLAPPING_FACTOR = 8
_ENDINGS = {UPSTREAM_DOWN_EVENT: UPSTREAM_UP_EVENT, SPILL_EVENT: SPILL_EVENT, NODE_LOST_EVENT: NODE_LOST_EVENT}

_IS_IT = "kind = :kind AND subject = :subject"
_BEGIN = """
    INSERT INTO fault VALUES (:kind, :subject, :detail, :now, :calm, NULL)
    ON CONFLICT (kind, subject) DO UPDATE SET detail = :detail, seen_at = :now, calm_seconds = :calm, ended_at = NULL
    WHERE fault.ended_at IS NOT NULL
"""
_IS_CALM = "ended_at IS NULL AND seen_at + calm_seconds < :now"
_IS_FORGOTTEN = f"coalesce(ended_at, seen_at + calm_seconds) + {_DAY} < :now"


class Fault(NamedTuple):
    kind: str
    subject: str


def calm_for(kind: str, last_calm: float, seconds_since_last: float) -> float:
    """For a fault that begins, and may have ended before."""
    usual = _LONGER_CALMS.get(kind, CALM_SECONDS)
    return usual if seconds_since_last > _HOUR else max(usual, min(last_calm * _FLAPPING_FACTOR, _HOUR))


def shared_time(db: Connection) -> float:
    """In seconds since the epoch, by a clock on which the gateways agree."""
    return float(db.value("SELECT date_part('epoch', now())")) if db.engine == "postgres" else time.time()


def predecessor_lost(db: Connection) -> dict[Fault, Json]:
    """On SQLite, before this gateway's `start`: nobody was there to see the last one die."""
    latest = f"SELECT kind, node FROM event WHERE kind IN ('start', 'stop') ORDER BY {db.spell(EVENT_ID)} DESC LIMIT 1"
    lost = [node for kind, node in db.rows(latest) if kind == "start" and len(db.living_runs()) == 1]
    return {Fault(NODE_LOST_EVENT, node): {"node": node} for node in lost}


class Faults(NamedTuple):
    """Each change names the state that it starts from, so that only one gateway makes it."""

    db: Connection
    node: str
    seal_key: str | None
    now: float

    def note(self, seen: Mapping[Fault, Json]) -> None:
        """Each is given with the detail of its event."""
        db, now = self.db, self.now
        for fault, detail in seen.items():
            values = fault._asdict() | {"now": now}
            known = db.rows(f"SELECT seen_at, calm_seconds, ended_at FROM fault WHERE {_IS_IT}", **values)
            seen_at, calm, ended_at = known[0] if known else (0, 0, 0)
            if ended_at is not None:
                calm = calm_for(fault.kind, calm, now - ended_at)
                with db.transaction("events"):
                    if db.execute(_BEGIN, **values, calm=calm, detail=dumps(detail).decode()):
                        self._add_event(fault.kind, detail)
            elif now - seen_at > calm / 5:
                with db.transaction("events"):
                    db.execute(f"UPDATE fault SET seen_at = :now WHERE {_IS_IT}", **values)

    def end_calm(self, well: Collection[Fault]) -> None:
        """An end is announced only for what this gateway knows to be `well`, and not for what it does not know."""
        db, now = self.db, self.now
        for kind, subject, detail in db.rows(f"SELECT kind, subject, detail FROM fault WHERE {_IS_CALM}", now=now):
            if kind not in _ENDINGS or Fault(kind, subject) in well:
                end = f"UPDATE fault SET ended_at = :now WHERE {_IS_IT} AND {_IS_CALM}"
                with db.transaction("events"):
                    if db.execute(end, kind=kind, subject=subject, now=now) and kind in _ENDINGS:
                        self._add_event(_ENDINGS[kind], loads(detail) | {"over": True})
        if db.rows(f"SELECT 1 FROM fault WHERE {_IS_FORGOTTEN} LIMIT 1", now=now):
            with db.transaction("events"):
                db.execute(f"DELETE FROM fault WHERE {_IS_FORGOTTEN}", now=now)

    def _add_event(self, kind: str, detail: Json) -> None:
        add_event_now(self.db, self.node, self.seal_key, kind, detail)
