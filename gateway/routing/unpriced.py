"""Finds the models that a budget keeps a key from, because they have no price."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product

from gateway.config.schema import Config, Key, Quota, Rules, Team, Upstream
from gateway.prices.price_list import PriceList
from gateway.routing.policy import ROUTING_RULES, needs_prices, plan

# Stands for a wildcard in a sample name. No pattern spells it out, so only another wildcard matches it.
_ANY = "\ue000"
_MAX_OWNERS_NAMED = 3


def budget_warnings(config: Config, keys: Sequence[Key]) -> Iterator[str]:
    """One for each upstream and set of models."""
    teams = {team.name: team for team in config.teams}
    by_rules: dict[tuple[object, ...], dict[str, list[str]]] = {}
    owners: dict[tuple[str, ...], list[str]] = {}
    everyone: list[Rules] = [*config.teams, *keys]
    for owner in everyone:
        if _has_budget(owner) or _has_budget(owner.per_user):
            rules = [owner, teams[owner.team]] if isinstance(owner, Key) and owner.team in teams else [owner]
            if (alike := tuple(map(ROUTING_RULES, rules))) not in by_rules:
                by_rules[alike] = unpriced_models(config, rules)
            for upstream, models in by_rules[alike].items():
                kind = "team" if isinstance(owner, Team) else "key"
                owners.setdefault((upstream, *models), []).append(f"{kind} '{owner.name}'")
    for (upstream, *models), names in owners.items():
        more = f" and {len(names) - _MAX_OWNERS_NAMED} more" if len(names) > _MAX_OWNERS_NAMED else ""
        yield (
            f"under the budget of {', '.join(names[:_MAX_OWNERS_NAMED])}{more}, '{upstream}' is passed over for what"
            f" has no price there: {', '.join(map(repr, models))}. Give each a `price`, or set `private: true` if the"
            " upstream is your own"
        )


def unpriced_models(config: Config, rules: Sequence[Rules]) -> dict[str, list[str]]:
    """By upstream, the names and patterns that `rules` allow there, and that need a price which they lack."""
    found: dict[str, dict[str, None]] = {}
    price_lists = {upstream.name: PriceList(upstream) for upstream in config.upstreams if needs_prices(upstream)}
    names = [name for upstream in config.upstreams for name in _sample_names(upstream, rules)]
    for name in dict.fromkeys((*names, *config.routing.fallbacks)):
        for model, upstream, _ in plan(config, name, rules).candidates:
            prices = price_lists.get(upstream.name)
            # Under a pattern, a provider's real models are in its catalogue.
            if prices and not (prices.catalogue and _ANY in model) and prices.tariff(model) is None:
                found.setdefault(upstream.name, {})[model.replace(_ANY * 2, "*").replace(_ANY, "?")] = None
    return {upstream: ["*"] if "*" in models else list(models) for upstream, models in found.items()}


def _has_budget(quota: Quota | None) -> bool:
    return bool(quota and quota.budget)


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
