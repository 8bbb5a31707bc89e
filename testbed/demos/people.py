"""What `scripts/demo --people` does: four people, a real OpenID provider and a real model."""

import asyncio
import re
import signal
import tempfile
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from urllib.parse import urlencode

import click

from testbed.harness import GatewayProcess, free_port, running_llama_server
from testbed.identity_provider import PEOPLE, running_identity_provider

MODEL = "smollm2"
QUESTION = "What is the capital of France?"


@click.command()
@click.option("--people", is_flag=True, expose_value=False, help="Show single sign-on, roles and readings.")
@click.option("--once", is_flag=True, help="Exit after the walk.")
def demo(once):
    """Start an OpenID provider, a real model and a gateway on loopback. All their data is deleted at the end."""
    click.echo("Starting an OpenID provider, llama-server and the gateway")
    with (
        suppress(KeyboardInterrupt, asyncio.CancelledError),
        tempfile.TemporaryDirectory(prefix="gateway-people-") as folder,
        running_llama_server("-c", "2048", "--alias", MODEL) as llama_url,
    ):
        asyncio.run(serve(Path(folder), llama_url, once))


async def serve(folder, llama_url, once):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    address = f"127.0.0.1:{free_port()}"
    async with AsyncExitStack() as stack:
        provider = await stack.enter_async_context(running_identity_provider(folder, f"http://{address}"))
        models = {MODEL: {"price": {"input": 100, "output": 400}}}
        config = {
            "listen": address,
            "upstreams": [{"name": "local", "type": "llamacpp", "url": llama_url, "models": models}],
            "teams": [{"name": "research", "per_user": {"budget": {"month": 5}}}],
            "sso": provider.settings(),
        }
        gateway = GatewayProcess(folder, config)
        stack.push_async_callback(gateway.close)
        await gateway.start()
        await walk(gateway, {login: await provider.cookie(login, gateway.url) for login in PEOPLE})
        if not once:
            click.secho(f"\nBe any of them at {gateway.url}/ui", bold=True)
            click.echo(f"The file is {gateway.config_path}. Ctrl-C stops everything and deletes the log.")
            await asyncio.Event().wait()


async def walk(gateway, cookies):
    """Whatever it says, it has read from that person's pages."""

    async def page(login, path):
        return (await gateway.get(path, headers=cookies[login])).body.decode()

    async def submit(login, path, **fields):
        fields["token"] = re.search(r'name="token" value="(\w+)"', await page(login, "/ui/me"))[1]
        return (await gateway.post(path, urlencode(fields).encode(), headers=cookies[login])).body.decode()

    async def show_prompt(login):
        is_shown = QUESTION in await page(login, f"/ui/requests/{reply.id}")
        click.echo(f"  The prompt: {repr(QUESTION) if is_shown else 'not shown'}")

    click.secho("\nThe researcher signs in, makes a key and calls a model", bold=True)
    made = await submit("researcher", "/ui/me", action="add", label="laptop")
    secret, name = re.search(r"sk-gw-[\w-]+", made)[0], re.search(r"sso\.[0-9a-f]+", made)[0]
    asked = {"model": MODEL, "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 8, "temperature": 0}
    reply = await gateway.chat(secret, **asked)
    click.echo(f"  {name}: {reply.text!r}")

    click.secho("\nTheir lead sees the key's spend, and revokes it", bold=True)
    click.echo(f"  {row_with(name, await page('lead', '/ui/keys'))}")
    await show_prompt("lead")
    await submit("lead", "/ui/keys", action="revoke", name=name, confirmed="on")
    click.echo(f"  The next call: {(await gateway.chat(secret, **asked)).json['error']['message']}")

    click.secho("\nFinance sees each team's requests, tokens and cost", bold=True)
    click.echo(f"  {row_with('team=research', await page('finance', '/ui'))}")
    await show_prompt("finance")

    click.secho("\nThe auditor reads the prompt", bold=True)
    await show_prompt("auditor")

    click.secho("\nThe researcher sees that they did", bold=True)
    click.echo(f"  {row_with('auditor@', await page('researcher', '/ui/me'))}")


def row_with(part, markup):
    row = next(row for row in re.findall(r"<tr>.*?</tr>", markup, re.DOTALL) if part in row)
    return "  ".join(filter(None, map(str.strip, re.split(r"<[^>]*>", row))))


if __name__ == "__main__":
    demo()
