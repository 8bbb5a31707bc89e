"""What guards cost: the gateway's CPU time with and without them, and the search of 30 MB of awkward text."""

import argparse
import asyncio
import base64
import json
import os
import time
from contextlib import ExitStack
from unittest.mock import MagicMock

from bench.rig import LOAD_CORE, alternate, running_proxy, running_upstream
from bench.shapes import SHAPES
from gateway.audit.recorder import Recorder
from gateway.config.schema import Guard
from gateway.core.call import Call
from gateway.guards.inspector import Inspector

GUARD = {"name": "all", "action": "record", "detect": ["secrets", "email", "card", "iban"], "pattern": [r"PROJ-\d{4}"]}
PROSE = 'A line of prose, with a "quotation" in it, and a number: 12345.\n'
FLOODS = {
    "prose": lambda size: repeated(PROSE, size),
    "JSON inside a string": lambda size: json.dumps(repeated(PROSE, size)),
    "a text document in base64": lambda size: data_url("text/plain", repeated(PROSE, size * 3 // 4).encode()),
    "an image": lambda size: data_url("image/png", os.urandom(size * 3 // 4)),
    "digits": lambda size: repeated("4", size),
    "card numbers with a wrong checksum": lambda size: repeated("4111111111111112 ", size),
    "groups of four digits": lambda size: repeated("4112-", size),
    "IBANs with a wrong checksum": lambda size: repeated("DE00 ", size),
    "@": lambda size: repeated("a@", size),
    "almost addresses": lambda size: repeated("a@b.png ", size),
    "almost tokens": lambda size: repeated("xsk-proj-eyJ", size),
    "password=": lambda size: repeated("password=", size),
    "backslashes": lambda size: repeated("\\", size),
    "\\u escapes": lambda size: repeated("\\u0041 ", size),
}


def repeated(text, size):
    return text * (size // len(text))


def data_url(media_type, data):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def report_cost(rounds, seconds):
    print("| Shape | `bodies` | CPU ms without | CPU ms with | Ratio |\n|---|---|--:|--:|--:|")
    for name, bodies in (("history", True), ("history", False), ("small", True)):
        shape, plain = SHAPES[name], {"audit": {"bodies": bodies}}
        with running_upstream(shape.mode) as upstream, ExitStack() as stack:
            proxies = [
                stack.enter_context(running_proxy("gateway", upstream, settings=settings))
                for settings in (plain, plain | {"guards": [GUARD]})
            ]
            for proxy in proxies:
                proxy.launch.keeps_record = bodies  # the rig's check of the rows looks for the replies
            without, guarded = alternate(proxies, shape, rounds, seconds)
        figures = f"{without.cpu_ms:.3f} | {guarded.cpu_ms:.3f} | {guarded.ratio_to(without)}"
        print(f"| {shape.title} | {bodies} | {figures} |", flush=True)


async def report_floods(megabytes):
    print(f"| {megabytes} MB of | CPU s | Longest stall, ms |\n|---|--:|--:|")
    for title, make in FLOODS.items():
        body = {"model": "chat", "messages": [{"role": "user", "content": make(megabytes * 10**6)}]}
        call, recorder = Call("chat", body), Recorder(MagicMock(), "", False)
        recorder.note_sender({}, True)
        recorder.note_body(body, ["messages"])
        recorder.note_call(call, body)
        began, stall = time.process_time(), 0
        search = asyncio.ensure_future(Inspector((Guard(**GUARD),)).apply(call, None, recorder))
        while not search.done():
            before = time.monotonic()
            await asyncio.sleep(0.005)
            stall = max(stall, time.monotonic() - before - 0.005)
        search.result()
        print(f"| {title} | {time.process_time() - began:.2f} | {stall * 1000:.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.guards", description=__doc__)
    parser.add_argument("--floods", type=int, nargs="?", const=30, metavar="MB", help="measure the search instead")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=2, help="the length of a round")
    arguments = parser.parse_args()
    if arguments.floods:
        asyncio.run(report_floods(arguments.floods))
    else:
        os.sched_setaffinity(0, {LOAD_CORE})
        report_cost(arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()
