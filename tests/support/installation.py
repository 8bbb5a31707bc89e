"""A configuration file and its log on either engine, reached only through the `gateway` command."""

import asyncio
import json
from contextlib import asynccontextmanager

from testbed.harness import COMMAND, GatewayProcess, run_command, serve_app
from testbed.scripted import ScriptedUpstream

ENGINES = ("sqlite", "postgres")
VIEWS = (
    "requests",
    "attempts",
    "messages",
    "conversations",
    "findings",
    "events",
    "distinct_messages",
    "request_messages",
)


class Installation:
    """The file names its log as ${LOG}, and its scripted upstreams `box` and `cloud` as ${BOX} and ${CLOUD}."""

    def __init__(self, folder, database, box, cloud, command):
        self.folder, self.box, self.cloud = folder, box, cloud
        self._env = {"LOG": database, "BOX": box.url, "CLOUD": cloud.url, "SEAL_KEY": "5eal" * 16}
        self._command = command
        self.gateway = GatewayProcess(folder, None, env=self._env, command=command)

    async def run(self, *arguments):
        options = {"cwd": self.folder, "env": self._env, "command": self._command}
        return await asyncio.to_thread(run_command, *arguments, **options)

    async def output(self, *arguments):
        done = await self.run(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    async def rows(self, *arguments):
        """What a command gives as lines of JSON."""
        format = () if arguments[0] == "export" else ("--format", "jsonl")
        return [json.loads(line) for line in (await self.output(*arguments, *format)).split("\n") if line]

    async def view(self, name):
        return await self.rows("sql", f"SELECT * FROM {name}")

    async def prune_all(self, setting):
        """Apply `keep_days` or `keep_bodies_days` to every request so far."""
        text = (self.folder / "config.yaml").read_text().replace("audit:\n", f"audit:\n  {setting}: 0.000001\n")
        (self.folder / "pruning.yaml").write_text(text)
        await asyncio.sleep(0.1)  # which is longer than that
        await self.output("prune", "--config", "pruning.yaml")


@asynccontextmanager
async def installed(folder, config_text, database="gateway.db", command=COMMAND):
    """Yields an Installation whose upstreams run, and whose gateway has not started yet."""
    (folder / "config.yaml").write_text(config_text)
    box, cloud = ScriptedUpstream(), ScriptedUpstream()
    runners = []
    for upstream in (box, cloud):
        runner, upstream.url = await serve_app(upstream.app())
        runners.append(runner)
    installation = Installation(folder, database, box, cloud, command)
    try:
        yield installation
    finally:
        await installation.gateway.close()
        for runner in runners:
            await runner.cleanup()
    gateway = installation.gateway
    assert gateway.process is None or "Traceback" not in gateway.log, gateway.log
