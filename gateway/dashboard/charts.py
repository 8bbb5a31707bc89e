"""The geometry of the overview's charts, in percent of the plot. chart.html draws them as SVG."""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import NamedTuple

from gateway.audit.reading.filters import ANY_FAILURE
from gateway.core.jsonio import Json
from gateway.dashboard.rendering import brief_time, compact, duration, money, requests_url, whole

Format = Callable[[float | None], str]
Scale = Callable[[float], tuple[float, list[str]]]  # for the highest value: the plot's top, and the labels

_TIME_LABELS = 4


class Series(NamedTuple):
    field: str
    label: str
    colour: str  # a class in style.css


class Column(NamedTuple):
    x: float
    marks: list[tuple[str, float, float]]  # colour, top and height
    label: str
    url: str


class Chart(NamedTuple):
    series: list[Series]
    columns: list[Column]
    width: float
    lines: list[tuple[str, str]]  # colour and path; a chart has these or its columns' marks
    scale: list[str]  # top to bottom; empty where there is nothing to draw
    times: list[tuple[float, str]]


def charts(buckets: list[Json], seconds: int) -> dict[str, Chart]:
    tokens = [Series("prompt_tokens", "in", "main"), Series("completion_tokens", "out", "second")]
    waits = [Series("p50", "median", "main"), Series("p95", "p95", "second")]
    times = _times(buckets, seconds)
    counts, lengths = partial(_scale, compact), partial(_scale, duration)
    return {
        "requests": _chart(buckets, times, [Series("requests", "requests", "main")], whole, counts),
        "tokens": _chart(buckets, times, tokens, whole, counts),
        "cost": _chart(buckets, times, [Series("cost", "cost", "main")], money, _cost_scale),
        "errors": _chart(buckets, times, [Series("failed", "errors", "bad")], whole, counts, outcome=ANY_FAILURE),
        "rejected": _chart(buckets, times, [Series("rejected", "rejected", "warn")], whole, counts, outcome="rejected"),
        "first_token": _chart(buckets, times, waits, duration, lengths, is_stacked=False, having="first_token"),
    }


def _chart(
    buckets: list[Json],
    times: list[tuple[float, str]],
    series: list[Series],
    exactly: Format,
    scale: Scale,
    is_stacked: bool = True,
    **filters: str,
) -> Chart:
    """`filters` choose the requests which the bars count."""
    heights = [[bucket[each.field] or 0 for each in series] for bucket in buckets]
    highest = max(sum(values) if is_stacked else max(values) for values in heights)
    top, labels = scale(highest)
    width = 100 / len(buckets)
    columns = []
    for index, (bucket, values) in enumerate(zip(buckets, heights, strict=True)):
        marks, y = [], 100.0
        for each, value in zip(series, values, strict=True):
            if value and is_stacked:
                height = min(max(value / top * 100, 1), y)  # one error among thousands still shows
                y -= height
                marks.append((each.colour, round(y, 2), round(height, 2)))
        numbers = ", ".join(f"{each.label} {exactly(bucket[each.field])}" for each in series)
        url = requests_url(since=brief_time(bucket["since"]), until=brief_time(bucket["until"]), **filters)
        columns.append(Column(round(index * width, 2), marks, f"{bucket['since'][5:16]} UTC: {numbers}", url))
    lines = [] if is_stacked else [(each.colour, _path(buckets, each.field, top)) for each in series]
    return Chart(series, columns, width, lines, labels if highest else [], times)


def _scale(briefly: Format, highest: float) -> tuple[float, list[str]]:
    top = _round_up(max(highest, 2))
    return top, [briefly(top), briefly(top / 2), "0"]


def _cost_scale(highest: float) -> tuple[float, list[str]]:
    """Both labels have the decimals that the half needs, and no fewer than two if it needs any."""
    top = _round_up(highest)
    fraction = f"{top / 2:.14f}".rstrip("0").partition(".")[2]
    decimals = max(len(fraction), 2) if fraction else 0
    return top, [f"{top:,.{decimals}f}", f"{top / 2:,.{decimals}f}", "0"]


def _path(buckets: list[Json], field: str, top: float) -> str:
    """A line that breaks where there is no value. `h0` makes a lone point a dot."""
    points = [
        None if bucket[field] is None else f"{(i + 0.5) / len(buckets) * 100:.2f},{100 - bucket[field] / top * 100:.2f}"
        for i, bucket in enumerate(buckets)
    ]
    return "".join(f"M{' '.join(map(str, run))}h0" for has_value, run in groupby(points, bool) if has_value)


def _round_up(value: float) -> float:
    """The next number that is round, and whose half is too."""
    if not 1e-12 < value < 1e300:
        return max(value, 1)
    unit = 10.0 ** math.floor(math.log10(value))
    steps = (2, 4, 6, 8, 10) if unit == 1 else (1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10)  # half a request is no label
    return next((unit * step for step in steps if unit * step >= value), value)


def _times(buckets: list[Json], seconds: int) -> list[tuple[float, str]]:
    """Labels for the buckets that start at a round time."""
    starts = [(index / len(buckets) * 100, bucket["since"]) for index, bucket in enumerate(buckets)]
    starts = [(round(x, 2), start) for x, start in starts if 4 < x < 96]
    if seconds <= 86400:
        every = seconds // 60 // _TIME_LABELS
        return [(x, start[11:16]) for x, start in starts if (int(start[11:13]) * 60 + int(start[14:16])) % every == 0]
    midnights = [(x, start[5:10]) for x, start in starts if start[11:16] == "00:00"]
    return midnights[:: math.ceil(len(midnights) / _TIME_LABELS)]
