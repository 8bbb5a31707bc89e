"""Start time, memory, and whether the cost of a request depends on the size of the log or of the file."""

import asyncio
import json
import resource
import statistics
import time
import urllib.request
from contextlib import ExitStack

import aiohttp

from bench.bodies import NEW, chat
from bench.rig import alternate, running_proxy, running_upstream
from bench.shapes import SHAPES

OPEN_STREAMS = 2000
LARGE_LOG = 1_000_000
HEADERS = {"Authorization": "Bearer sk-bench-0"}


def report_scale(rounds, seconds):
    print("| Measure | Result |\n|---|---|")
    with running_upstream("plain") as upstream:
        report_start(upstream)
        report_growth(upstream, rounds, seconds)
    with running_upstream("held") as upstream, running_proxy("gateway", upstream) as proxy:
        print(f"| Resident with {OPEN_STREAMS:,} open streams | {asyncio.run(hold_streams(proxy)):.0f} MB |")


def report_start(upstream):
    times, memory = {"bare": [], "gateway": []}, {}
    for name in [*times] * 7:
        with running_proxy(name, upstream) as proxy:
            request = urllib.request.Request(url_of(proxy), json.dumps(chat()).encode(), HEADERS)
            urllib.request.urlopen(request).close()
            times[name].append(time.monotonic() - proxy.began)
            memory[name] = proxy.memory_mb()
    bare, ours = (statistics.median(times[name]) for name in times)
    print(f"| From start to the first answer | {ours:.2f} s, {ours / bare:.2f}x the bare relay's {bare:.2f} s |")
    print(
        f"| Resident when idle | {memory['gateway']:.0f} MB; the bare relay has {memory['bare']:.0f} MB |", flush=True
    )


def report_growth(upstream, rounds, seconds):
    """The large log is one that the gateway itself has written, under the same load."""
    shape = SHAPES["small"]
    with ExitStack() as stack:
        grown = stack.enter_context(running_proxy("gateway", upstream))
        served, marks, readings = 0, [50_000, 200_000, LARGE_LOG], []
        while marks:
            served += grown.measure(shape, 5).requests
            if served >= marks[0]:
                readings.append(f"{grown.memory_mb():.0f} MB after {served:,}")
                del marks[0]
        print(f"| Resident as requests go by | {', '.join(readings)} |", flush=True)
        fresh = stack.enter_context(running_proxy("gateway", upstream))
        wide = stack.enter_context(running_proxy("gateway", upstream, upstreams=100, keys=1000))
        base, *others = alternate([fresh, grown, wide], shape, rounds, seconds)
    for title, result in zip(("a million rows in the log", "100 upstreams and 1,000 keys"), others, strict=True):
        print(f"| CPU a request with {title} | {result.ratio_to(base)} of a new gateway's {base.cpu_ms:.3f} ms |")


async def hold_streams(proxy):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    body = json.dumps(chat(stream=True))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=HEADERS) as session:
        calls = (session.post(url_of(proxy), data=body.replace(NEW, str(n))) for n in range(OPEN_STREAMS))
        responses = await asyncio.gather(*calls)
        assert {response.status for response in responses} == {200}
        await asyncio.sleep(6)
        memory = proxy.memory_mb()
        for response in responses:
            response.close()
    return memory


def url_of(proxy):
    return f"http://127.0.0.1:{proxy.port}/v1/chat/completions"
