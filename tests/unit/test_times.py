"""Times as people type them."""

from datetime import UTC, datetime

import pytest

from gateway.audit.reading import times
from gateway.core.errors import UserError

NOW = datetime(2026, 3, 10, 23, 30, tzinfo=UTC).timestamp()
MEANINGS = {
    "2026-03-10 23:30:00": ["now", " NOW ", "0s"],
    "2026-03-10 22:30:00": ["1h", "1H", "1 hour", "1 Hour ago", "an hour ago", "last hour", "60 mins", "past 1 hr"],
    "2026-03-10 22:00:00": ["1h30m", "1.5h", "1 hour 30 minutes ago"],
    "2026-03-03 23:30:00": ["7d", "last 7 days", "a week"],
    "2026-03-10 00:00:00": ["today", "Today", "12am", "2026-03-10", "2026/3/10", "10 March 2026", "Mar 10, 2026"],
    "2026-03-10 14:05:00": ["14:05", "14:05:00", "14:05 UTC", "2:05 PM", "today 14:05", "2026-03-10t14:05z", "14:05Z"],
    "2026-03-09 09:00:00": ["yesterday 9:00", "Yesterday at 9am", "2026-03-09 9:00", "9 Mar 2026, 09:00"],
    "2026-03-10 23:00:00": ["01:00+02:00", "2026-03-11 01:00+02:00"],
    "2026-03-01 00:00:00": ["2026-03"],
}


@pytest.fixture(autouse=True)
def fixed_clock(monkeypatch):
    monkeypatch.setattr(times.time, "time", lambda: NOW)


@pytest.mark.parametrize("meaning", MEANINGS)
def test_each_way_to_write_a_time(meaning):
    typed = MEANINGS[meaning]
    assert {text: times.parse_time(text) for text in typed} == dict.fromkeys(typed, f"{meaning}.000000")


def test_what_is_unclear_is_refused():
    for text in ("", "soon", "14", "25:00", "13pm", "1M", "01/02/2026", "1 hour from now", "3 parsecs", "9" * 50_000):
        with pytest.raises(UserError, match="is not a time"):
            times.parse_time(text)
