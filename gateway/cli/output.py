"""Rows as a table, CSV or JSON lines. Whatever a client sent comes out as text: never as a command or a formula."""

import csv
import io
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import click
from rich.cells import cell_len, set_cell_size

from gateway.core.jsonio import dumps

Row = Sequence[Any]


# What a terminal acts on, and what reorders the text around it.
_INVISIBLE = "\x7f-\x9f\u2028-\u202e\u2066-\u2069"
_IN_LINE = re.compile(f"[\x00-\x1f{_INVISIBLE}]")
_IN_TEXT = re.compile(f"[\x00-\x08\x0b\x0c\x0e-\x1f{_INVISIBLE}]|\r(?!\n)")
_IN_JSON = re.compile(f"[{_INVISIBLE}]")
_FORMULA = re.compile(r"[\t\r\n]|[\s\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_OUTCOME_COLOURS = {"ok": "green", "running": "cyan", "rejected": "yellow", "cancelled": "yellow"}
_BATCH_ROWS = 200
_GAP = "  "
_NARROWEST = 12
_WIDEST_PADDING = 60


def one_line(text: str) -> str:
    return _IN_LINE.sub(_escaped, text)


def visible(text: str) -> str:
    """Like `one_line`, but line breaks and tabs stay."""
    return _IN_TEXT.sub(_escaped, text)


def json_line(value: Any) -> str:
    return _IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", dumps(value).decode()) + "\n"


def styled(text: str, **style: Any) -> str:
    is_wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return click.style(text, **style) if is_wanted else text


def outcome_colour(outcome: str) -> str:
    return _OUTCOME_COLOURS.get(outcome, "red")


def money(cost: float | None) -> str | None:
    return None if cost is None else f"{cost:,.6f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def progress_bar(length: int, **style: Any) -> Any:
    """On standard error, if that is a terminal."""
    return click.progressbar(length=length, file=sys.stderr, hidden=not sys.stderr.isatty(), **style)


def emit(text: str) -> None:
    sys.stdout.buffer.write(text.encode(errors="replace"))
    sys.stdout.buffer.flush()


def in_batches(rows: Iterable[Any]) -> Iterator[list[Any]]:
    remaining = iter(rows)
    while batch := list(islice(remaining, _BATCH_ROWS)):
        yield batch


def print_rows(
    format: str,
    columns: Sequence[str],
    batches: Iterable[Sequence[Row]],
    write: Callable[[str], None] = emit,
    *,
    whole: Sequence[str] = (),
    optional: Sequence[str] = (),
) -> None:
    """Writes each batch as it comes. To fit a terminal, a table sheds `optional` columns and cuts all but `whole`."""
    if format == "csv":
        write(_csv([columns]))
        for batch in batches:
            write(_csv(batch))
    elif format == "jsonl":
        names = _distinct(columns)
        for batch in batches:
            write("".join(json_line(dict(zip(names, map(_plain, row), strict=True))) for row in batch))
    else:
        table = _Table(columns, whole, optional)
        for batch in batches:
            write(table.render(batch))
        if not table.has_header:
            write(table.render([]))


class _Table:
    """Columns only ever widen, so that rows can be written before the rest are known."""

    def __init__(self, columns: Sequence[str], whole: Sequence[str], optional: Sequence[str]) -> None:
        self.has_header = False
        self._columns, self._whole, self._optional = [one_line(name) for name in columns], whole, optional
        self._room = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
        self._needed = dict(enumerate(map(cell_len, self._columns)))
        self._numeric: set[int] = set()

    def render(self, rows: Sequence[Row]) -> str:
        cells = [[_cell(value) for value in row] for row in rows]
        for index, width in self._needed.items():
            self._needed[index] = max([width, *(cell_len(row[index]) for row in cells)])
            if not self.has_header and all(re.fullmatch(r"[-~]?[\d,.]*(e[-+]\d+)?", row[index]) for row in cells):
                self._numeric.add(index)
        widths = self._fit()
        lines = [self._line(row, widths, is_coloured=True) for row in cells]
        if not self.has_header:
            lines.insert(0, styled(self._line(self._columns, widths, is_coloured=False), bold=True))
            self.has_header = True
        return "".join(f"{line}\n" for line in lines)

    def _fit(self) -> dict[int, int]:
        if self._room is None:
            return {index: min(width, _WIDEST_PADDING) for index, width in self._needed.items()}

        def is_fixed(index: int) -> bool:
            return index in self._numeric or self._columns[index] in self._whole

        def capped(cap: int) -> dict[int, int]:
            return {index: width if is_fixed(index) else min(width, cap) for index, width in self._needed.items()}

        def fits(widths: dict[int, int]) -> bool:
            return sum(widths.values()) + len(_GAP) * (len(widths) - 1) <= (self._room or 0)

        for name in () if self.has_header else self._optional:
            if not fits(capped(2 * _NARROWEST)):
                del self._needed[self._columns.index(name)]
        return next(filter(fits, map(capped, range(self._room, _NARROWEST, -1))), capped(_NARROWEST))

    def _line(self, row: Sequence[str], widths: dict[int, int], is_coloured: bool) -> str:
        parts = []
        for index, width in widths.items():
            text = row[index]
            if self._room and cell_len(text) > width:
                text = set_cell_size(text, width - 1) + "…"
            padding = " " * (width - cell_len(text))
            if is_coloured and text and self._columns[index] == "outcome":
                text = styled(text, fg=outcome_colour(text))
            parts.append(padding + text if index in self._numeric else text + padding)
        return _GAP.join(parts).rstrip()


def _escaped(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()


def _plain(value: Any) -> Any:
    return value.hex() if type(value) is bytes else value


def _cell(value: Any) -> str:
    if type(value) is float:
        return f"{value:.12g}"
    return "" if value is None else one_line(str(_plain(value)))


def _csv(rows: Iterable[Row]) -> str:
    def inert(value: Any) -> Any:
        if type(value) is not str:
            return _plain(value)
        return "'" + visible(value) if _FORMULA.match(value) else visible(value)

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()


def _distinct(columns: Sequence[str]) -> list[str]:
    """A join can repeat a name, and a JSON object cannot."""
    names: list[str] = []
    for column in columns:
        name, number = column, 1
        while name in names:
            number += 1
            name = f"{column}_{number}"
        names.append(name)
    return names
