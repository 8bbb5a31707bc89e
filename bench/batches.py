"""What a running batch costs everyone else: python -m bench.batches [--large] [--postgres]

By default, on a real llama-server: a chat's time to its first token, alone and beside a batch, and how busy the batch
keeps the slots. With --large, on an upstream that costs nothing: the memory and delay that the largest batch causes.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import psutil

from bench.hostile import peak_bytes
from bench.hostile_inputs import code
from bench.rig import running_upstream
from testbed.harness import GatewayProcess, running_llama_server
from testbed.postgres import running_postgres

CHAT = "/v1/chat/completions"
WORDS = "river engine garden winter market letter bridge forest candle harbour mountain signal".split()  # noqa: SIM905
chance = random.Random(1)


def prompt(words):
    """No two start alike, so that none is answered from the server's cache."""
    return [{"role": "user", "content": f"{' '.join(chance.choices(WORDS, k=words))}. Write a story of these."}]


def write_lines(path, count, messages, **fields):
    with path.open("w") as file:
        for number in range(count):
            body = {"model": "chat", "messages": messages(number)} | fields
            print(json.dumps({"custom_id": str(number), "method": "POST", "url": CHAT, "body": body}), file=file)
    return path


@asynccontextmanager
async def running_gateway(folder, upstream, audit):
    gateway = GatewayProcess(folder, {"upstreams": [upstream], "audit": audit})
    try:
        yield await gateway.start()
    finally:
        await gateway.close()


async def start_batch(gateway, path):
    form = aiohttp.FormData({"purpose": "batch"})
    with path.open("rb") as lines:
        form.add_field("file", lines)
        file = (await gateway.post("/v1/files", form)).json
    settings = {"input_file_id": file["id"], "endpoint": CHAT, "completion_window": "24h"}
    return (await gateway.post("/v1/batches", settings)).json


async def until_ended(gateway, batch):
    while batch["status"] in ("in_progress", "cancelling"):
        await asyncio.sleep(0.5)
        batch = (await gateway.get(f"/v1/batches/{batch['id']}")).json
    return batch


async def first_token_times(gateway, chats, pause):
    times = []
    for _ in range(chats):
        await asyncio.sleep(chance.uniform(pause / 2, 3 * pause / 2))
        began = time.monotonic()
        async with gateway.open_stream(messages=prompt(60), max_tokens=8) as response:
            assert response.status == 200, await response.text()
            await response.content.readany()  # a stream's first bytes wait for content
            times.append(time.monotonic() - began)
            await response.read()
    return times


async def share_of_busy_slots(url, seconds):
    """As the server itself says, asked at random moments."""
    samples, ends_at = [], time.monotonic() + seconds
    async with aiohttp.ClientSession() as session:
        while time.monotonic() < ends_at:
            await asyncio.sleep(chance.uniform(0, 0.2))
            async with session.get(f"{url}/slots") as response:
                samples += [slot["is_processing"] for slot in await response.json()]
    return statistics.mean(samples)


def describe(times):
    p90 = sorted(times)[len(times) * 9 // 10]
    return f"median {statistics.median(times) * 1000:.0f} ms, 90th percentile {p90 * 1000:.0f} ms"


async def beside_people(folder, audit, options):
    lines = write_lines(folder / "lines.jsonl", 5000, lambda number: prompt(30), max_tokens=64, ignore_eos=True)
    with running_llama_server("-c", str(1024 * options.slots), "-np", str(options.slots)) as url:
        async with running_gateway(folder, {"name": "gpu", "type": "llamacpp", "url": url}, audit) as gateway:
            await first_token_times(gateway, 2, 0)
            alone = await first_token_times(gateway, options.chats, 0.2)
            batch = await start_batch(gateway, lines)
            await asyncio.sleep(1)
            busy = await share_of_busy_slots(url, options.seconds)
            beside = await first_token_times(gateway, options.chats, options.pause)
            batch = await until_ended(gateway, (await gateway.post(f"/v1/batches/{batch['id']}/cancel")).json)
    print(f"First token alone:            {describe(alone)}")
    print(f"First token beside the batch: {describe(beside)}")
    print(f"Ratio of the medians:         {statistics.median(beside) / statistics.median(alone):.2f} (at most 1.5)")
    print(f"Slots busy with the batch:    {busy:.1%} (at least 90%)")
    print(f"Lines completed:              {batch['request_counts']['completed']}")


async def largest(folder, audit, options):
    def messages(number):
        text = f"{number} {code(200 * 2**20 // options.lines - 180)}"
        return [{"role": "user", "content": text + "\N{GRINNING FACE}" * options.emoji}]

    async def work(gateway):
        batch = await until_ended(gateway, await start_batch(gateway, lines))
        assert batch["request_counts"]["completed"] == options.lines, batch
        async with gateway.open(f"/v1/files/{batch['output_file_id']}/content", method="GET") as response:
            assert sum([part.count(b"\n") async for part in response.content.iter_any()]) == options.lines
        assert (await gateway.post(f"/v1/files/{batch['input_file_id']}", method="DELETE")).status == 200

    lines = write_lines(folder / "lines.jsonl", options.lines, messages)
    with running_upstream("plain") as upstream:
        settings = {"name": "up", "type": "openai", "url": f"http://127.0.0.1:{upstream.port}/v1"}
        async with running_gateway(folder, settings, audit) as gateway:
            await gateway.chat()
            process = psutil.Process(gateway.process.pid)
            at_rest = process.memory_info().rss
            began, working, waits = time.monotonic(), asyncio.create_task(work(gateway)), []
            while not working.done():
                sent = time.monotonic()
                assert (await gateway.chat()).status == 200
                waits.append(time.monotonic() - sent)
                await asyncio.sleep(0.02)
            await working
            peak = peak_bytes(process)
    size, seconds = lines.stat().st_size / 2**20, time.monotonic() - began
    print(f"{options.lines:,} lines, {size:.0f} MB: uploaded, run, downloaded and deleted in {seconds:.0f} s")
    print(f"Extra memory:   {(peak - at_rest) / 2**20:.0f} MB (under 150)")
    print(f"Other requests: {describe(waits)}, longest {max(waits) * 1000:.0f} ms (at most 100)")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--lines", type=int, default=50_000, help="into which --large divides 200 MB")
    parser.add_argument("--emoji", action="store_true", help="in each line, for four times the memory")
    parser.add_argument("--slots", type=int, default=2)
    parser.add_argument("--chats", type=int, default=30)
    parser.add_argument("--pause", type=float, default=4, help="mean seconds between chats beside the batch")
    parser.add_argument("--seconds", type=float, default=30, help="for which the batch has the slots to itself")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        audit = {"database": stack.enter_context(running_postgres()).create_database()} if options.postgres else {}
        asyncio.run((largest if options.large else beside_people)(folder, audit, options))


if __name__ == "__main__":
    main()
