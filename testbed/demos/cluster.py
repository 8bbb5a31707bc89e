"""What `scripts/cluster` does once it has its virtual environment."""

import asyncio
import secrets
import shlex
import signal
import sys
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import click

from testbed.harness import GatewayProcess, running_llama_server
from testbed.postgres import running_postgres

MODEL = "smollm2"
REQUESTS_PER_MINUTE = 4
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@click.command()
@click.option("--once", is_flag=True, help="Exit after the first answers.")
def cluster(once):
    """Start PostgreSQL, a real model and three gateways on loopback. All their data is deleted at the end."""
    click.echo("Starting PostgreSQL, llama-server and three gateways")
    with (
        suppress(KeyboardInterrupt, asyncio.CancelledError),
        tempfile.TemporaryDirectory(prefix="gateway-cluster-") as folder,
        running_postgres() as postgres,
        running_llama_server("-c", "2048", "-np", "2", "--alias", MODEL) as llama_url,
    ):
        asyncio.run(serve(Path(folder), postgres.url(), llama_url, once))


async def serve(folder, database, llama_url, once):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    admin, limited = (f"sk-{secrets.token_hex(12)}" for _ in range(2))
    config = {
        "audit": {"database": database},
        "upstreams": [{"name": "local", "type": "llamacpp", "url": llama_url}],
        "managed_keys": True,
        "keys": [
            {"name": "admin", "key": admin, "roles": ["admin"]},
            {"name": "limited", "key": limited, "requests_per_minute": REQUESTS_PER_MINUTE},
        ],
    }
    async with AsyncExitStack() as stack:
        nodes = []
        for name in ("node-1", "node-2", "node-3"):
            (folder / name).mkdir()
            nodes.append(GatewayProcess(folder / name, config | {"node": name}))
            stack.push_async_callback(nodes[-1].close)
        await asyncio.gather(*(node.start() for node in nodes))
        click.secho(f"\nOne key may make {REQUESTS_PER_MINUTE} requests a minute, whichever gateway it asks", bold=True)
        for node in nodes * 2:
            reply = await node.chat(limited, model=MODEL, messages=QUESTION, max_tokens=8, temperature=0)
            said = reply.text if reply.status == 200 else reply.json["error"]["message"]
            click.echo(f"  {node.config['node']}  {reply.status}  {said!r}")
        if not once:
            show_next_steps(nodes, admin)
            await asyncio.Event().wait()


def show_next_steps(nodes, admin):
    click.secho("\nThe gateways", bold=True)
    for node in nodes:
        click.echo(f"  {node.config['node']}  {node.url}/v1  {node.url}/ui  process {node.process.pid}")
    command = shlex.join(
        [str(Path(sys.executable).with_name("gateway")), "logs", "--config", str(nodes[0].config_path)]
    )
    click.echo(f"\nThe admin key is {admin}, and the model is {MODEL}. To follow the log of all three:")
    click.echo(f"  {command} --follow")
    click.echo("Kill one of the processes, and the others carry on. Ctrl-C stops everything and deletes the log.")


if __name__ == "__main__":
    cluster()
