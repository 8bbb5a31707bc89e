"""Finds stop sequences in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Iterable


class StopMatcher:
    """Holds back only what could still become a stop sequence. How the text is cut never changes the result.

    The sequence that ends first wins, and of two that end together, the longer.
    """

    def __init__(self, sequences: Iterable[str]) -> None:
        self.matched: str | None = None
        # Sorted, and none begins with another, so that one bisection tests a position against them all.
        self._sequences: list[str] = []
        for sequence in sorted(filter(None, sequences)):
            if not (self._sequences and sequence.startswith(self._sequences[-1])):
                self._sequences.append(sequence)
        self._initials = {sequence[0] for sequence in self._sequences}
        self._longest = max(map(len, self._sequences), default=0)
        self._held = ""
        self._starts: list[int] = []  # where in `_held` a sequence may have begun

    def feed(self, piece: str) -> str:
        """The text that can now be shown. There is no more once a sequence has matched."""
        if self.matched is not None:
            return ""
        if not self._held and self._initials.isdisjoint(piece):
            return piece
        text = self._held + piece
        new_starts = [place for place, letter in enumerate(piece, len(self._held)) if letter in self._initials]
        matches, unfinished = [], []
        for start in self._starts + new_starts:
            rest = text[start : start + self._longest]
            after = bisect_right(self._sequences, rest)
            if after and rest.startswith(self._sequences[after - 1]):
                matches.append((start + len(self._sequences[after - 1]), start))
            elif after < len(self._sequences) and self._sequences[after].startswith(rest):
                unfinished.append(start)
        if matches:
            end, start = min(matches)
            self.matched, self._held, self._starts = text[start:end], "", []
            return text[:start]
        safe = unfinished[0] if unfinished else len(text)
        self._held, self._starts = text[safe:], [start - safe for start in unfinished]
        return text[:safe]

    def flush(self) -> str:
        """What was held back, once the text has ended."""
        held, self._held, self._starts = self._held, "", []
        return held
