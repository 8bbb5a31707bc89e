"""The part of a searched text that can be looked for in stored JSON without parsing it."""

import re
from itertools import groupby


def clue_of(text: str) -> str:
    """The longest stretch that no JSON encoder escapes and whose letter case a comparison in ASCII can ignore."""

    def is_plain(character: str) -> bool:
        if character.isascii():
            return not re.match(r"""[\x00-\x1f\x7f"\\/<>&'+=`]""", character)
        return character.lower() == character.upper()

    return max(("".join(run) for plain, run in groupby(text, is_plain) if plain), key=len, default="")[:1000]


def like_pattern(clue: str) -> str:
    """With a backslash as the escape."""
    return "%" + clue.replace("_", "\\_").replace("%", "\\%") + "%"
