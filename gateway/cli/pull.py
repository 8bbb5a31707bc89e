"""`gateway pull`: fetch and verify model files ahead of their first use."""

import asyncio
from pathlib import Path

import click
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from gateway.cli.options import config_option
from gateway.config.reader import suggest
from gateway.core.errors import UserError
from gateway.local.download import FileError, ModelFile, files_of
from gateway.local.settings import GgufSettings, file_of
from gateway.server.configuration import load_config


@click.command()
@click.argument("model", required=False)
@config_option
def pull(model: str | None, config_path: Path) -> None:
    """Download and verify local model files: those of MODEL, or all."""
    config, _ = load_config(config_path)
    local = [(name, each) for upstream in config.upstreams for name, each in upstream.models.items() if file_of(each)]
    if not local:
        raise UserError(f"No model in {config_path} has a `file`, so there is nothing to pull.")
    wanted = dict.fromkeys(file_of(each) for name, each in local if model in (None, name))
    if not wanted:
        raise UserError(f"'{model}' is not a model with a `file`{suggest(model or '', dict(local))}")
    files = files_of([each for _, each in local])
    problems = []
    for path in filter(None, wanted):
        try:
            click.echo(f"{path}: {_pull(files[path])}")
        except FileError as error:
            problems.append(f"{path.parent}: {error}")
    if problems:
        raise UserError("\n".join(problems))


def _pull(model: GgufSettings) -> str:
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True)) as bars:
        tasks: dict[str, TaskID] = {}

        def show(phase: str, done: int, total: int | None) -> None:
            if phase not in tasks:
                tasks[phase] = bars.add_task(f"{file.path.name}: {phase}", total=total, completed=done)
            bars.update(tasks[phase], completed=done, total=total)

        file = ModelFile(model, show)
        was_downloaded = asyncio.run(file.provide())
    check = "verified" if model.sha256 or model.md5 else "not verified, as it has no `sha256`"
    return f"{'downloaded' if was_downloaded else 'already here'}, {check}"
