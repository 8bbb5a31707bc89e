"""`gateway route`."""

from pathlib import Path

import click

from gateway.cli.options import config_option
from gateway.config.load import load_config
from gateway.config.reader import suggest
from gateway.core.errors import UserError
from gateway.routing.policy import Candidate, plan


@click.command()
@click.argument("model")
@click.option("--key", "key_name", metavar="NAME", help="Apply this key's rules.")
@config_option
def route(model: str, key_name: str | None, config_path: Path) -> None:
    """Explain where a request for MODEL would go, and why not elsewhere.

    This is what the file allows. Health, free slots, capabilities and budgets then narrow it for each request.
    """
    config, _ = load_config(config_path)
    keys = {key.name: key for key in config.keys or ()}
    if key_name is not None and key_name not in keys:
        raise UserError(f"{config_path} has no key '{key_name}'{suggest(key_name, keys) if keys else '.'}")
    decided = plan(config, model, [keys[key_name]] if key_name else [])
    if decided.stages:
        click.echo("Tried in this order:")
    for number, stage in enumerate(decided.stages, 1):
        for candidate in stage:
            click.echo(f"  {number}. {candidate.upstream.name}: {_describe(candidate, model)}")
    if decided.exclusions:
        click.echo("Not tried:")
    for name, upstream, reason, _ in decided.exclusions:
        click.echo(f"  {upstream}{'' if name == model else f' (fallback {name})'}: {reason}")
    if not decided.stages:
        refusal = decided.refusal()
        raise UserError(f"{refusal.status} {refusal.code}: {refusal}")


def _describe(candidate: Candidate, requested: str) -> str:
    model, upstream, settings = candidate
    notes = [settings.name, "private" if upstream.private else "not private"]
    if model != requested:
        notes.append(f"fallback {model}")
    if upstream.pool:
        notes.append(f"pool {upstream.pool} with weight {upstream.weight:g}")
    if settings.is_priced:
        notes.append("priced")
    return ", ".join(notes)
