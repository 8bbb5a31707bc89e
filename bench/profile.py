"""Where the gateway's time goes in each shape, from py-spy's samples."""

import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

from bench.contenders import ROOT
from bench.rig import LOAD_CORE, running_shape

PY_SPY = shutil.which("py-spy", path=Path(sys.executable).parent) or "py-spy"
SECONDS = 10
PACKAGE = f"{ROOT.resolve()}/gateway/"
NETWORK = "aiohttp, the event loop and the sockets"
REST = "Keys, routing, deadlines, metrics, the process log and the rest"
NETWORK_LIBRARIES = ("/aiohttp/", "/asyncio/", "/uvloop/")
# These serve several parts, so their time is their caller's, as is that of any other library.
HELPERS = ("core/jsonio.py", "core/fields.py")
# A file goes to the first part that has the start of its path.
PARTS = {
    "Parsing, checking, translating, hashing and encoding the request": (
        "server/body.py",
        *(f"pipeline/{name}.py" for name in ("bounds", "buffers", "parser")),
        *(f"core/{name}.py" for name in ("call", "call_ids", "encoded_messages", "validate")),
        "audit/body.py",
        "audit/history_cache.py",
        "dialects/anthropic/request.py",
        "dialects/chat_request.py",
        "core/call_ids.py",
        "operations/",
        "upstreams/anthropic/request.py",
    ),
    "Guards": ("guards/",),
    "Writing and sealing the record": ("audit/", "db/"),
    NETWORK: ("upstreams/http_connection.py", "upstreams/connections.py", "server/listener.py", "server/shortcuts.py"),
    "Adapters and dialects: parsing, assembling and encoding the reply": (
        *(f"core/{name}.py" for name in ("accumulate", "choices", "chunks", "normalise", "sse", "stream", "usage")),
        *(f"upstreams/{name}" for name in ("anthropic/", "exchange.py", "llamacpp.py", "openai.py", "providers/")),
        "dialects/",
    ),
    REST: ("",),
}


def report_profile(shapes):
    columns = [sample(shape) for shape in shapes]
    print(f"| | {' | '.join(shape.title for shape in shapes)} |\n|---|{'--:|' * len(shapes)}")
    for part in PARTS:
        print(f"| {part} | {' | '.join(f'{column[part] / column.total():.0%}' for column in columns)} |")


def sample(shape):
    with running_shape(shape, ["gateway"]) as (proxy,):
        proxy.measure(shape, 2)
        stacks = proxy.folder / "stacks.txt"
        # Pausing the process would wake its idle threads, which would then be counted.
        command = ["taskset", "-c", LOAD_CORE, PY_SPY, "record", "--nonblocking", "--full-filenames", "--rate", 500]
        command += ["--format", "raw", "--output", stacks, "--duration", SECONDS, "--pid", proxy.process.pid]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL):
            proxy.measure(shape, SECONDS)
        if not stacks.exists():
            sys.exit("py-spy took no samples. It needs the right to read another process's memory.")
        counts = Counter()
        for line in stacks.read_text(errors="replace").splitlines():
            stack, _, count = line.rpartition(" ")
            if count.isdecimal():  # reading a running process now and then gives a torn name, with line breaks in it
                counts[part_of(stack.split(";"))] += int(count)
    return counts


def part_of(frames):
    """That of the innermost frame which has one."""
    for frame in reversed(frames):
        if any(library in frame for library in NETWORK_LIBRARIES):
            return NETWORK
        _, is_ours, file = frame.partition(PACKAGE)
        if is_ours and not file.startswith(HELPERS):
            return next(part for part, starts in PARTS.items() if file.startswith(starts))
    return REST
