"""Brings the spellings that a reader takes for the same into one, and finds a search's words in the original again."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from unicodedata import combining, normalize

_APOSTROPHES = "\u00b4\u02bc\u2018\u2019\u201a\u201b\u2032\u2039\u203a"
_QUOTES = "\u00ab\u00bb\u201c\u201d\u201e\u201f\u2033"
_INVISIBLE = "\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufe0e\ufe0f\ufeff"
_PLAIN = dict.fromkeys(_APOSTROPHES, "'") | dict.fromkeys(_QUOTES, '"') | dict.fromkeys(_INVISIBLE, "")
_TYPOGRAPHY = re.compile(f"[{''.join(_PLAIN)}]")
_ASCII_FOLDED = {code: " " if chr(code).isspace() else chr(code).lower() for code in range(128)}
_SPACES = re.compile("  +")
# A block ends before a letter that folding cannot join to what precedes it, so each block can be folded alone.
_JOINING = r"[\W\u037a\u1160-\u11ff\u3130-\u318f\ufc5e-\ufc63\ufe70-\ufe7f\uff9e-\uffdc]{0,200}"
_SHORT_BLOCK = re.compile(".{1,64}" + _JOINING, re.DOTALL)
# Normalizing holds up every thread, and takes quadratic time on a run of accents.
_LONGEST_AT_ONCE = 2000
_LONGEST_ASCII_AT_ONCE = 100_000  # which is not normalized
_LONG_BLOCK = re.compile(f".{{1,{_LONGEST_AT_ONCE}}}" + _JOINING, re.DOTALL)


def fold(text: str) -> str:
    """Without differences of Unicode form, letter case, quotation marks and white space."""
    if len(text) <= (_LONGEST_ASCII_AT_ONCE if text.isascii() else _LONGEST_AT_ONCE):
        return _fold_part(text).strip()
    return "".join(folded_parts(text)).strip()


def folded_parts(text: str) -> Iterator[str]:
    """Joined, and without a last space, they are `fold(text)`."""
    last = " "
    for block in _LONG_BLOCK.finditer(text):
        part = _fold_part(block[0])
        if part := part.lstrip() if last.endswith(" ") else part:
            yield (last := part)


def spans(text: str, wanted: str) -> Iterator[tuple[int, int]]:
    """The start and end in `text` of each place that a search for `wanted` matches, in order."""
    needle = fold(wanted)
    if not needle or needle not in fold(text):
        return
    blocks = [block[0] for block in _SHORT_BLOCK.finditer(text)]
    folded_blocks = list(map(_fold_part, blocks))
    starts = [0, *accumulate(map(len, blocks))]
    folded_starts = [0, *accumulate(map(len, folded_blocks))]

    def original(offset: int, is_end: bool) -> int:
        """One character can fold to several, and several to one. A span takes in all of them."""
        number = bisect_right(folded_starts, offset - is_end) - 1
        block, within = blocks[number], offset - folded_starts[number]
        cuts = range(len(block) + 1)

        def folded_length(cut: int) -> int:
            return len(_fold_part(block[:cut]))

        if is_end:
            within = folded_length(bisect_left(cuts, within, key=folded_length))
        cut = max(0, bisect_right(cuts, within, key=folded_length) - 1)
        while is_end and cut < len(block) and combining(normalize("NFKD", block[cut])[0]):
            cut += 1
        return starts[number] + cut

    end = 0
    for found in re.finditer(" +".join(map(re.escape, needle.split())), "".join(folded_blocks)):
        start, end = max(end, original(found.start(), is_end=False)), original(found.end(), is_end=True)
        if start < end:
            yield start, end


def _fold_part(text: str) -> str:
    """As `fold`, but white space at either end is kept, as one space."""
    if text.isascii():
        return _SPACES.sub(" ", text.translate(_ASCII_FOLDED))
    text = _TYPOGRAPHY.sub(lambda found: _PLAIN[found[0]], text)
    text = normalize("NFKC", text).casefold()
    # Turkish pairs its dotted and dotless i differently, so all four are one letter here.
    text = normalize("NFKC", text.replace("\u0131", "i").replace("i\u0307", "i"))
    return " ".join(f"|{text}|".split())[1:-1]
