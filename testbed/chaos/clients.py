"""Those who use the gateway: impatient clients, a sender of batches, and an operator who changes keys."""

import asyncio
import itertools
import json
import math
import random
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, suppress

import aiohttp

from testbed.chaos.servers import CARD, KEYS, MCP_SERVER, PROJECT, TOOL, words_of
from testbed.harness import Reply

CLIENTS = 24
CHAT, MESSAGES, RESPONSES, MCP = "/v1/chat/completions", "/v1/messages", "/v1/responses", f"/mcp/{MCP_SERVER}"
BACKOFF_SECONDS = 0.1  # after a refusal; clients that try again at once would make most requests refusals
PATIENCE_SECONDS = 60
BATCH_LINES = 6
# A whole answer costs 16 millionths, so these run out one after another in the course of a run.
BUDGETS = {"small": 0.0005, "medium": 0.002, "large": 0.008}
_CLOSE = {"Connection": "close"}


def prompt_of(label):
    """A label is a request's `x-request-id`, or a line's model. Its prompt is the same, unless it is a repeat."""
    return label.removesuffix("-again")


def whole_text(path, answer):
    """The text of a reply that a client would take for complete; otherwise None."""
    if answer.status != 200 or not answer.body:
        return None
    is_stream = answer.headers["Content-Type"] == "text/event-stream"
    if path == MCP:
        results = [each["result"] for each in (answer.events if is_stream else [answer.json]) if "result" in each]
        return results[0]["content"][0]["text"] if results and not results[0].get("isError") else None
    if not is_stream:
        if path == CHAT:
            return answer.text
        return (answer.json if path == MESSAGES else answer.json["output"][0])["content"][0]["text"]
    if path == CHAT:
        has_ended = "[DONE]" in answer.events or any(choice["finish_reason"] for choice in answer.choices)
        return answer.text if has_ended else None
    events = [event for event in answer.events if event != "[DONE]"]
    if not {"message_stop", "response.completed"} & {event.get("type") for event in events}:
        return None
    deltas = [event["delta"] for event in events if "delta" in event]
    return "".join(delta if isinstance(delta, str) else delta.get("text", "") for delta in deltas)


async def read_what_arrives(response):
    """A client has the events of a stream even if the connection then breaks."""
    if response.content_type != "text/event-stream":
        return await response.read()
    body = b""
    with suppress(aiohttp.ClientError):
        async for data in response.content.iter_any():
            body += data
    return body.rpartition(b"\n\n")[0]


class Clients:
    def __init__(self, gateway, token, seed):
        self.gateway, self.seed = gateway, seed
        self.secrets = {name: f"sk-{name}" for name in (*KEYS, *BUDGETS)} | {"token": token, "managed": "none-yet"}
        self.sent = self.round = 0
        self.is_sending = self.must_refuse = self.is_ending = False
        self.displaced_rounds = set()  # in which the log was taken away, or set back
        self.round_of, self.id_of = {}, {}  # by label
        self.whole, self.sent_during_outage = set(), set()  # labels
        self.private, self.blocked, self.displaced_lines = set(), set(), set()  # prompts
        self.revoked = []  # secrets
        self.counts, self.found = Counter(), defaultdict(list)

    def start(self, last=math.inf):
        """They stop once `last` requests have been sent in all, or `is_sending` is false."""
        self.is_sending = True
        return [asyncio.create_task(self._run_client(last)) for _ in range(CLIENTS)]

    @asynccontextmanager
    async def lasting_work(self):
        """Tasks that go on through every accident, and come to their end once `is_ending` is true."""
        tasks = [asyncio.create_task(work) for work in (self._change_keys(), *map(self._send_batches, "ab"))]
        try:
            yield tasks
        finally:
            for task in tasks:
                task.cancel()

    async def _run_client(self, last):
        while self.is_sending and self.sent < last:
            label = f"r{self.sent + 1}"
            key = await self._send(label)
            if key == "person" and label in self.whole and self.is_sending:
                await self._send(f"{label}-again")  # for the cache

    async def _send(self, label):
        """Returns the name of the key."""
        self.sent += 1
        self.round_of[label] = self.round
        if self.must_refuse and label == prompt_of(label):
            self.sent_during_outage.add(label)
        prompt = prompt_of(label)
        dice = random.Random(f"{self.seed} {prompt}")
        key = dice.choice([*self.secrets, *KEYS])
        path = dice.choice([CHAT, CHAT, CHAT, MESSAGES, MESSAGES, RESPONSES, RESPONSES, MCP])
        body = _body(path, self._wording(prompt, dice), dice)
        headers = {"x-request-id": label, "x-user": dice.choice(["ann", "bob"])} | _CLOSE
        headers |= {"Accept": "application/json, text/event-stream"}
        leaves, cancels = dice.random() < 0.1, dice.random() < 0.05
        if key == "private":
            self.private.add(prompt)
        try:
            async with (
                asyncio.timeout(dice.random() * 0.1 if leaves else PATIENCE_SECONDS),
                self.gateway.open(path, body, self.secrets[key], headers) as response,
            ):
                self.id_of[label] = id = response.headers.get("x-request-id")
                if cancels and id:  # a balancer's own error has none
                    await self.gateway.post(f"/v1/requests/{id}/cancel", None, self.secrets[key], _CLOSE)
                answer = Reply(response.status, response.headers, await read_what_arrives(response))
        except aiohttp.ClientError:
            await asyncio.sleep(BACKOFF_SECONDS)
        except TimeoutError:
            self.found["never answered"] += [] if leaves else [label]
        else:
            self._judge(label, path, answer)
            if answer.status in (429, 503):
                await asyncio.sleep(BACKOFF_SECONDS)
        return key

    def _wording(self, prompt, dice):
        roll = dice.random()
        if roll < 0.1:
            self.private.add(prompt)
            return f"{prompt} {CARD}"
        if roll < 0.12:
            self.blocked.add(prompt)
            return f"{prompt} {PROJECT}"
        return prompt

    def _judge(self, label, path, answer):
        if b"internal_error" in answer.body or answer.status == 500:
            self.found["answered with an internal error"].append(label)
        elif (received := whole_text(path, answer)) == "".join(words_of(prompt_of(label))):
            self.whole.add(label)
        elif received is not None:
            self.found["damaged but delivered as whole"].append((label, received))

    async def _change_keys(self):
        """Each managed key is used for a second, and is then revoked under its requests."""
        previous = None
        for number in itertools.count():
            name, began = f"visitor-{number}", self.round
            made = await self._insist("POST", "/admin/keys", "operator", {"name": name, "team": "staff"})
            if made.status == 201:  # or else an earlier try made it, and its secret is lost
                secret, self.secrets["managed"] = self.secrets["managed"], made.json["key"]
                if previous:
                    ended = await self._insist("DELETE", f"/admin/keys/{previous}", "operator")
                    self.revoked += [secret] if ended.status == 200 and not self._was_displaced_since(began) else []
                previous = name
            await asyncio.sleep(1)
            if self.is_ending:
                return

    async def _send_batches(self, series):
        for number in itertools.count():
            prompts, began = [f"line-{series}{number}-{line}" for line in range(BATCH_LINES)], self.round
            try:
                await self._run_batch(prompts)
            except LookupError as error:
                self.found["batches that vanished"] += [] if self._was_displaced_since(began) else [str(error)]
            if self._was_displaced_since(began):
                self.displaced_lines.update(prompts)
            if self.is_ending:
                return

    async def _run_batch(self, prompts):
        """Raises `LookupError` if the gateway no longer knows it."""

        async def ask(method, path, body=None, headers=None):
            answer = await self._insist(method, path, "nightly", body, headers)
            if answer.status != 200:
                raise LookupError(f"{prompts[0]}: {path} {answer.body}")
            return answer

        file = (await ask("POST", "/v1/files", *self._upload(prompts))).json["id"]
        order = {"input_file_id": file, "endpoint": CHAT, "completion_window": "24h"}
        await ask("POST", "/v1/batches", order)
        while True:  # a try whose answer was lost may have made a batch too
            listed = (await ask("GET", "/v1/batches?limit=100")).json["data"]
            batches = [batch for batch in listed if batch["input_file_id"] == file]
            if not batches:
                raise LookupError(f"{prompts[0]}: it is not listed")
            if all(batch["status"] != "in_progress" for batch in batches):
                break
            await asyncio.sleep(0.2)
        for batch in batches:
            results = []
            for id in filter(None, (batch["output_file_id"], batch["error_file_id"])):
                results += map(json.loads, (await ask("GET", f"/v1/files/{id}/content")).body.splitlines())
            self._judge_batch(prompts, batch, results)
        kept = await self._insist("GET", f"/v1/files/{file}/content", "nightly")
        self.found["cards that were not masked"] += [file] if CARD.encode() in kept.body else []

    def _upload(self, prompts):
        """The body and its headers."""
        lines = []
        for prompt in prompts:
            content = self._wording(prompt, random.Random(f"{self.seed} {prompt}"))
            body = {"model": prompt, "messages": [{"role": "user", "content": content}]}
            lines.append(json.dumps({"custom_id": prompt, "method": "POST", "url": CHAT, "body": body}))
        fields = {'"purpose"': "batch", '"file"; filename="a.jsonl"': "\n".join(lines)}
        parts = (
            f"--b\r\nContent-Disposition: form-data; name={name}\r\n\r\n{text}\r\n" for name, text in fields.items()
        )
        return f"{''.join(parts)}--b--\r\n".encode(), {"Content-Type": "multipart/form-data; boundary=b"}

    def _judge_batch(self, prompts, batch, results):
        self.counts["batches"] += 1
        counts = batch["request_counts"]
        is_counted = counts["completed"] + counts["failed"] == counts["total"] == len(prompts)
        if not is_counted or sorted(result["custom_id"] for result in results) != prompts:
            self.found["batches without exactly one result for each line"].append((batch, results))
        for result in results:
            if (response := result["response"]) and response["status_code"] == 200:
                self.counts["lines answered"] += 1
                if response["body"]["choices"][0]["message"]["content"] != "".join(words_of(result["custom_id"])):
                    self.found["damaged but delivered as whole"].append(result)

    async def _insist(self, method, path, key, body=None, headers=None):
        """Try until a gateway is there, and can use its log."""
        while True:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(PATIENCE_SECONDS):
                    answer = await self.gateway.post(path, body, f"sk-{key}", (headers or {}) | _CLOSE, method)
                if answer.status == 500:
                    self.found["answered with an internal error"].append(f"{method} {path}")
                elif answer.status not in (408, 429, 502, 503, 504):
                    return answer
            await asyncio.sleep(BACKOFF_SECONDS)

    def _was_displaced_since(self, round):
        return max(self.displaced_rounds, default=-1) >= round


def _body(path, content, dice):
    if path == MCP:
        call = {"name": TOOL, "arguments": {"title": content}}
        return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    body = {"model": "chat" if dice.random() < 0.97 else "unknown", "stream": dice.random() < 0.6}
    if path == RESPONSES:
        return body | {"input": content}
    return body | {"messages": [{"role": "user", "content": content}], "max_tokens": 50}
