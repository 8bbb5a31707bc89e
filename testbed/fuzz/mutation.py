"""Damages valid inputs: as trees of values, and as bytes."""

import ast
import copy
import functools
import re
from collections import defaultdict
from pathlib import Path
from random import Random

import gateway
from gateway.core.jsonio import dumps, loads, loads_or_none, verbatim

_ODD_VALUES = (
    *(None, True, False, "", " ", [], {}, [[]], [{}], [None], [""], [0], {"": None}, {"type": []}),
    *(0, 1, -1, 2, 7, 2**31, 2**53, 2**63, 2**64, -(2**64), 10**400, 0.0, 0.5, -1.5, 1e308, -1e308, 5e-324),
)
_ODD_TEXTS = (
    *(
        "\0",
        "\n",
        "\r\n",
        "\t",
        " ",
        "\u2028",
        "é",
        "😀",
        "²",
        "٣",
        "\ufeff",
        '"',
        "'",
        "\\",
        "%s",
        "{}",
        "{",
        "[",
        "]",
    ),
    *("/", ":", ",", ".", "-", "*", "~", "9", "a", "<", "<think>", "</think>", "data:", "${", "call_gw_", "[DONE]"),
)
# What Python's own values cannot say.
_ODD_JSON = (b"1e999", b"-0", b"NaN", b'"\\ud800"', b'"\xff"', b"9" * 5000)
_ODD_BYTES = (b"\0", b"\xff", b"\xff" * 8, b"\0" * 8, b"\x7f", b"\x09\0\0\0", b"\xef\xbb\xbf", b"\r", b"\n\n")
# Just below Python's limit on recursion, a value can be parsed and then prove too deep for the next step.
_DEPTHS = (3, 90, 120, 200, 330, 480, 700, 5000, *range(950, 990, 2))
_MAX_BYTES = 400_000  # larger inputs are the benchmark's matter


@functools.cache
def words_in(*patterns):
    """The short strings in these files of the gateway, which are the names and values that its code looks for."""
    files = (file for pattern in patterns for file in Path(gateway.__file__).parent.glob(pattern))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    texts = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return sorted({text for text in texts if re.fullmatch(r"\S{1,40}", text)})


def places_in(holder):
    """Each container inside `holder`, with each of its keys. Of a long list, only the start."""
    for key in list(holder) if type(holder) is dict else range(min(len(holder), 30)):
        yield holder, key
        if type(holder[key]) in (dict, list):
            yield from places_in(holder[key])


class Mutator:
    def __init__(self, seeds, words, max_repeats=2000):
        self._max_repeats = max_repeats  # of one item in a list
        self._words = words
        self._known = defaultdict(list)  # the JSON of every value in the seeds, by its field's name
        for holder, key in places_in(dict(enumerate(seeds))):
            if type(key) is str:
                self._known[key].append(dumps(holder[key]))
        self._fields = list(self._known)

    def mutate(self, seed, random: Random):
        """A changed copy. It may hold `verbatim` JSON, so it is only good for `dumps`."""
        root = [loads(dumps(seed))]
        for _ in range(random.choice((1, 1, 1, 2, 2, 3, 6))):
            self._change(*_any_place(root, random), random)
            root = root or [None]
        return root[0]

    def _change(self, holder, key, random):
        value, roll = holder[key], random.random()
        if roll < 0.1:
            del holder[key]
        elif roll < 0.2 and key in self._known:
            holder[key] = self._known_value(key, random)
        elif roll < 0.7 and type(value) is dict:
            name = random.choice(self._fields if random.random() < 0.7 else self._words)
            is_known = name in self._known and random.random() < 0.5
            value[name] = self._known_value(name, random) if is_known else self._any_value(random)
        elif roll < 0.7 and type(value) is list and value:
            self._change_list(value, key, random)
        elif roll < 0.55 and type(value) is str:
            holder[key] = self._change_text(value, random)
        elif roll > 0.96:
            holder[key] = _nested(value, random)
        else:
            holder[key] = self._any_value(random)

    def _change_list(self, items, key, random):
        position, item = random.randrange(len(items) + 1), random.choice(items)
        roll = random.random()
        if roll < 0.02:
            encoded = dumps(item)
            items[position:position] = [verbatim(encoded)] * min(_MAX_BYTES // len(encoded), self._max_repeats)
        elif roll < 0.2:
            random.shuffle(items)
        elif roll < 0.6 and key in self._known and type(others := self._known_value(key, random)) is list:
            items[position:position] = others
        else:
            items.insert(position, copy.deepcopy(item))

    def _change_text(self, text, random):
        roll = random.random()
        if roll < 0.5 and len(text) < 1000 and type(inner := loads_or_none(text)) is dict:  # a tool's arguments
            return dumps(self.mutate(inner, random)).decode(errors="replace")
        start, end = sorted(random.choices(range(len(text) + 1), k=2))
        if roll < 0.3:
            return text[:start] + text[end:]
        piece = random.choice((random.choice(_ODD_TEXTS), random.choice(self._words), text[start:end][:40] or "a"))
        if roll > 0.75:
            piece *= random.choice((70, 1000, 60_000 // len(piece)))
        return text[:start] + piece + random.choice((text[end:], ""))

    def _known_value(self, name, random):
        return loads(random.choice(self._known[name]))

    def _any_value(self, random):
        roll = random.random()
        if roll < 0.02:
            return verbatim(random.choice(_ODD_JSON))
        if roll < 0.25:
            return random.choice(self._words if roll < 0.2 else _ODD_TEXTS)
        if roll < 0.4:
            return self._known_value(random.choice(self._fields), random)
        return loads(dumps(random.choice(_ODD_VALUES)))


def _any_place(root, random):
    """Every field's name is as likely as any other, or most changes would go to what each event repeats."""
    places = defaultdict(list)
    for holder, key in places_in(root):
        places[key].append((holder, key))
    return random.choice(random.choice(list(places.values())))


def _nested(value, random):
    if random.random() < 0.5:
        return random.choice(([value], {"type": value}))
    opening, closing = random.choice(((b"[", b"]"), (b'{"a":', b"}")))
    depth = random.choice(_DEPTHS) + random.randrange(2)
    return verbatim(opening * depth + dumps(value) + closing * depth)


def damage(data: bytes, random: Random, tokens=(), max_repeats=60_000) -> bytes:
    """The bytes with a few of them changed, dropped, added or repeated. `tokens` are those of the format."""
    for _ in range(random.choice((1, 1, 2, 4))):
        start = random.randrange(len(data) + 1)
        end = start + random.choice((0, 0, 1, 1, 4, 8, 40))
        token = random.choice(tokens if tokens and random.random() < 0.7 else _ODD_BYTES)
        roll = random.random()
        if roll < 0.1:
            data = data[:start]
        elif roll < 0.15:
            piece = random.choice((token, data[start:end] or token))
            data = (
                data[:start] + piece * min(random.choice((50, 1500, 60_000 // len(piece))), max_repeats) + data[start:]
            )
        else:
            piece = random.choice((token, token, b"", random.randbytes(1), data[start:end] * 2))
            data = data[:start] + piece + data[start + len(piece) if roll < 0.5 else end :]
    return data


def cut_up(data: bytes, random: Random) -> list[bytes]:
    """As the network might deliver it."""
    cuts = sorted(random.choices(range(len(data) + 1), k=random.choice((0, 1, 3, 12))))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True) if start < end]


def as_header(data: bytes) -> str:
    """Control characters in a header never get past the HTTP server."""
    return "".join(chr(byte) for byte in data if byte >= 32 and byte != 127)
