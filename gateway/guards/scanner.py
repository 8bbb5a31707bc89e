"""Runs the detectors of a file's guards over a value, and remembers the result by the value's digest."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gateway.audit.body import Digest
from gateway.config.schema import Guard
from gateway.guards.detectors import BUILT_IN
from gateway.guards.fields import Fragment
from gateway.guards.patterns import compiled
from gateway.guards.texts import Reading, plain, readings_of, windows_of
from gateway.guards.verdict import PATTERN, Hit

_GENERATION_SIZE = 50_000  # the memory holds two
_QUICK_BYTES = 2**14
_QUICK_STEPS = 2**21  # at worst, RE2 takes a step for each byte and each instruction of a pattern


Hits = frozenset[Hit]
NOTHING: Hits = frozenset()


class Match(NamedTuple):
    start: int
    end: int
    detector: str


class Scanner:
    def __init__(self, guards: Sequence[Guard]) -> None:
        self._built_in = [
            (name, formats, hits)
            for name, formats in BUILT_IN.items()
            if (hits := frozenset(Hit(guard.name, name) for guard in guards if name in guard.detect))
        ]
        self._patterns = [(compiled(each), Hit(guard.name, PATTERN)) for guard in guards for each in guard.pattern]
        instructions = sum(pattern.programsize for pattern, _ in self._patterns)
        # A fragment of up to this size takes only milliseconds, whatever it holds.
        self.quick_bytes: int = min(_QUICK_BYTES, _QUICK_STEPS // max(instructions, 1))
        self._recent: dict[Digest | None, Hits] = {}
        self._older: dict[Digest | None, Hits] = {}

    def steps(self, value: object) -> Iterator[Hits]:
        """What each window of the value holds. A step changes nothing shared, so any thread may take it."""
        found = NOTHING
        for window in windows_of(value):
            yield (found := found | self._new_in(window, found))

    def scan(self, fragment: Fragment) -> Hits:
        """In one go."""
        hits = self.recall(fragment.digest)
        return self.remember(fragment.digest, NOTHING.union(*self.steps(fragment.value))) if hits is None else hits

    def recall_recent(self, digests: Sequence[Digest]) -> list[Hits | None]:
        return list(map(self._recent.get, digests))

    def recall(self, digest: Digest | None) -> Hits | None:
        if (hits := self._older.pop(digest, None)) is not None:  # in one step, since a thread may be masking a reply
            return self.remember(digest, hits)
        return self._recent.get(digest)

    def remember(self, digest: Digest | None, hits: Hits) -> Hits:
        if len(self._recent) >= _GENERATION_SIZE:
            self._recent, self._older = {}, self._recent
        if digest is not None:
            self._recent[digest] = hits or NOTHING  # one empty set serves them all
        return hits

    def matches(self, text: bytes, wanted: Hits) -> Iterator[Match]:
        """All of each match, by its place in `text`. They may overlap. Any thread may call this."""
        readings = Reading.all_of(text)
        for pattern, hit in self._patterns:
            for reading in readings if hit in wanted else ():
                yield from (Match(*reading.place_of(*each.span()), PATTERN) for each in pattern.finditer(reading.text))
        last = readings[-1].plain()
        for name, formats, hits in self._built_in:
            for each in () if hits.isdisjoint(wanted) else formats:
                yield from (Match(*last.place_of(*span), name) for span in each.secrets_in(last.text))

    def _new_in(self, window: bytes, known: Hits) -> set[Hit]:
        readings = readings_of(window)
        found = {hit for pattern, hit in self._patterns if hit not in known and any(map(pattern.search, readings))}
        # Only the last reading, since in the others `\n@app.route` looks like an address.
        text = plain(readings[-1])
        for _, formats, hits in self._built_in:
            if not hits <= known and any(next(each.spans_in(text), None) for each in formats):
                found |= hits
        return found
