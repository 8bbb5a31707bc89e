"""The HTTP that the gateway speaks to upstreams: reuse, TLS, proxies, and replies of unusual form."""

import asyncio
import gzip
import json
import socket
import ssl
import zlib
from contextlib import suppress

import pytest
import trustme
from aiohttp import web
from yarl import URL

from gateway.config.schema import Upstream
from gateway.core.errors import Fault, UpstreamError
from gateway.upstreams.connections import Connections, PreparedRequest
from gateway.upstreams.http import Endpoint, read_body, read_some
from testbed.harness import command_with, until
from testbed.scripted import ANSWER, ScriptedUpstream, answer, completion, reply
from tests.support.descriptors import no_descriptors
from tests.support.faults import origin, refusal, trail

WHOLE = json.dumps(completion()).encode()


@pytest.fixture
async def connections():
    connections = Connections()
    yield connections
    await connections.close(0)


@pytest.fixture
async def raw_server():
    """`await raw_server(handle)` gives the port of a plain TCP server."""
    servers = []

    async def start(handle):
        servers.append(await asyncio.start_server(handle, "127.0.0.1", 0))
        return servers[-1].sockets[0].getsockname()[1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
async def tls_upstream(tmp_path):
    """An upstream with a certificate for loopback and for llm.example, and the environment that trusts it."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1", "llm.example").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    upstream = ScriptedUpstream()
    runner = web.AppRunner(upstream.app(), shutdown_timeout=0.05)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    upstream.port = runner.addresses[0][1]
    upstream.url = f"https://127.0.0.1:{upstream.port}"
    yield upstream, {"SSL_CERT_FILE": str(tmp_path / "authority.pem")}
    await runner.cleanup()


async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()


async def get(connections, port, fresh=False):
    target = PreparedRequest("GET", URL(f"http://localhost:{port}/"), {}, None)
    async with await connections.send(target, b"", 5, fresh) as response:
        await read_body(response, 1000)
        return response.status


async def test_no_redirect_is_followed_and_no_cookie_is_kept(connections, raw_server):
    heads = []

    async def redirect(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.0 307 Moved\r\nLocation: /other\r\nSet-Cookie: a=b\r\n\r\n")
        writer.close()

    port = await raw_server(redirect)
    assert [await get(connections, port) for _ in range(2)] == [307, 307]
    assert [b"cookie" in head.lower() for head in heads] == [False, False]


@pytest.mark.parametrize(("fresh", "fault"), [(False, Fault.STALE), (True, Fault.RESET)])
async def test_a_disconnect_is_named_and_nothing_is_sent_again(connections, raw_server, fresh, fault):
    heads = []

    async def answer_only_the_first(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        if len(heads) == 1:
            writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
            if not fresh:
                heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.close()

    port = await raw_server(answer_only_the_first)
    assert await get(connections, port) == 204
    with pytest.raises(UpstreamError) as caught:
        await get(connections, port, fresh)
    assert (caught.value.fault, len(heads)) == (fault, 2)


async def test_a_reused_connection_that_closes_after_a_silence_is_not_stale(connections, raw_server):
    async def think_and_close(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        await reader.readuntil(b"\r\n\r\n")
        await asyncio.sleep(1.1)
        writer.close()

    port = await raw_server(think_and_close)
    assert await get(connections, port) == 204
    with pytest.raises(UpstreamError) as caught:
        await get(connections, port)
    assert caught.value.fault is Fault.RESET


async def test_a_lack_of_descriptors_is_not_the_upstreams_fault(start_gateway, scripted):
    upstream, cloud = await scripted(), await scripted()
    named = upstream.config("named", url=upstream.url.replace("127.0.0.1", "localhost"), allow=["named"])
    gateway = await start_gateway(named, upstream.config(), cloud.config("cloud"))
    async with no_descriptors(gateway):  # the first request fails sooner, as it has code to load
        assert refusal(await gateway.chat()) == (503, "overloaded")
    assert (await gateway.chat(messages=[])).status == 400

    for model in ("chat", "named") * 4:
        async with no_descriptors(gateway):
            refused = await gateway.chat(model=model)
        assert refusal(refused) == (503, "overloaded")
        assert [code for _, code in await trail(gateway, refused)] == ["gateway_overloaded"]

    assert [origin(await gateway.chat(model=model)) for model in ("chat", "named")] == ["up", "named"]
    assert not cloud.requests


async def test_a_failure_to_connect_is_named(connections, raw_server):
    async def stay_silent(reader, writer):
        await reader.read()
        writer.close()

    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        for url, seconds, cause in (
            (f"http://127.0.0.1:{not_listening.getsockname()[1]}", 5, "connection refused"),
            (f"https://127.0.0.1:{await raw_server(stay_silent)}", 0.05, "in time"),
            ("http:///path", 5, "an unusable address"),
        ):
            with pytest.raises(UpstreamError, match=cause) as caught:
                await connections.send(PreparedRequest("POST", URL(url), {}, None), b"{}", seconds, False)
            assert caught.value.fault is Fault.CONNECT


async def test_one_connection_serves_request_after_request(start_gateway, scripted):
    peers = set()

    async def note_peer(request, body):
        peers.add(request.transport.get_extra_info("peername"))
        return await answer(request, body)

    patient = command_with({"gateway.upstreams.http._BODY_END_SECONDS": 30})  # the upstream may pause after [DONE]
    gateway = await start_gateway((await scripted(default=note_peer)).config(), command=patient)
    texts = [(await gateway.chat(stream=stream, padding="x" * 3_000_000)).text for stream in (False, True, False, True)]
    assert texts == [ANSWER] * 4
    assert len(peers) == 1


async def test_tls_is_verified(start_gateway, tls_upstream):
    upstream, trust = tls_upstream
    doubting = await (await start_gateway(upstream.config())).chat()
    assert (doubting.status, upstream.requests) == (502, [])
    assert "TLS failed" in doubting.json["error"]["message"]
    trusting = await start_gateway(upstream.config(), env=trust)
    assert [(await trusting.chat(stream=stream)).text for stream in (True, False)] == [ANSWER] * 2


async def test_https_goes_through_the_proxys_tunnel(start_gateway, tls_upstream, raw_server):
    (upstream, trust), heads = tls_upstream, []

    async def tunnel(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", upstream.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True)

    env = trust | {"https_proxy": f"http://me:pw@127.0.0.1:{await raw_server(tunnel)}", "no_proxy": ""}
    gateway = await start_gateway(upstream.config(url="https://llm.example/v1", api_key="sk-upstream"), env=env)
    assert [(await gateway.chat()).text for _ in range(2)] == [ANSWER] * 2
    assert heads[0].startswith(b"CONNECT llm.example:443 ")
    assert b"Proxy-Authorization: Basic bWU6cHc=" in heads[0]
    assert b"sk-upstream" not in heads[0]
    assert not any("Proxy-Authorization" in seen.headers for seen in upstream.requests)


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
async def test_http_goes_to_the_proxy_with_its_whole_address(start_gateway, scripted, variable):
    seen = []

    async def proxy(request, body):
        seen.append((request.raw_path, request.headers["Proxy-Authorization"]))
        return await answer(request, body)

    upstream = await scripted(default=proxy)
    env = {"http_proxy": "", "no_proxy": ""} | {variable: upstream.url.replace("//", "//me:pw@")}
    gateway = await start_gateway(upstream.config(url="http://llm.example/v1"), env=env)
    assert [(await gateway.chat()).text for _ in range(2)] == [ANSWER] * 2
    assert seen == [("http://llm.example/v1/chat/completions", "Basic bWU6cHc=")] * 2


async def test_a_compressed_reply_is_read(start_gateway, scripted):
    upstream = await scripted(reply(gzip.compress(WHOLE), headers={"Content-Encoding": "gzip"}))
    assert (await (await start_gateway(upstream.config())).chat()).text == ANSWER


async def test_a_compressed_body_comes_in_bounded_pieces_and_a_cut_one_is_an_error(connections, raw_server):
    text = b"0123456789" * 500_000
    bodies = [gzip.compress(text[:7]) + gzip.compress(text[7:]), zlib.compress(text)[:-9]]

    async def say(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        body = bodies.pop(0)
        encoding = b"gzip" if bodies else b"deflate"
        writer.write(b"HTTP/1.0 200 OK\r\ncontent-ENCODING: %b\r\nContent-Length: %d\r\n\r\n" % (encoding, len(body)))
        writer.write(body)
        writer.close()

    target = PreparedRequest("GET", URL(f"http://127.0.0.1:{await raw_server(say)}/"), {}, None)
    async with await connections.send(target, b"", 5, False) as response:
        pieces = []
        while piece := await read_some(response):
            pieces.append(piece)
    assert b"".join(pieces) == text and max(map(len, pieces)) <= 2**20
    with pytest.raises(UpstreamError):
        async with await connections.send(target, b"", 5, False) as response:
            await read_body(response, len(text))


@pytest.mark.parametrize("start", [b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"], ids=["headers", "trailers"])
async def test_endless_headers_are_given_up(connections, raw_server, start):
    async def flood(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\n" + start + b"".join(b"x-%d: y\r\n" % number for number in range(200_000)))
        with suppress(ConnectionError):
            await reader.read()
        writer.close()

    with pytest.raises(UpstreamError):
        await get(connections, await raw_server(flood))


async def test_a_body_that_nobody_reads_stays_with_the_upstream(connections, raw_server):
    writers, size = [], 64 * 2**20

    async def flood(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writers.append(writer)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size + bytes(size))

    target = PreparedRequest("GET", URL(f"http://127.0.0.1:{await raw_server(flood)}/"), {}, None)
    async with await connections.send(target, b"", 5, False) as response:
        await asyncio.sleep(0.3)
        assert writers[0].transport.get_write_buffer_size() > size / 2
        assert len(await read_body(response, size)) == size
    writers[0].close()


async def test_replies_of_unusual_form(start_gateway, raw_server):
    replies = [
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + WHOLE,
        b"HTTP/1.0 200 OK\r\n\r\n" + WHOLE,
        b"SSH-2.0-OpenSSH\r\n\r\n",
    ]

    async def say_and_close(reader, writer):
        await reader.readuntil(b'"model":"chat"}')
        writer.write(replies.pop(0))
        writer.close()

    url = f"http://127.0.0.1:{await raw_server(say_and_close)}"
    gateway = await start_gateway({"name": "up", "type": "openai", "url": url})
    assert [(await gateway.chat()).text for _ in range(2)] == [ANSWER] * 2
    [attempt] = await gateway.attempts((await gateway.chat()).id)
    assert (attempt["error_code"], attempt["error"]) == ("bad_reply", "did not answer in HTTP")


async def test_a_connection_with_half_a_body_on_it_is_not_reused(start_gateway, raw_server):
    writers = []

    async def refuse_unread(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writers.append(writer)
        writer.write(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")

    url = f"http://127.0.0.1:{await raw_server(refuse_unread)}"
    gateway = await start_gateway({"name": "up", "type": "openai", "url": url})
    assert [(await gateway.chat(padding="x" * 20_000_000)).status for _ in range(2)] == [413, 413]
    await until(lambda: len(writers) == 2)
    for writer in writers:
        writer.close()


async def test_a_calls_own_header_replaces_a_configured_one_in_any_letter_case(connections, raw_server):
    heads = []

    async def note_head(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    url = f"http://127.0.0.1:{await raw_server(note_head)}"
    endpoint = Endpoint(Upstream(name="up", type="openai", url=url, headers={"accept": "a/b"}), connections, False)
    (await endpoint.request("GET", "/", headers={"Accept": "c/d"})).release()
    assert [line for line in heads[0].lower().splitlines() if line.startswith(b"accept:")] == [b"accept: c/d"]
