"""Finds the models that a key could spend money on without its budget noticing."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product

from gateway.config.schema import Config, Rules, Upstream
from gateway.routing.policy import plan

# Stands for a wildcard in a sample name. No pattern spells it out, so only another wildcard matches it.
_ANY = "\ue000"


def unpriced_models(config: Config, rules: Sequence[Rules]) -> dict[str, list[str]]:
    """By upstream, the names and patterns that `rules` allow there, where it is not private and has no price."""
    found: dict[str, dict[str, None]] = {}
    names = [name for upstream in config.upstreams for name in _sample_names(upstream, rules)]
    for name in dict.fromkeys((*names, *config.routing.fallbacks)):
        for stage in plan(config, name, list(rules)).stages:
            for model, upstream, settings in stage:
                if not upstream.private and settings.price is None:
                    found.setdefault(upstream.name, {})[model.replace(_ANY * 2, "*").replace(_ANY, "?")] = None
    return {upstream: ["*"] if "*" in models else list(models) for upstream, models in found.items()}


def _sample_names(upstream: Upstream, rules: Sequence[Rules]) -> Iterator[str]:
    yield from upstream.models
    # Some types serve only names of the form owner/model.
    served = upstream.allow or (() if upstream.models else ("*", "*/*"))
    for patterns in product(served, *(each.allow or ("*",) for each in rules)):
        yield reduce(_overlap, patterns).replace("*", _ANY * 2).replace("?", _ANY)


def _overlap(first: str, second: str) -> str:
    """A pattern for names that match both, if there are any. The policy then decides whether they do."""
    for pattern in (first, second):
        if "*" not in pattern:
            return pattern
    (head, *middle, tail), (other_head, *other_middle, other_tail) = first.split("*"), second.split("*")
    return "*".join((max(head, other_head, key=len), *middle, *other_middle, max(tail, other_tail, key=len)))
