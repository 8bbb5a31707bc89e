"""How the logs here were made, with tests/support/varied_traffic.py as it was when they were added. No test runs this.

python -m venv /tmp/373bd05
/tmp/373bd05/bin/pip install "llm-audit-gateway[postgres] @ git+file://$PWD@373bd05"
.venv/bin/python -m tests.support.release_373bd05.make /tmp/373bd05/bin/python
"""

import asyncio
import json
import lzma
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed.postgres import running_postgres
from testbed.provision import postgresql
from testbed.scripted import FOREVER, ROLE, sse, text
from tests.support.faults import said
from tests.support.installation import VIEWS, installed
from tests.support.release_373bd05 import (
    CONFIG,
    DELETED_TEXT,
    ERASED_TEXT,
    ERASED_USER,
    FOLDER,
    PRUNED_TEXT,
    abridged,
)
from tests.support.varied_traffic import SYSTEM, Traffic

# Commands record the names of the host and the user, which do not belong in a fixture.
PROGRAM = """
import os, socket
socket.gethostname = lambda: "release"
os.environ["SUDO_USER"] = "operator"
from gateway.cli import main
main(prog_name="gateway")
"""
COMMAND = [sys.argv[1], "-c", PROGRAM]
GROUPINGS = ("key", "team", "model", "upstream", "user", "conversation", "month", "day", "hour")
SEARCHES = (
    *("REFUND", "grüsse", "退款", "drizzle", "Oslo", "heron", "Loading model", "Half an", "second part"),
    *("needle in the first", "needle in the second", "not indexed yet", "Answer briefly"),
    *(ERASED_TEXT, PRUNED_TEXT, DELETED_TEXT, "Never stored"),
)


async def wait_for_rows(installation, query):
    async with asyncio.timeout(120):
        while not await installation.rows("sql", query):
            await asyncio.sleep(1)


async def interrupt_a_request(installation, traffic):
    gateway = installation.gateway
    installation.box.script = [sse(ROLE, text("Cut short"), FOREVER)]
    body = {"model": "chat", "messages": said("Killed meanwhile"), "stream": True}
    headers = {"User-Agent": "tests", "x-request-id": "interrupted"}
    async with gateway.open("/v1/chat/completions", body, "sk-app", headers) as response:
        traffic.ids["interrupted"] = response.headers["x-request-id"]
        await gateway.stop(signal.SIGKILL)
    await gateway.start()
    await wait_for_rows(installation, "SELECT id FROM requests WHERE outcome = 'interrupted'")


async def have_indexed(installation, traffic, which):
    """Send enough text for a segment of the index to be due, and wait for that segment."""
    filler = f"The {which} haystack has only hay in it. " * 30_000
    await traffic.chat(f"{which}_haystack", f"{filler}A needle in the {which}. {filler}")
    whole = "SELECT id FROM search_segment WHERE state = 'whole' AND last_request >= (SELECT max(seq) FROM request)"
    await wait_for_rows(installation, whole)


async def write(installation):
    traffic = Traffic(installation)
    await traffic.make_keys()
    await installation.gateway.start()
    await traffic.chat("deleted", DELETED_TEXT)
    await installation.prune_all("keep_days")
    await traffic.chat("pruned", PRUNED_TEXT)
    await installation.prune_all("keep_bodies_days")
    await traffic.send_all()
    forgotten = {"key": "sk-support", "headers": {"X-User": ERASED_USER}}
    await traffic.send("erased", {"model": "paid", "messages": [SYSTEM, *said(ERASED_TEXT)]}, **forgotten)
    await installation.output("erase", "--user", ERASED_USER, "--yes")
    await have_indexed(installation, traffic, "first")
    await interrupt_a_request(installation, traffic)
    await traffic.send("resent", {"messages": [SYSTEM, *said("Where is my refund? Grüße 🙂")]})
    await have_indexed(installation, traffic, "second")
    await traffic.chat("newest", "This one is not indexed yet")
    installation.gateway.process.send_signal(signal.SIGHUP)
    await wait_for_rows(installation, "SELECT kind FROM events WHERE kind = 'reload'")
    return traffic


async def read(installation, traffic):
    gateway = installation.gateway
    responses = {id: (await gateway.get(f"/v1/responses/{id}", "sk-app")).json for id in traffic.response_ids}
    assert await gateway.stop() == 0
    commands = [
        ("logs", "--all"),
        ("key", "list"),
        ("export",),
        *(("usage", "--by", grouping) for grouping in GROUPINGS),
        *(("show", traffic.ids[label]) for label in ("failover", "two_findings", "erased", "interrupted")),
        *(("show", "--conversation", name) for name in ("ticket-881", traffic.ids["first_turn"])),
    ]
    return {
        "ids": traffic.ids,
        "secrets": traffic.secrets,
        "responses": responses,
        "verify": await installation.output("verify"),
        "views": {view: await installation.view(view) for view in VIEWS},
        "commands": {" ".join(command): await installation.rows(*command) for command in commands},
        "searches": {
            phrase: [row["id"] for row in await installation.rows("logs", "--all", "--text", phrase)]
            for phrase in SEARCHES
        },
    }


def keep(name, content):
    (FOLDER / f"{name}.xz").write_bytes(lzma.compress(content))


async def make(engine, database):
    with tempfile.TemporaryDirectory() as folder:
        async with installed(Path(folder), CONFIG, database, COMMAND) as installation:
            expected = await read(installation, await write(installation))
            keep(f"{engine}.json", json.dumps(abridged(expected), indent=1).encode())
            if engine == "sqlite":
                keep("sqlite.db", installation.gateway.database.read_bytes())
            else:
                keep("postgres.sql", subprocess.check_output([postgresql() / "pg_dump", "--no-owner", database]))


async def main():
    with running_postgres() as postgres:
        await asyncio.gather(make("sqlite", "gateway.db"), make("postgres", postgres.create_database()))


if __name__ == "__main__":
    asyncio.run(main())
