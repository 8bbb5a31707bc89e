"""The `expires` of a key or a team."""

import functools
from datetime import UTC, date, datetime, timedelta


@functools.lru_cache(maxsize=16384)
def expiry_of(text: str) -> float:
    """When it ends, in seconds since the epoch. A date lasts through that UTC day, and a time is UTC unless it says.

    Raises `ValueError` for anything else.
    """
    moment = datetime.fromisoformat(text)
    seconds = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    is_date = len(text) <= len(date.max.isoformat())
    return seconds + timedelta(days=1).total_seconds() if is_date else seconds
