"""Times as people type them into a filter."""

import re
import time
from datetime import UTC, datetime

from gateway.audit.record import timestamp
from gateway.core.errors import UserError

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def parse_time(text: str) -> str:
    """The log's form of an age (`90m`, `24h`, `7d`), of `today`, or of an ISO time, which is UTC unless it says."""
    text = text.strip()
    if age := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])", text):
        return timestamp(max(0, time.time() - float(age[1]) * _SECONDS[age[2]]))
    if text in ("today", "yesterday"):
        return timestamp((time.time() // 86400 - (text == "yesterday")) * 86400)
    try:
        moment = datetime.fromisoformat(text)
        moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        raise UserError(f"{text!r} is not a time. Try 30m, 24h, 7d, today, 2026-01-31 or '2026-01-31 14:05'.") from None
    return moment.isoformat(" ", "microseconds")
