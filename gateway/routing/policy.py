"""Which upstreams may serve a request, and in what order. It depends on the configuration alone.

The relay, `gateway route`, `check --against-log` and the list of models all decide with `plan`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from operator import attrgetter
from typing import NamedTuple

from gateway.config.schema import Config, Model, Rules, Team, Upstream
from gateway.core.call import Priority
from gateway.core.errors import ApiError
from gateway.core.patterns import first_match
from gateway.upstreams import adapter_class
from gateway.upstreams.providers.table import reports_costs

# All of a key or team that a plan rests on.
ROUTING_RULES = attrgetter("allow", "deny", "upstreams", "private_only", "priority")
_SHAPES_ANSWERS = attrgetter("name", "type", "url", "api", "headers", "drop_params", "capabilities")
_TOO_LOW = "not `private`, and a `low` request stays on its model's private upstreams"


class Target(NamedTuple):
    """A candidate's identity, which lasts through reloads."""

    model: str
    upstream: str


class Candidate(NamedTuple):
    model: str  # the name that clients use: the one requested, a split's or a fallback's
    upstream: Upstream
    settings: Model

    @property
    def target(self) -> Target:
        return Target(self.model, self.upstream.name)

    def digest_with(self, request_digest: bytes) -> str:
        """Of a request as it is answered here, so that no answer is cached past a change of what shaped it."""
        shaping = self.model, self.settings, _SHAPES_ANSWERS(self.upstream)
        return sha256(request_digest + ascii(shaping).encode()).hexdigest()


class Exclusion(NamedTuple):
    model: str
    upstream: str
    reason: str
    is_for_this_key: bool  # the upstream does serve the model


@dataclass(frozen=True, slots=True)
class Plan:
    model: str
    # Tried in order. The members of a stage are one pool, or one upstream alone.
    stages: list[list[Candidate]]
    exclusions: list[Exclusion]
    is_forbidden: bool
    is_drained: bool  # an upstream would be in it, but is not enabled
    guard: str | None  # the guard that kept an upstream out of it
    is_too_low: bool  # the request's priority kept one out

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for stage in self.stages for candidate in stage]

    def candidates_for(self, *models: str | None) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.model in models]

    def refusal(self) -> ApiError:
        """The error for a plan without stages."""
        if self.is_drained:
            return ApiError(503, f"No upstream that serves the model '{self.model}' is enabled", "upstream_disabled")
        if self.guard:
            message = f"The guard '{self.guard}' keeps this request private, and no private upstream serves its model"
            return ApiError(403, message, "blocked_by_guard")
        if self.is_too_low:
            message = f"A low request for '{self.model}' may use only private upstreams, and this key may use none"
            return ApiError(403, message, "model_not_allowed", param="model")
        if self.is_forbidden:
            return ApiError(403, f"This key may not use the model '{self.model}'", "model_not_allowed", param="model")
        return ApiError(404, f"No upstream serves the model '{self.model}'", "model_not_found", param="model")


def plan(
    config: Config,
    model: str,
    keys: Sequence[Rules] = (),
    also: Sequence[str] = (),
    guard: str | None = None,
    is_low: bool = False,
    side: str | None = None,
) -> Plan:
    """The plan that all of `keys`, and the teams among them, allow.

    `also` is the request's own `models` list, and `guard` names the guard that keeps the request private.
    `side` is the model that a split puts ahead of the one that was named.
    """
    stages: dict[tuple[str, str | int], list[Candidate]] = {}
    exclusions = []
    is_drained = False
    narrowed_by = None
    stays_private = (is_low or priority_of(keys) is Priority.LOW) and has_private_upstream(config, model)
    for name in dict.fromkeys((side or model, model, *config.routing.fallbacks.get(model, ()))):
        for position, upstream in enumerate(config.upstreams):
            stage = stages.setdefault((name, upstream.pool or position), [])
            settings = settings_at(upstream, name)
            if isinstance(settings, str):
                exclusions.append(Exclusion(name, upstream.name, settings, False))
            elif reason := _restriction(keys, upstream, model, name, settings) or _unlisted(keys, upstream, also):
                exclusions.append(Exclusion(name, upstream.name, reason, True))
            elif guard and not upstream.private:
                reason = f"not `private`, and the guard '{guard}' keeps the request private"
                exclusions.append(Exclusion(name, upstream.name, reason, True))
                narrowed_by = guard
            elif stays_private and not upstream.private:
                exclusions.append(Exclusion(name, upstream.name, _TOO_LOW, True))
            elif not upstream.enabled:
                exclusions.append(Exclusion(name, upstream.name, "it has `enabled: false`", False))
                is_drained = True
            else:
                stage.append(Candidate(name, upstream, settings))
    is_forbidden = any(key_refusal(key, model) for key in keys) or any(each.is_for_this_key for each in exclusions)
    is_too_low = any(each.reason is _TOO_LOW for each in exclusions)
    usable = [stage for stage in stages.values() if stage]
    return Plan(model, usable, exclusions, is_forbidden, is_drained, narrowed_by, is_too_low)


def sides_of(config: Config, model: str) -> dict[str, float]:
    """The other models to which a split sends some of this one's conversations, with their shares."""
    return {side: share for side, share in config.routing.splits.get(model, {}).items() if share and side != model}


def priority_of(keys: Sequence[Rules]) -> Priority:
    """The lowest that a key or its team names."""
    return max((Priority[key.priority.upper()] for key in keys if key.priority), default=Priority.NORMAL)


def has_private_upstream(config: Config, model: str) -> bool:
    """Whether the file gives the model one, enabled or not."""
    return any(upstream.private and serves(upstream, model) for upstream in config.upstreams)


def serves(upstream: Upstream, name: str) -> bool:
    return not isinstance(settings_at(upstream, name), str)


def is_served(config: Config, name: str) -> bool:
    return any(serves(upstream, name) for upstream in config.upstreams)


def settings_at(upstream: Upstream, name: str) -> Model | str:
    """The upstream's settings for a model, or the reason that it does not serve it."""
    settings = upstream.models.get(name)
    if settings is None:
        if (upstream.models or upstream.allow) and not first_match(upstream.allow or (), name):
            return "not in its `models` or `allow`"
        settings = Model(name=name)
    if pattern := _denial(upstream.deny, name, settings.name):
        return f"its `deny` has '{pattern}'"
    if not adapter_class(upstream).accepts_name(settings.name):
        return f"not the form of a {upstream.type} model's name"
    return settings


def second_model(keys: Sequence[Rules], upstream: Upstream, name: str | None) -> str | None:
    """The upstream's name for a model that a request names besides its own, or None if it is not allowed.

    Without a name the provider picks one, so every model must be allowed.
    """
    if name is None and (upstream.deny or any(key.deny for key in keys)):
        return None
    name = "*" if name is None else name  # which only a pattern for every name matches
    settings = settings_at(upstream, name)
    if isinstance(settings, str) or any(key_refusal(key, name, settings.name) for key in keys):
        return None
    return settings.name


def needs_prices(upstream: Upstream) -> bool:
    """Whether a budget may use only those of its models that have a price."""
    return not (upstream.private or reports_costs(upstream.type))


def key_refusal(key: Rules, name: str, upstream_name: str | None = None) -> str | None:
    if key.allow is not None and not first_match(key.allow, name):
        return f"'{name}' is not in the {_noun(key)}'s `allow`"
    if pattern := _denial(key.deny, name, upstream_name or name):
        return f"the {_noun(key)}'s `deny` has '{pattern}'"
    return None


def _restriction(keys: Sequence[Rules], upstream: Upstream, requested: str, name: str, settings: Model) -> str | None:
    for key in keys:
        if reason := key_refusal(key, requested) or key_refusal(key, name, settings.name):
            return reason
        if key.upstreams is not None and upstream.name not in key.upstreams:
            return f"not in the {_noun(key)}'s `upstreams`"
        if key.private_only and not upstream.private:
            return f"not `private`, and the {_noun(key)} is `private_only`"
    return None


def _unlisted(keys: Sequence[Rules], upstream: Upstream, names: Sequence[str]) -> str | None:
    is_allowed = all(second_model(keys, upstream, name) is not None for name in names)
    return None if is_allowed else "a name in the request's `models` is not allowed"


def _noun(rules: Rules) -> str:
    return "team" if isinstance(rules, Team) else "key"


def _denial(patterns: tuple[str, ...], *names: str) -> str | None:
    """A denied name stays denied with any suffixes, as in `model:free:nitro`."""
    return first_match(patterns, *names, ending=r"(?::|\Z)") if patterns else None
