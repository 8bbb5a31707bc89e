import json
import random

from gateway.core import jsonio


def made_up(rng, depth=0):
    """A JSON value, and its count."""
    text = "".join(rng.choices('\\\\""[{,:a', k=rng.randrange(8)))
    if depth == 4 or rng.random() < 0.3:
        return rng.choice([text, 1, None]), 1
    items = [made_up(rng, depth + 1) for _ in range(rng.randrange(4))]
    count = 1 + (sum(count for _, count in items) or 1)
    if rng.random() < 0.5:
        return [value for value, _ in items], count
    return {f"{text}{number}": value for number, (value, _) in enumerate(items)}, count + len(items)


def test_the_count_is_exact_wherever_the_text_is_cut(monkeypatch):
    rng = random.Random(1)
    for _ in range(1000):
        value, count = made_up(rng)
        monkeypatch.setattr(jsonio, "_SLICE_BYTES", rng.choice([1, 2, 3, 7, 1000]))
        assert 1 + sum(jsonio.count_values(json.dumps(value).encode())) == count


def test_a_text_of_nothing_but_quotes_counts_too():
    assert sum(jsonio.count_values(b'"' * 10_000)) > 4000
