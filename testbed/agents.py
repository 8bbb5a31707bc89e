"""Runs the real Claude Code and Codex in an empty home, with every call to the outside switched off.

Their proxy is a server on loopback that forwards nothing, so a call that a later version adds fails the test.
"""

import asyncio
import os
import subprocess

from testbed.provision import claude_code, codex

_CLAUDE_CODE_SWITCHES = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL",
    "DISABLE_AUTOUPDATER",
    "DISABLE_ERROR_REPORTING",
    "DISABLE_TELEMETRY",
)
_CODEX_SWITCHES = (
    "analytics.enabled=false",
    "check_for_update_on_startup=false",
    "features.apps=false",
    "features.plugins=false",
    "feedback.enabled=false",
    "otel.metrics_exporter=none",
)


class ClaudeCode:
    """`settings` are lines of shell that export its variables. They may use $GATEWAY_KEY."""

    def __init__(self, home, key, settings):
        self.home, self.key, self.settings = home, key, settings

    async def run(self, *arguments):
        """Run `claude --print`, and return what it printed."""
        command = ["sh", "-c", f'{self.settings}\nexec "$@"', "sh", claude_code(), "--print", *arguments]
        return await _run(command, self.home, dict.fromkeys(_CLAUDE_CODE_SWITCHES, "1") | {"GATEWAY_KEY": self.key})


class Codex:
    """`settings` are its config.toml, whose `env_key` may be GATEWAY_KEY."""

    def __init__(self, home, key, settings):
        self.home, self.key, self.settings = home, key, settings

    async def run(self, *arguments):
        """Run `codex exec`, and return what it printed."""
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex/config.toml").write_text(self.settings)
        switches = [f"--config={switch}" for switch in _CODEX_SWITCHES]
        command = [codex(), "exec", "--skip-git-repo-check", *switches, *arguments]
        return await _run(command, self.home, {"GATEWAY_KEY": self.key})


async def _run(command, home, variables):
    outside_calls = []

    async def refuse(reader, writer):
        outside_calls.append(await reader.readline())
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as proxy:
        address = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        proxies = {"http_proxy": address, "https_proxy": address, "all_proxy": address, "no_proxy": "127.0.0.1"}
        proxies |= {name.upper(): value for name, value in proxies.items()}
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)} | proxies | variables
        options = {"cwd": home, "env": env, "stdin": subprocess.DEVNULL, "text": True, "timeout": 100}
        result = await asyncio.to_thread(subprocess.run, command, capture_output=True, **options)
    assert not outside_calls, f"It tried to reach the outside: {outside_calls}"
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()
