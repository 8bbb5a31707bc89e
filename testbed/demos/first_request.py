"""What `scripts/demo` does once it has its virtual environment."""

import http.client
import json
import os
import shlex
import signal
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import click
import yaml

from gateway.local import watchdog
from gateway.local.process import free_port
from testbed.provision import llama_server, small_model

MODEL = "smollm2"
QUESTION = "What is the capital of France?"
COLUMNS = "id, model, upstream, outcome, prompt_tokens, completion_tokens, duration_ms, response_text"
GATEWAY = Path(sys.executable).with_name("gateway")


@click.command()
@click.option("--once", is_flag=True, help="Exit after the first answer.")
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    default=".cache/demo",
    show_default=True,
    help="Where the configuration and the log go, from the repository's root.",
)
def demo(once: bool, directory: Path) -> None:
    """Ask a real model a question through the gateway, show its row in the log, and keep serving."""
    try:
        command, model = llama_server(), small_model()
    except Exception as error:  # rattler and the model hub each have their own
        raise click.ClickException(f"llama.cpp or the model could not be fetched: {error}") from None
    port = free_port()
    config = write_config(directory.absolute(), port, command, model)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    click.echo("Starting the gateway, which starts llama-server at the first request")
    with suppress(KeyboardInterrupt), serving(config, port) as gateway:
        click.secho(f"\n> {QUESTION}", bold=True)
        show_row(directory / "gateway.db", ask(port))
        show_next_steps(config, None if once else port)
        if not once:
            raise stopped(gateway, config)


def write_config(directory: Path, port: int, command: Path, model: Path) -> Path:
    upstream = {
        "name": "local",
        "type": "llamacpp",
        "launch": {"command": str(command)},
        "models": {MODEL: {"file": str(model), "context_size": 4096, "defaults": {"max_tokens": 256}}},
    }
    config = directory / "config.yaml"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        config.write_text(yaml.safe_dump({"listen": f"127.0.0.1:{port}", "upstreams": [upstream]}, sort_keys=False))
    except OSError as error:
        raise click.ClickException(f"{config} cannot be written: {error.strerror}") from None
    return config


@contextmanager
def serving(config: Path, port: int) -> Iterator[subprocess.Popen]:
    # Leaving the block closes the watchdog's pipe, and so does this process's death.
    command = [sys.executable, "-I", watchdog.__file__, GATEWAY, "serve", "--config", config]
    with (
        config.with_name("gateway.log").open("wb") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True) as gateway,
    ):
        while not is_up(port):
            if gateway.poll() is not None:
                raise stopped(gateway, config)
            time.sleep(0.05)
        yield gateway


def stopped(gateway: subprocess.Popen, config: Path) -> click.ClickException:
    """Wait for the gateway to end, and say why it did."""
    gateway.wait()
    output = config.with_name("gateway.log").read_text(errors="replace")
    return click.ClickException(f"the gateway stopped:\n{output[-2000:]}")


def is_up(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status > 0
    return False


def ask(port: int) -> str:
    """Print the answer as it arrives, and return the request's id."""
    body = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "stream": True}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
        reply = connection.getresponse()
        if reply.status != 200:
            raise click.ClickException(json.load(reply)["error"]["message"])
        for line in reply:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise click.ClickException(chunk["error"]["message"])
                click.echo("".join(choice["delta"].get("content") or "" for choice in chunk["choices"]), nl=False)
        click.echo()
        return reply.headers["x-request-id"]


def show_row(database: Path, request_id: str) -> None:
    query = f"SELECT {COLUMNS} FROM requests WHERE id = ? AND outcome != 'running'"
    with closing(sqlite3.connect(database)) as connection:
        for _ in range(200):  # the final update follows the reply by a moment
            if row := connection.execute(query, (request_id,)).fetchone():
                break
            time.sleep(0.05)
        else:
            raise click.ClickException(f"request {request_id} was not finished in {database}")
    click.secho("\nIts row in the log's `requests` view:", bold=True)
    for name, value in zip(COLUMNS.split(", "), row, strict=True):
        click.echo(f"  {name:<18} {value}")


def show_next_steps(config: Path, port: int | None) -> None:
    query = "SELECT started_at, model, outcome, response_text FROM requests"
    click.secho("\nQuery the log, from the repository's root:", bold=True)
    click.echo(f"  {shlex.join([os.path.relpath(GATEWAY), 'sql', '--config', os.path.relpath(config), query])}")
    if port:
        url = f"http://127.0.0.1:{port}"
        body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": "Name three colours."}]})
        click.secho("\nAsk your own question:", bold=True)
        click.echo(f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d {shlex.quote(body)}")
        click.secho("\nGet a link to the dashboard:", bold=True)
        click.echo(f"  {shlex.join([os.path.relpath(GATEWAY), 'dashboard', '--config', os.path.relpath(config)])}")
        click.echo("\nServing until Ctrl-C.")


if __name__ == "__main__":
    demo(prog_name="scripts/demo")
