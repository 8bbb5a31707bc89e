"""Providers' list prices, in US dollars. They come with the package genai-prices, and nothing is fetched.

That package is slow to load and large, so `extract.py` reads it in a process of its own.
"""

import functools
import re
import subprocess
import sys
from datetime import date
from pathlib import Path

import msgspec

from gateway.config.schema import Price
from gateway.core.errors import UserError

STANDARD = ""  # among the tiers
_COMPACT_DATE = re.compile(r"-(20\d\d)(\d\d)(\d\d)(?=[-:]|$)")
_SECONDS_TO_EXTRACT = 120
_PACKAGES = Path(__file__).parents[2]  # the child imports from here, and not from a folder that may be anyone's
_SATURDAY = 5


class Period(msgspec.Struct, array_like=True):
    """It begins on this day, and then daily at this time. Both are in UTC."""

    day: str
    time: str
    by_tier: dict[str, Price]


class Listing(msgspec.Struct):
    """One model."""

    name: str
    names: str  # a regular expression for all its names, in lower case
    periods: list[Period]  # in order
    peaks_on_weekdays_only: bool = False

    def at(self, timestamp: str) -> dict[str, Price]:
        """By tier."""
        day, time = timestamp[:10], timestamp[11:19]
        if self.peaks_on_weekdays_only and date.fromisoformat(day).weekday() >= _SATURDAY:
            time = "00:00:00"
        for period in reversed(self.periods):
            if period.day <= day and period.time <= time:
                break
        return period.by_tier


class Extract(msgspec.Struct):
    providers: list[str]  # all that there are
    listings: dict[str, list[Listing]]  # of those that were asked for. The first that matches a name counts


_loaded: dict[str, list[tuple[re.Pattern[str], Listing]]] = {}


def load(providers: set[str]) -> None:
    """Blocks, unless they are loaded already. Raises `UserError`."""
    if not (missing := sorted(providers - _loaded.keys())):
        return
    command = [sys.executable, "-m", "gateway.prices.extract", *missing]
    try:
        child = subprocess.run(command, cwd=_PACKAGES, input=b"", capture_output=True, timeout=_SECONDS_TO_EXTRACT)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"The catalogue of prices could not be read: {error}") from None
    if child.returncode:
        reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise UserError(f"The catalogue of prices could not be read: {reason or f'status {child.returncode}'}")
    extract = msgspec.json.decode(child.stdout, type=Extract)
    for provider in missing:
        if provider not in extract.listings:
            raise UserError(f"`catalogue: {provider}` is no provider. Choose from {', '.join(extract.providers)}.")
        _loaded[provider] = [(re.compile(listing.names), listing) for listing in extract.listings[provider]]


def listings_of(provider: str) -> list[Listing]:
    load({provider})
    return [listing for _, listing in _loaded[provider]]


@functools.lru_cache(maxsize=4096)
def find(provider: str, model: str) -> Listing | None:
    """None also for a model that is listed without rates."""
    load({provider})
    name = model.lower().removeprefix("models/")
    if provider == "google":  # Vertex names the publisher, which the catalogue does only for the others
        name = name.removeprefix("google/")
    for spelling in dict.fromkeys((name, _COMPACT_DATE.sub(r"-\1-\2-\3", name))):
        for names, listing in _loaded[provider]:
            if names.match(spelling):
                return listing if listing.periods else None
    return None
