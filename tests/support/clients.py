"""What the tests of docs/guides/clients.md share."""

import os
import re
import shutil

import pytest

from testbed.agents import ClaudeCode, Codex
from testbed.harness import ROOT

KEY = "a-key-for-the-client-examples"
_PROGRAMS = os.environ.get("GATEWAY_TEST_AGENTS", "")


def needs_program(name):
    is_there = _PROGRAMS and shutil.which(name, path=_PROGRAMS)
    return pytest.mark.skipif(not is_there, reason=f"GATEWAY_TEST_AGENTS does not name a folder with `{name}`")


def example(heading, gateway):
    section = (ROOT / "docs/guides/clients.md").read_text().split(f"# {heading}\n")[1]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1].replace("http://127.0.0.1:4000", gateway.url)


def bare_environment(home):
    """So that no setting or credential of the developer's takes part."""
    path = os.pathsep.join(filter(None, (_PROGRAMS, os.environ["PATH"])))
    return {"PATH": path, "HOME": str(home), "GATEWAY_KEY": KEY}


def claude_code(gateway, home):
    """The real one, set up as the guide says."""
    return ClaudeCode(home, KEY, example("Claude Code", gateway))


def codex(gateway, home):
    return Codex(home, KEY, example("Codex", gateway))
