"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path

import click

Command = Callable[..., None]

config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default="config.yaml",
    show_default=True,
    help="The configuration file.",
)
format_option = click.option(
    "--format", type=click.Choice(("table", "csv", "jsonl")), default="table", show_default=True
)


def is_config_given() -> bool:
    return click.get_current_context().get_parameter_source("config_path") is not click.core.ParameterSource.DEFAULT
