"""Batches, as a user of OpenAI's SDK makes and reads them."""

import asyncio
import json
import time

from testbed.scripted import completion, reply

CHAT = "/v1/chat/completions"
ENDINGS = ("completed", "failed", "expired", "cancelled")


def line(text, custom_id=None, **fields):
    body = {"model": "chat", "messages": [{"role": "user", "content": text}]} | fields
    return {"custom_id": custom_id or text, "method": "POST", "url": CHAT, "body": body}


def jsonl(lines):
    return lines if isinstance(lines, bytes) else "".join(json.dumps(each) + "\n" for each in lines).encode()


async def echo(request, body):
    return await reply(completion({"content": f"Re: {body['messages'][-1]['content']}"}))(request, body)


async def start_batch(client, lines, endpoint=CHAT, **options):
    file = await client.files.create(file=jsonl(lines), purpose="batch")
    return await client.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options)


async def batch_once(client, batch, condition=lambda batch: batch.status in ENDINGS, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition(batch := await client.batches.retrieve(batch.id)):
        assert time.monotonic() < deadline, batch
        await asyncio.sleep(0.05)
    return batch


async def results_of(client, batch):
    """Once it has ended, by `custom_id`. Each line must have exactly one."""
    batch, results = await batch_once(client, batch), []
    for file in filter(None, (batch.output_file_id, batch.error_file_id)):
        results += map(json.loads, (await client.files.content(file)).text.splitlines())
    by_id = {result["custom_id"]: result for result in results}
    assert len(results) == len(by_id) == batch.request_counts.total
    return by_id


def code_of(result):
    """A result's status, or why it has none."""
    return result["response"]["status_code"] if result["response"] else result["error"]["code"]


def answer_in(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


async def rows(gateway, query):
    """On either engine."""
    done = await gateway.command("sql", query, "--format", "jsonl")
    assert done.returncode == 0, done.stderr
    return [json.loads(each) for each in done.stdout.splitlines()]
