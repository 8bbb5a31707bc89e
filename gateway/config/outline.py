"""Bounds a file's nesting and aliases before it is built up, since a few lines can stand for billions of values."""

from collections.abc import Iterable

import yaml

_MAX_DEPTH = 100
_MAX_REPEATED_VALUES = 5_000_000  # thousands of keys may share a long list


def outline_problem(events: Iterable[yaml.Event]) -> tuple[int, str] | None:
    """The first problem, with its line."""
    values = repeated = 0
    sizes: dict[str | None, int] = {}  # by anchor
    unclosed: list[tuple[str | None, int]] = []  # each collection's anchor, and how many values came before it
    for event in events:
        problem = None
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            if len(unclosed) > _MAX_DEPTH:
                problem = "is nested too deeply"
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 0)
            repeated += sizes.get(event.anchor, 0)
            if any(anchor == event.anchor for anchor, _ in unclosed):
                problem = "refers to itself"
            elif repeated > _MAX_REPEATED_VALUES:
                problem = f"aliases repeat more than {_MAX_REPEATED_VALUES:,} values"
        if problem:
            return (event.start_mark.line if event.start_mark else 0) + 1, problem
        values += 1
    return None
