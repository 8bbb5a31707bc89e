"""Where the gateway's time goes in each shape, from py-spy's samples."""

import subprocess
from collections import Counter

from bench.rig import LOAD_CORE, running_proxy, running_upstream

SECONDS = 10
# A sample goes to the first part that names the file of its innermost frame.
PARTS = {
    "Parsing, checking, hashing and encoding the request": (
        "gateway/server/body.py",
        "gateway/server/bounds.py",
        "gateway/server/intake.py",
        "gateway/audit/body.py",
        "gateway/core/jsonio.py",
        "gateway/core/call.py",
        "gateway/core/encoded_messages.py",
        "gateway/core/validate.py",
        "gateway/operations/",
        "gateway/dialects/",
    ),
    "Writing the record": ("gateway/audit/",),
    "Parsing, normalising and assembling the reply": (
        *(f"gateway/core/{name}.py" for name in ("accumulate", "choices", "chunks", "normalise", "sse", "stream")),
        *(f"gateway/upstreams/{name}.py" for name in ("exchange", "openai")),
    ),
    "aiohttp, the event loop and the sockets": ("/aiohttp/", "/asyncio/", "/uvloop/", "upstreams/transport/"),
    "Keys, routing, deadlines, metrics, the process log and the rest": ("",),
}


def report_profile(shapes):
    columns = [sample(shape) for shape in shapes]
    print(f"| | {' | '.join(shape.title for shape in shapes)} |\n|---|{'--:|' * len(shapes)}")
    for part in PARTS:
        print(f"| {part} | {' | '.join(f'{column[part] / column.total():.0%}' for column in columns)} |")


def sample(shape):
    with running_upstream(shape.mode) as upstream, running_proxy("gateway", upstream) as proxy:
        proxy.measure(shape, 4)
        stacks = proxy.folder / "stacks.txt"
        # Pausing the process would wake its idle threads, which would then be counted.
        command = ["taskset", "-c", LOAD_CORE, "py-spy", "record", "--nonblocking", "--full-filenames", "--rate", 500]
        command += ["--format", "raw", "--output", stacks, "--duration", SECONDS, "--pid", proxy.process.pid]
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL):
            proxy.measure(shape, SECONDS)
        counts = Counter()
        for line in stacks.read_text().splitlines():
            stack, _, count = line.rpartition(" ")
            counts[part_of(stack.rpartition(";")[2])] += int(count)
    return counts


def part_of(frame):
    return next(part for part, files in PARTS.items() if any(file in frame for file in files))
