"""How long sealing and `gateway verify` take: python -m bench.seal [--requests N] [--database URL]

Each request is a turn of a ten-turn conversation, with one attempt, a new message of 300 bytes and a reply of 600.
"""

import argparse
import asyncio
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

from gateway.audit.body import Body
from gateway.audit.commit import open_committer
from gateway.audit.record import AttemptRecord, Record
from gateway.audit.seal import KEY_VARIABLE
from gateway.audit.seal.format import SealKey
from gateway.audit.seal.sealing import Sealer
from gateway.audit.seal.tables import SealTables
from gateway.config.database import Database, parse_database
from gateway.config.schema import Audit
from gateway.core.jsonio import dumps
from gateway.db import connect
from testbed.harness import COMMAND

_KEY = "0123456789abcdef" * 4
_TURNS = 10
_BATCH = 500


def _request(number: int) -> Record:
    turns = range(number - number % _TURNS, number + 1)
    messages = [{"role": "user", "content": f"{turn:<300}"} for turn in turns]
    sent = {"model": "chat", "messages": messages}
    body = Body(sent, ["messages"])
    body.set_conversation(messages, sent)
    record = Record("/v1/chat/completions", key_name="app", client_ip="10.0.0.1", model="chat", body=body)
    record.attempts.append(AttemptRecord("gpu", "llama", True, duration_ms=12.25, status=200, outcome="ok"))
    record.upstream, record.upstream_model, record.finish_reason = "gpu", "llama", "stop"
    record.prompt_tokens, record.completion_tokens, record.cost, record.duration_ms = 400, 150, 0.002, 12.5
    record.reply_json, record.keeps_content = dumps({"choices": [{"text": f"{number:<600}"}]}), True
    record.outcome, record.status = "ok", 200
    return record


async def _fill(database: Database, requests: int) -> None:
    committer = await open_committer(Audit(database=database, seal_key=_KEY), "bench")
    for first in range(0, requests, _BATCH):
        batch = [_request(number) for number in range(first, min(first + _BATCH, requests))]
        if not committer.commit_at_once(batch, []):
            await committer.commit(batch, [], is_failing=False)
    await committer.close(is_complete=True)


def _seal(database: Database) -> None:
    began = time.process_time()
    with connect(database, "write") as db:
        Sealer(SealTables(db), SealKey(_KEY)).catch_up()
    print(f"Sealing: {time.process_time() - began:.1f} s of CPU time")


def _verify(location: str) -> None:
    began, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*COMMAND, "verify", "--database", location], env=os.environ | {KEY_VARIABLE: _KEY}, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    print(f"verify: {time.monotonic() - began:.1f} s, {cpu:.1f} s of CPU time, at most {after.ru_maxrss // 1024} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--database", help="an empty one; by default a temporary SQLite file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        location = arguments.database or str(Path(folder, "gateway.db"))
        asyncio.run(_fill(parse_database(location), arguments.requests))
        _seal(parse_database(location))
        _verify(location)


if __name__ == "__main__":
    main()
