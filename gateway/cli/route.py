"""`gateway route`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import click

from gateway.cli.keys import managed_keys_of
from gateway.cli.options import config_option
from gateway.cli.output import one_line
from gateway.config.reader import suggest
from gateway.config.schema import Config, Rules
from gateway.core.errors import UserError
from gateway.keys.keyring import INACTIVE_WORDING, inactive_state
from gateway.prices.price_list import PriceList
from gateway.routing.policy import Candidate, plan, sides_of
from gateway.server.configuration import load_config

_RulesT = TypeVar("_RulesT", bound=Rules)


@click.command()
@click.argument("model")
@click.option("--key", "key_name", metavar="NAME", help="Apply this key's rules, and its team's.")
@click.option("--team", "team_name", metavar="NAME", help="Apply this team's rules, in place of the key's team's.")
@click.option("--guard", "guard_name", metavar="NAME", help="As for a request in which this guard finds something.")
@config_option
def route(model: str, key_name: str | None, team_name: str | None, guard_name: str | None, config_path: Path) -> None:
    """Explain where a request for MODEL would go, and why not elsewhere.

    This is what the file allows. Health, free slots, capabilities and budgets then narrow it for each request.
    """
    config, _ = load_config(config_path)
    rules = _rules(config, config_path, key_name, team_name)
    guard = _keeper(config, config_path, guard_name) if guard_name else None
    decided = plan(config, model, rules, guard=guard)
    if decided.stages:
        for side, share in sides_of(config, model).items():
            candidates = plan(config, model, rules, guard=guard, side=side).candidates_for(side)
            names = ", ".join(each.upstream.name for each in candidates)
            fate = f"go first to {side}, at {names}" if names else f"would go to {side}, but it is not allowed"
            click.echo(one_line(f"{share:g}% of conversations {fate}"))
        click.echo("Tried in this order:")
    for number, stage in enumerate(decided.stages, 1):
        for candidate in stage:
            click.echo(one_line(f"  {number}. {candidate.upstream.name}: {_describe(candidate, model)}"))
    if decided.exclusions:
        click.echo("Not tried:")
    for name, upstream, reason, _ in decided.exclusions:
        click.echo(one_line(f"  {upstream}{'' if name == model else f' (fallback {name})'}: {reason}"))
    if not decided.stages:
        refusal = decided.refusal()
        raise UserError(one_line(f"{refusal.status} {refusal.code}: {refusal}"))


def _rules(config: Config, path: Path, key_name: str | None, team_name: str | None) -> list[Rules]:
    def find(kind: str, name: str, sections: Sequence[_RulesT]) -> _RulesT:
        by_name = {section.name: section for section in sections}
        if name not in by_name:
            raise UserError(f"{path} has no {kind} '{name}'{suggest(name, by_name) if by_name else '.'}")
        if state := inactive_state(by_name[name]):
            raise UserError(f"401 invalid_api_key: The {kind} '{name}' {INACTIVE_WORDING[state]}")
        return by_name[name]

    rules: list[Rules] = []
    if key_name is not None:
        managed = managed_keys_of(config).by_name.get(key_name)
        if managed and managed.stored.revoked_at:
            raise UserError(f"401 invalid_api_key: The key '{key_name}' was revoked")
        key = find("key", key_name, [managed.key] if managed else config.keys or ())
        rules.append(key)
        team_name = key.team if team_name is None else team_name
    if team_name is not None:
        rules.append(find("team", team_name, config.teams))
    return rules


def _keeper(config: Config, path: Path, name: str) -> str | None:
    """The guard's name, if it keeps a request private."""
    actions = {guard.name: guard.action for guard in config.guards}
    if name not in actions:
        raise UserError(f"{path} has no guard '{name}'{suggest(name, actions) if actions else '.'}")
    if actions[name] == "block":
        raise UserError(f"403 blocked_by_guard: The guard '{name}' blocks such a request")
    return name if actions[name] == "keep_private" else None


def _describe(candidate: Candidate, requested: str) -> str:
    model, upstream, settings = candidate
    notes = [settings.name, "private" if upstream.private else "not private"]
    if model != requested:
        notes.append(f"fallback {model}")
    if upstream.pool:
        notes.append(f"pool {upstream.pool} with weight {upstream.weight:g}")
    if (tariff := PriceList(upstream).tariff(model)) and not tariff.is_free:
        notes.append("priced")
    return ", ".join(notes)
