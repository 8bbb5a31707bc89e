"""What the tests of routing share."""

import asyncio
import socket
import uuid
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from testbed.harness import Reply, free_port, until
from testbed.scripted import ENDING, ROLE, TOKENS, sse, text


def keys(*names, **settings):
    """Key entries, each with the secret that `secret(name)` gives."""
    return [{"name": name, "key": secret(name)} | settings for name in names]


def secret(name):
    return f"sk-{name}-0123456789abcdef"


def said(content):
    return [{"role": "user", "content": content}]


def prompts(upstream):
    return [seen.body["messages"][-1]["content"] for seen in upstream.requests]


def unreachable(name="dead", **settings):
    return {"name": name, "type": "openai", "url": f"http://127.0.0.1:{free_port()}/v1"} | settings


def llamacpp(upstream, name="box", **settings):
    return upstream.config(name, type="llamacpp", **settings)


def paused(gate):
    """A stream that stops after its first token, until `gate` is set."""
    return sse(ROLE, text(TOKENS[0]), gate, *map(text, TOKENS[1:]), *ENDING)


def origin(reply):
    return reply.headers.get("x-gateway-upstream")


def refusal(reply):
    return reply.status, reply.json["error"]["code"]


async def trail(gateway, reply):
    """Each attempt's upstream, and its error code or else its outcome."""
    return [(each["upstream"], each["error_code"] or each["outcome"]) for each in await gateway.attempts(reply.id)]


async def rest_of(response):
    return Reply(response.status, response.headers, await response.read())


async def launch(gateway, key=None, headers=None, **fields):
    """Start a chat request, and return its task once the gateway has it in the log."""
    count = "SELECT count(*) AS n FROM requests WHERE client_request_id = ?"
    label = uuid.uuid4().hex
    task = asyncio.create_task(gateway.chat(key, {"x-request-id": label} | (headers or {}), **fields))
    await until(lambda: gateway.sql(count, label)[0]["n"])
    return task


async def eventually(ask, is_expected):
    """Repeat a request until its reply is as expected."""
    async with asyncio.timeout(30):
        while not is_expected(reply := await ask()):
            await asyncio.sleep(0.05)
    return reply


@asynccontextmanager
async def raw_post(url, body, length=None):
    """A client on a bare socket, which reads only when told to. Yields the socket."""
    loop = asyncio.get_running_loop()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        client.setblocking(False)
        await loop.sock_connect(client, ("127.0.0.1", urlsplit(url).port))
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
        await loop.sock_sendall(client, head.encode() + body)
        yield client


async def read_to_end(client):
    parts = []
    while part := await asyncio.get_running_loop().sock_recv(client, 2**20):
        parts.append(part)
    return b"".join(parts)
