from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.prompts.stops import StopMatcher

texts = st.text("ab\né", max_size=14)
sequences = st.lists(st.text("ab\né", max_size=4), max_size=6)


def by_definition(text: str, stops: list[str]) -> tuple[str, str | None]:
    for end in range(1, len(text) + 1):
        if found := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            longest = max(found, key=len)
            return text[: end - len(longest)], longest
    return text, None


def shown(pieces: list[str], stops: list[str]) -> tuple[str, str | None]:
    matcher = StopMatcher(stops)
    return "".join(map(matcher.feed, pieces)) + matcher.flush(), matcher.matched


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(texts, sequences)
def test_the_result_is_the_same_wherever_the_text_is_cut(text, stops):
    expected = by_definition(text, stops)
    assert shown(list(text), stops) == expected
    for first in range(len(text) + 1):
        for second in range(first, len(text) + 1):
            assert shown([text[:first], text[first:second], text[second:]], stops) == expected


def test_text_is_held_only_while_it_could_become_a_stop():
    matcher = StopMatcher(["\nUser:"])
    assert [matcher.feed(piece) for piece in ("Hi", ".\n", "Us", "ually", "\nU")] == ["Hi", ".", "", "\nUsually", ""]
    assert matcher.flush() == "\nU"


def test_sequences_are_literal_and_may_be_many():
    stops = [f"<{number}>" for number in range(20_000)] + [".*"]
    assert shown(["a.b <20000> <1999", "9> c"], stops) == ("a.b <20000> ", "<19999>")
