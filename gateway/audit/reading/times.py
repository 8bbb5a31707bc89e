"""Times as people type them into a filter."""

import re
import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from datetime import time as clock_time

from gateway.audit.record import timestamp
from gateway.core.errors import UserError

_DAY = 86400
_UNITS = {
    name: seconds
    for names, seconds in {
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": _DAY,
        "w wk wks week weeks": 7 * _DAY,
        "mo month months": 30 * _DAY,
        "y year years": 365 * _DAY,
    }.items()
    for name in names.split()
}
_MAX_LENGTH = 1000
_AMOUNT = r"(?:([0-9]+(?:\.[0-9]+)?) ?|an? )([a-z]+)\b ?"
_CLOCK = r"(?:(?P<day>.+?),? (?:at )?)??(?P<clock>[0-9]{1,2}(?::[0-9]{2}){0,2}) ?(?P<half>[ap]m)?"
_MONTH_OR_MINUTE = re.compile(r"[0-9] ?M\b")
_DAYS_AGO = {"today": 0, "yesterday": 1}
# 01/02/2026 is not among them, since countries read it differently.
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%Y-%m", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


def parse_time(text: str) -> str:
    """The log's form of an age (`90m`, `1 hour`), a day, a time of day, or both. It is UTC unless it says."""
    words = " ".join(text.lower().split()).removesuffix(" utc")
    if len(words) <= _MAX_LENGTH and not _MONTH_OR_MINUTE.search(text):
        if (age := _age(words)) is not None:
            return timestamp(max(0, time.time() - age))
        with suppress(ValueError, OverflowError):
            moment = _moment(words)
            moment = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
            return moment.isoformat(" ", "microseconds")
    raise UserError(
        f"{text.strip()[:100]!r} is not a time. Try 30m, '1 hour', 7d, today, 14:05, 2026-01-31 or '2026-01-31 14:05'."
    )


def time_after(age: str) -> str | None:
    """When an age such as `90d` will have passed from now, in ISO 8601. None for anything but an age."""
    words = " ".join(age.lower().split())
    if len(words) > _MAX_LENGTH or _MONTH_OR_MINUTE.search(age) or re.search("now|ago|last|past", words):
        return None
    if (seconds := _age(words)) is not None:
        with suppress(ValueError, OverflowError, OSError):
            return datetime.fromtimestamp(time.time() + seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return None


def _age(words: str) -> float | None:
    """In seconds."""
    if words == "now":
        return 0
    words = re.sub(r"^(last|past) (?=[a-z]+$)", "1 ", words.removesuffix(" ago"))
    words = re.sub(r"^(last|past) |(?<=[a-z])(?=[0-9])", " ", words).strip()  # 1h30m is two amounts
    amounts = re.findall(_AMOUNT, words)
    if not amounts or re.sub(_AMOUNT, "", words) or any(unit not in _UNITS for _, unit in amounts):
        return None
    return sum(float(number or 1) * _UNITS[unit] for number, unit in amounts)


def _moment(words: str) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(words.upper())
    found = re.fullmatch(_CLOCK, words)
    if found and (":" in found["clock"] or found["half"]):
        return datetime.combine(_day(found["day"] or "today"), _clock(found["clock"], found["half"]))
    with suppress(ValueError):  # a time of day with its zone, such as 14:05+02:00, is today in that zone
        if ":" in words and (zoned := clock_time.fromisoformat(words.upper())).tzinfo:
            return datetime.combine(datetime.fromtimestamp(time.time(), zoned.tzinfo).date(), zoned)
    return datetime.combine(_day(words), clock_time())


def _day(words: str) -> date:
    if words in _DAYS_AGO:
        return datetime.fromtimestamp(time.time(), UTC).date() - timedelta(_DAYS_AGO[words])
    for form in _DATE_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(words.replace(",", ""), form).date()
    raise ValueError(words)


def _clock(digits: str, half: str | None) -> clock_time:
    hour, minute, second, *_ = (*map(int, digits.split(":")), 0, 0)
    if half:
        if not 1 <= hour <= 12:
            raise ValueError(digits)
        hour = hour % 12 + 12 * (half == "pm")
    return clock_time(hour, minute, second)
