"""`gateway serve`."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import click

from gateway.cli.options import config_option, is_config_given
from gateway.config.load import ConfigError
from gateway.config.reader import suggest
from gateway.config.schema import Config
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, dumps
from gateway.server.configuration import load_config, parse_config
from gateway.server.lifecycle import run
from gateway.upstreams import TYPES


class _Flagged(NamedTuple):
    flag: str
    settings: Json  # of the upstream that it names


@click.command()
@config_option
@click.option("--upstream", "named", metavar="TYPE[=URL]", multiple=True, help="Use this upstream, without a file.")
@click.option("--llamacpp", metavar="URL", multiple=True, help="Use this llama.cpp server, without a file.")
@click.option("--tgi", metavar="URL", multiple=True, help="Use this TGI server, without a file.")
@click.option("--openai", metavar="URL", multiple=True, help="Use this base URL and OPENAI_API_KEY, without a file.")
@click.option("--replicate", is_flag=True, help="Use Replicate and REPLICATE_API_TOKEN, without a file.")
@click.option("--listen", metavar="HOST:PORT", help="Where to listen, in place of the file's `listen`.")
@click.option("--watch", is_flag=True, help="Reload the file whenever it is saved.")
def serve(
    config_path: Path, listen: str | None, watch: bool, named: tuple[str, ...], replicate: bool, **urls: tuple[str, ...]
) -> None:
    """Run the gateway."""
    flagged = [_named(value) for value in named]
    for kind in ("llamacpp", "tgi", "openai"):
        key = {"api_key": "${OPENAI_API_KEY:-}"} if kind == "openai" else {}
        flagged += (_Flagged(f"--{kind}", {"type": kind, "url": url} | key) for url in urls[kind])
    if replicate:
        flagged.append(_Flagged("--replicate", {"type": "replicate"}))
    if not flagged:
        config, sha256 = load_config(config_path, listen)
        run(config, sha256, config_path, listen, watch)
    elif watch or is_config_given():
        raise UserError("Name the upstreams either with flags or in a file, not both.")
    else:
        run(_config_of(flagged, listen), None, None, listen, False)


def _named(value: str) -> _Flagged:
    kind, has_url, url = value.partition("=")
    if kind not in TYPES:
        raise UserError(f"--upstream takes TYPE or TYPE=URL, and that is not a type{suggest(kind, sorted(TYPES))}")
    return _Flagged(f"--upstream {kind}", {"type": kind} | ({"url": url} if has_url else {}))


def _config_of(flagged: list[_Flagged], listen: str | None) -> Config:
    counts: Counter[str] = Counter()
    upstreams = []
    for _, settings in flagged:
        kind = settings["type"]
        counts[kind] += 1
        upstreams.append({"name": f"{kind}-{counts[kind]}" if counts[kind] > 1 else kind} | settings)
    try:
        return parse_config(dumps({"upstreams": upstreams}), "flags", Path.cwd(), listen)
    except ConfigError as error:
        message = "\n".join(problem for _, problem in error.problems)
        for position, (flag, _) in enumerate(flagged):
            message = message.replace(f"upstreams[{position}].", f"{flag} ").replace(f"upstreams[{position}]", flag)
        raise UserError(message) from None
