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
        self._whole = set(self._sequences)
        self._initials = {sequence[0] for sequence in self._sequences}
        self._longest = max(map(len, self._sequences), default=0)
        self._lengths: dict[str, list[int]] = {}  # by a sequence's last letter, the longest first
        for length, letter in sorted({(len(sequence), sequence[-1]) for sequence in self._sequences}, reverse=True):
            self._lengths.setdefault(letter, []).append(length)
        self._held = ""

    def feed(self, piece: str) -> str:
        """The text that can now be shown. There is no more once a sequence has matched."""
        if self.matched is not None:
            return ""
        if not self._held and self._initials.isdisjoint(piece):
            return piece
        text = self._held + piece
        for end, letter in enumerate(piece, len(self._held) + 1):
            for length in self._lengths.get(letter, ()):
                if length <= end and text[end - length : end] in self._whole:
                    self.matched, self._held = text[end - length : end], ""
                    return text[: end - length]
        starts = range(max(len(text) - self._longest, 0), len(text))
        safe = next((start for start in starts if self._may_begin_at(text, start)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def _may_begin_at(self, text: str, start: int) -> bool:
        if text[start] not in self._initials:
            return False
        rest = text[start:]
        after = bisect_right(self._sequences, rest)
        return after < len(self._sequences) and self._sequences[after].startswith(rest)

    def flush(self) -> str:
        """What was held back, once the text has ended."""
        held, self._held = self._held, ""
        return held
