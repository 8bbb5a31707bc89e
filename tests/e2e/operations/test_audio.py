"""Transcription, translation and speech."""

import asyncio
import base64
import json

import aiohttp
import openai
import pytest
from aiohttp import web

from testbed.harness import running_whisper_server, until
from testbed.scripted import failure, reply, reset
from tests.support.media import HELLO_WAV, all_stored, described, form, logged_parts, logged_prompt, silence

TRANSCRIBE, SPEAK = "/v1/audio/transcriptions", "/v1/audio/speech"
SAY = {"model": "tts", "voice": "alloy", "input": "Good morning"}


def audio(*steps, length=None):
    """Send the bytes among the steps, wait for each Event, and break off at None."""

    async def behave(request, body):
        response = web.StreamResponse(headers={"Content-Type": "audio/mpeg"})
        response.content_length = length
        await response.prepare(request)
        for step in steps:
            if step is None:
                await asyncio.sleep(0.1)
                return await reset(request, body)
            await (step.wait() if isinstance(step, asyncio.Event) else response.write(step))
        return response

    return behave


def ending_by_closing(content_type):
    async def behave(request, body):
        request.transport.write(f"HTTP/1.0 200 OK\r\nContent-Type: {content_type}\r\n\r\none".encode())
        request.transport.close()
        return web.Response()

    return behave


async def test_a_real_whisper_server_in_every_format(start_gateway):
    # Its usual window of 30 seconds takes several times as long.
    with running_whisper_server("--audio-ctx", "256", "--no-fallback", "--no-language-probabilities") as url:
        models = {"whisper-1": {"price": {"per_minute": 6}}}
        gateway = await start_gateway({"name": "ears", "type": "whispercpp", "url": url, "models": models})
        sdk = gateway.openai().audio
        given = {"model": "whisper-1", "file": ("hello.wav", HELLO_WAV, "audio/wav")}
        english = given | {"language": "en"}

        # Its errors have the status 200, and it keeps a failed request's settings for the next.
        for _ in range(4):
            with pytest.raises(openai.BadRequestError, match="could not read the audio"):
                await sdk.transcriptions.create(model="whisper-1", file=b"no audio", response_format="srt")
        assert [(each["status"], each["cost"]) for each in await gateway.attempts()] == [(200, None)]

        assert "morning" in (await sdk.transcriptions.create(**english)).text.lower()
        row = await gateway.row()
        assert "today" in row["response_text"].lower()
        assert row["cost"] == pytest.approx((len(HELLO_WAV) - 44) / 11025 / 10)
        sent = json.loads(row["request_json"])
        assert sent["file"] == {"filename": "hello.wav"} | described(HELLO_WAV, "audio/wav")

        for name, mark in {"text": "today", "srt": "00:00:00,000 --> ", "vtt": "WEBVTT"}.items():
            text = await sdk.transcriptions.create(**english, response_format=name)
            assert mark in text and "morning" in text.lower()
        verbose = await sdk.translations.create(**given, response_format="verbose_json", extra_body={"language": "en"})
        assert verbose.task == "translate" and verbose.segments[0].end > 0 and verbose.duration > 1

        assert (await gateway.chat(model="whisper-1")).json["error"]["code"] == "unsupported_feature"
        assert "Resting" not in gateway.log
        assert HELLO_WAV[2000:2064] not in all_stored(gateway)


async def test_uploads_are_passed_on_limited_and_priced(scripted, start_gateway):
    lacking = await scripted(*map(failure, (404, 405, 501, 501, 501)), default=failure(404, "Not Found"))
    upstream = await scripted(default=reply({"text": "Hi"}))
    prices = {"whisper*": {"per_minute": 1}, "gpt*": {"input": 1e6, "output": 2e6}}
    gateway = await start_gateway(
        lacking.config("lacking", private=True),
        upstream.config(prices=prices),
        limits={"max_body_mb": 1},
        keys=[{"name": "a", "key": "key-of-a"}, {"name": "b", "key": "key-of-b", "budget": {"day": 0.4}}],
    )
    create = gateway.openai("key-of-a").audio.transcriptions.create
    sound = silence(30)

    await create(model="whisper-1", file=("ü.wav", sound), temperature=0.2, timestamp_granularities=["word", "segment"])
    sent = upstream.requests[-1].body
    assert sent.pop("file")[::2] == ("ü.wav", sound)
    assert sent == {"model": "whisper-1", "temperature": "0.2", "timestamp_granularities[]": ["word", "segment"]}
    assert (await gateway.row())["cost"] == 0.5

    upstream.script = [
        reply({"text": "Hi", "usage": {"type": "duration", "seconds": 120}}),
        reply({"text": "Hi", "usage": {"type": "tokens", "input_tokens": 3, "output_tokens": 2, "total_tokens": 5}}),
        reply(b"1\n00:00:00,000 --> 00:03:00,000\nHi\n"),
    ]
    assert (await create(model="whisper-1", file=b"mp3")).usage.seconds == 120
    await create(model="gpt-4o-transcribe", file=b"mp3")
    await create(model="whisper-1", file=b"mp3", response_format="srt")
    assert [row["cost"] for row in gateway.sql("SELECT cost FROM requests ORDER BY id")][1:] == [2, 7, 3]

    delta, done = [event async for event in await create(model="whisper-1", file=b"mp3", stream=True)]
    assert (delta.delta, done.type, done.text) == ("Hi", "transcript.text.done", "Hi")
    assert "stream" not in upstream.requests[-1].body

    statuses = [(await gateway.post(TRANSCRIBE, form(sound, model="whisper-1"), "key-of-b")).status for _ in range(2)]
    assert statuses == [200, 429]
    # The upstream without the route was asked once each time, and never rested.
    assert {row["error_code"] for row in gateway.sql("SELECT * FROM attempts WHERE upstream = 'lacking'")} == {
        "unsupported"
    }
    assert len(lacking.requests) == 7 and "Resting" not in gateway.log

    upstream.script = [ending_by_closing("text/plain")]
    unsure = await gateway.post(TRANSCRIBE, form(model="whisper-1", response_format="text"), "key-of-a")
    assert "a cut would go unseen" in (await gateway.attempts(unsure.id))[1]["error"]

    asked = len(upstream.requests)
    assert (await gateway.post(TRANSCRIBE, form(bytes(2**20), model="whisper-1"), "key-of-a")).status == 413
    inline = base64.b64encode(HELLO_WAV).decode()
    assert (await gateway.post(TRANSCRIBE, {"model": "whisper-1", "file": inline}, "key-of-a")).status == 415
    refused = await gateway.post(TRANSCRIBE, form(model="whisper-1", response_format="mp3", x=inline), "key-of-a")
    assert refused.json["error"]["param"] == "response_format"
    logged = json.loads((await gateway.row(refused.id))["request_json"])
    assert logged["file"]["sha256"] == logged["x"]["sha256"] == described(HELLO_WAV, "")["sha256"]
    assert len(upstream.requests) == asked
    assert HELLO_WAV[2000:2064] not in all_stored(gateway) and inline[3000:3064].encode() not in all_stored(gateway)


async def test_speech_that_is_priced_by_tokens_is_charged_for_its_audio(scripted, start_gateway):
    upstream = await scripted(default=audio(b"sound"))
    gateway = await start_gateway(upstream.config(models={"tts": {"price": {"input": 1e6, "output": 2e6}}}))
    await gateway.openai().audio.speech.create(**SAY)
    row = await gateway.row()
    assert (row["cost"], row["usage_estimated"]) == (3 + 2 * 18, True)


async def test_speech_is_streamed_and_a_cut_is_never_whole(scripted, start_gateway):
    go_on = asyncio.Event()
    first, second = await scripted(), await scripted(default=audio(b"other"))
    models = {"tts": {"price": {"per_million_characters": 1e6}}}
    gateway = await start_gateway(
        first.config("first", models=models),
        second.config("second", models=models),
        routing={"retries": 0, "cooldown": 0},
        timeouts={"keepalive": 0.01},
    )
    first.script = [audio(b"one", go_on, b"two")]
    async with gateway.openai().audio.speech.with_streaming_response.create(**SAY) as response:
        assert (response.headers["Content-Type"], response.headers["x-gateway-upstream"]) == ("audio/mpeg", "first")
        pieces = response.iter_bytes()
        assert await anext(pieces) == b"one"
        await asyncio.sleep(0.05)  # long enough for a keep-alive, which would spoil the audio
        go_on.set()
        assert [piece async for piece in pieces] == [b"two"]
    row = await gateway.row()
    assert (row["outcome"], row["cost"], logged_prompt(gateway, row)) == ("ok", 12, "Good morning")
    assert logged_parts(row) == [[{"type": "audio", "audio": described(b"onetwo", "audio/mpeg")}]]

    for length in (None, 10):
        first.script = [audio(b"one", None, length=length)]
        with pytest.raises(aiohttp.ClientPayloadError):
            await gateway.post(SPEAK, SAY)
        row = await gateway.row()
        assert (row["outcome"], logged_parts(row)[0][0]["audio"]["size"]) == ("truncated", 3)
    assert not second.requests

    json_error = reply({"error": "no such voice"}, headers={"Content-Type": "application/json"})
    for behaviour in (audio(None), audio(), json_error, failure(404), ending_by_closing("audio/mpeg")):
        first.script = [behaviour]
        assert (await gateway.post(SPEAK, SAY)).body == b"other"

    # HTTP/1.0, which nginx speaks by default, has no chunks.
    async with aiohttp.ClientSession(version=aiohttp.HttpVersion10) as session:
        first.script = [audio(b"one", b"two"), audio(b"one", None)]
        async with session.post(gateway.url + SPEAK, json=SAY) as whole:
            assert (whole.content_type, whole.content_length, await whole.read()) == ("audio/mpeg", 6, b"onetwo")
        async with session.post(gateway.url + SPEAK, json=SAY) as cut:
            assert cut.status == 502

    first.script = [audio(b"one", asyncio.Event())]
    async with gateway.open(SPEAK, SAY) as response:
        assert (await gateway.post(f"/v1/requests/{response.headers['x-request-id']}/cancel")).status == 200
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()
    await until(lambda: first.requests[-1].was_abandoned)

    assert (await gateway.post(SPEAK, SAY | {"stream_format": "sse"})).json["error"]["param"] == "stream_format"
