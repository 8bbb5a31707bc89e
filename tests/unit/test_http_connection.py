"""The gateway's own HTTP client, on the event loop that it runs on, against replies that are odd or cut."""

import asyncio
import gzip
import ssl
from contextlib import asynccontextmanager, suppress

import aiohttp.connector
import pytest
import trustme
import uvloop
from yarl import URL

from gateway.core.errors import UpstreamError
from gateway.upstreams.connections import Connections, PreparedRequest
from gateway.upstreams.http import read_body

OK = b"HTTP/1.1 200 OK\r\n"


def whole(body, headers=b""):
    return OK + headers + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)


@asynccontextmanager
async def calling(answer, tls=None):
    """Yields a function that makes a request. `answer` gets the writer of each, and says whether to stay connected."""

    async def serve(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n") and await answer(writer):
                pass
        writer.close()

    async def call(before_reading=None):
        async with await connections.send(PreparedRequest("GET", url, {}, None), b"", 5, False) as response:
            if before_reading:
                await before_reading()
            return await read_body(response, 2**24)

    connections, server = Connections(), await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    url = URL(f"{'https' if tls else 'http'}://127.0.0.1:{server.sockets[0].getsockname()[1]}/")
    try:
        yield call
    finally:
        await connections.close(0)
        server.close()


@pytest.mark.parametrize(
    ("sent", "body"),
    [
        (whole(gzip.compress(b"hello"), b"Content-Encoding: gzip \r\n"), b"hello"),
        (whole(b"hello", b"Upgrade: h2,h2c\r\nConnection: Upgrade\r\n"), b"hello"),
        (OK + b"Transfer-Encoding: identity\r\n\r\nhello", b"hello"),
        (OK + b"Transfer-Encoding: Chunked\r\n\r\n5;a=b\r\nhello\r\n0\r\nTrailer: c\r\n\r\n", b"hello"),
        (OK + b"Content-Length : 9\r\n\r\nhello", None),
        (OK + b"Transfer-Encoding : chunked\r\n\r\n5\r\nhello\r\n", None),
        (OK + b"Long: " + b"a" * (2**18 - 10) + b"\r\n\r\n", None),
    ],
    ids=["space", "upgrade", "identity", "trailer", "cut length", "cut chunks", "given up"],
)
def test_an_odd_reply_is_whole_or_an_error(sent, body):
    async def say(writer):
        writer.write(sent)

    async def ask():
        async with calling(say) as call:
            with suppress(UpstreamError):
                return await call()

    assert uvloop.run(ask()) == body


def test_the_start_of_a_second_reply_never_reaches_the_next_request():
    writers = set()

    async def say_too_much(writer):
        writer.write(b"\r\nwrong" if writer in writers else whole(b"right") + OK + b"Content-Length: 5\r\n")
        writers.add(writer)
        return True

    async def ask():
        async with calling(say_too_much) as call:
            return [await call(), await call()]

    assert uvloop.run(ask()) == [b"right", b"right"]


@pytest.mark.parametrize("run", [uvloop.run, asyncio.run], ids=["uvloop", "asyncio"])
def test_a_slow_reader_gets_all_that_came_before_tls_ended_abruptly(monkeypatch, run):
    authority, served, trusting = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(served)
    authority.configure_trust(trusting)
    monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", trusting)
    has_left = asyncio.Event()

    async def say_and_leave(writer):
        for part in (OK + b"\r\n", *[bytes(20_000)] * 9):
            writer.write(part)
            await asyncio.sleep(0.005)
        writer.transport.abort()
        await asyncio.sleep(0.05)
        has_left.set()

    async def ask():
        async with calling(say_and_leave, served) as call:
            return await call(has_left.wait)

    assert len(run(ask())) == 180_000
