"""Runs the detectors of a file's guards over a value, and remembers the result by the value's digest."""

from collections.abc import Iterator, Sequence

from gateway.audit.body import Digest
from gateway.config.schema import Guard
from gateway.guards.detectors import BUILT_IN
from gateway.guards.fields import Fragment
from gateway.guards.patterns import compiled
from gateway.guards.texts import readings_of, windows_of
from gateway.guards.verdict import Hit

PATTERN = "pattern"  # in a finding, the detector of any of a guard's own patterns

_GENERATION_SIZE = 50_000  # the memory holds two
_QUICK_BYTES = 2**14
_QUICK_STEPS = 2**21  # at worst, RE2 takes a step for each byte and each instruction of a pattern
_WIDE_SPACES = ("\N{NO-BREAK SPACE}".encode(), "\N{NARROW NO-BREAK SPACE}".encode())


Hits = frozenset[Hit]
NOTHING: Hits = frozenset()


class Scanner:
    def __init__(self, guards: Sequence[Guard]) -> None:
        self._built_in = [
            (formats, hits)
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
        if digest in self._older:
            return self.remember(digest, self._older.pop(digest))
        return self._recent.get(digest)

    def remember(self, digest: Digest | None, hits: Hits) -> Hits:
        if len(self._recent) >= _GENERATION_SIZE:
            self._recent, self._older = {}, self._recent
        if digest is not None:
            self._recent[digest] = hits or NOTHING  # one empty set serves them all
        return hits

    def _new_in(self, window: bytes, known: Hits) -> set[Hit]:
        readings = readings_of(window)
        found = {hit for pattern, hit in self._patterns if hit not in known and any(map(pattern.search, readings))}
        # Only the last reading, since in the others `\n@app.route` looks like an address.
        text = plain(readings[-1])
        for formats, hits in self._built_in:
            if not hits <= known and any(next(each.spans_in(text), None) for each in formats):
                found |= hits
        return found


def plain(text: bytes) -> bytes:
    """Numbers that were copied from a web page have no-break spaces between their groups."""
    if not text.isascii():
        for space in _WIDE_SPACES:
            text = text.replace(space, b" ")
    return text
