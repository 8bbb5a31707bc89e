"""`gateway serve`."""

from pathlib import Path

import click
from click.core import ParameterSource

from gateway.cli.options import config_option
from gateway.config.load import ConfigError, load_config, parse_config
from gateway.config.schema import Config
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, dumps


@click.command()
@config_option
@click.option("--llamacpp", metavar="URL", multiple=True, help="Use this llama.cpp server, without a file.")
@click.option("--tgi", metavar="URL", multiple=True, help="Use this TGI server, without a file.")
@click.option("--openai", metavar="URL", multiple=True, help="Use this base URL and OPENAI_API_KEY, without a file.")
@click.option("--replicate", is_flag=True, help="Use Replicate and REPLICATE_API_TOKEN, without a file.")
@click.option("--listen", metavar="HOST:PORT", help="Where to listen, in place of the file's `listen`.")
@click.option("--watch", is_flag=True, help="Reload the file whenever it is saved.")
def serve(config_path: Path, listen: str | None, watch: bool, replicate: bool, **urls: tuple[str, ...]) -> None:
    """Run the gateway."""
    from gateway.server.lifecycle import run

    upstreams: list[Json] = [
        {"name": f"{kind}-{number}" if number > 1 else kind, "type": kind, "url": url}
        | ({"api_key": "${OPENAI_API_KEY:-}"} if kind == "openai" else {})
        for kind in ("llamacpp", "tgi", "openai")
        for number, url in enumerate(urls[kind], 1)
    ]
    if replicate:
        upstreams.append({"name": "replicate", "type": "replicate"})
    if not upstreams:
        config, sha256 = load_config(config_path, listen)
        run(config, sha256, config_path, listen, watch)
    elif watch or click.get_current_context().get_parameter_source("config_path") is not ParameterSource.DEFAULT:
        raise UserError("Name the upstreams either with flags or in a file, not both.")
    else:
        run(_config_of(upstreams, listen), None, None, listen, False)


def _config_of(upstreams: list[Json], listen: str | None) -> Config:
    try:
        return parse_config(dumps({"upstreams": upstreams}), "flags", Path.cwd(), listen)
    except ConfigError as error:
        message = "\n".join(problem for _, problem in error.problems)
        for position, upstream in enumerate(upstreams):
            message = message.replace(f"upstreams[{position}].", f"--{upstream['type']} ")
            message = message.replace(f"upstreams[{position}]", f"--{upstream['type']}")
        raise UserError(message) from None
