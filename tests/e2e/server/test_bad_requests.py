import gzip
import json

from gateway.server.body import zstd
from testbed.harness import HELLO
from testbed.scripted import ANSWER
from tests.support.schemas import validate

CHAT = "/v1/chat/completions"
ZSTD = {"Content-Encoding": "zstd"}
VALID = {"model": "chat", "messages": HELLO}


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


WRONG_FIELDS = [
    ({"model": None}, "model"),
    ({"model": 7}, "model"),
    ({"model": "m" * 300}, "model"),
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": "hi"}, "messages"),
    ({"messages": ["hi"]}, "messages[0]"),
    ({"messages": [*HELLO, None, 3]}, "messages[1]"),
    ({"messages": [{"content": "hi"}]}, "messages[0].role"),
    ({"messages": [{"role": ["user"], "content": "hi"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": {"a": 1}}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": ["hi"]}]}, "messages[0].content[0]"),
    ({"messages": [{"role": "user", "content": [{"type": "text", "text": 1}]}]}, "messages[0].content[0].text"),
    ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": True}, "temperature"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"stream": "true"}, "stream"),
    ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
    ({"stop": [1]}, "stop[0]"),
    ({"n": 0}, "n"),
    ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
    ({"response_format": {}} | {"models": [[]]}, "models[0]"),
    ({"extra": nested(200)}, "extra"),
]


async def test_a_wrong_field_is_named_and_recorded(start_gateway, scripted):
    upstream = await scripted()
    gateway = await start_gateway(upstream.config())
    replies = [await gateway.chat(**fields) for fields, _ in WRONG_FIELDS]
    for (fields, param), reply in zip(WRONG_FIELDS, replies, strict=True):
        assert (reply.status, reply.json["error"]["param"]) == (400, param)
        row = await gateway.row(reply.id)
        assert (row["outcome"], row["status"], row["error"]) == ("rejected", 400, reply.json["error"]["message"])
        assert json.loads(row["request_json"]) == VALID | fields
    assert upstream.requests == []
    assert {"role": "user", "text": "Hello"} in gateway.sql("SELECT role, text FROM messages")
    validate("ErrorResponse", replies[0].json)


async def test_bodies_that_are_not_a_json_object(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    for body, words, recorded in [
        (b"", "it is empty", None),
        (b'{"model": ', "not valid JSON", None),
        (b"model=chat", "not valid JSON", None),
        (b'{"model": "\xff"}', "utf-8", None),
        (b'{"model": "\\ud83d"}', "surrogate pair", None),
        (b'{"model": "\\ud83d", "stream": true}', "surrogate pair", None),
        (b'{"temperature": NaN}', "not valid JSON", None),
        (b"[" * 100_000, "more than 128 levels", None),
        (b"[1]", "must be a JSON object", "[1]"),
        (b"null", "must be a JSON object", "null"),
    ]:
        reply = await gateway.post(CHAT, body)
        assert reply.status == 400
        assert words.lower() in reply.json["error"]["message"].lower()
        assert (await gateway.row(reply.id))["request_json"] == recorded


async def test_nesting_at_every_depth_is_answered_or_refused(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    for levels in (127, 128, *range(900, 1100, 7)):
        body = json.dumps(VALID).encode()[:-1] + b', "deep": ' + b"[" * levels + b"]" * levels + b"}"
        assert (await gateway.post(CHAT, body)).status == (200 if levels < 128 else 400)


async def test_oversized_bodies(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config(), limits={"max_body_mb": 0.1})
    large = json.dumps(VALID | {"padding": "x" * 200_000}).encode()

    async def in_pieces():
        for start in range(0, len(large), 8000):
            yield large[start : start + 8000]

    compressed = [(gzip.compress(large), {"Content-Encoding": "gzip"}), (zstd.compress(b" " * 2**27), ZSTD)]
    for body, headers in [(large, {}), (in_pieces(), {}), *compressed]:
        reply = await gateway.post(CHAT, body, headers=headers)
        assert (reply.status, reply.json["error"]["code"]) == (413, "request_too_large")
        row = await gateway.row(reply.id)
        assert (row["outcome"], row["request_json"]) == ("rejected", None)


async def test_encodings_and_content_types(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    body = json.dumps(VALID).encode()
    for data, headers in [
        (body, {"Content-Type": "application/x-www-form-urlencoded"}),
        (b"\xef\xbb\xbf" + body, {}),
        (gzip.compress(body), {"Content-Encoding": "gzip"}),
        (zstd.compress(body), ZSTD),
        (zstd.compress(body[:9]) + zstd.compress(body[9:]), ZSTD),
        (zstd.compress(b" " * 9 * 2**20 + body), ZSTD),  # more than comes out at once
    ]:
        assert (await gateway.post(CHAT, data, headers=headers)).text == ANSWER
    assert (await gateway.post(CHAT, body, headers={"Content-Encoding": "gzip"})).status == 400
    for broken in (body, zstd.compress(body)[:-1], zstd.compress(body) + b"more"):
        refused = await gateway.post(CHAT, broken, headers=ZSTD)
        assert (refused.status, refused.json["error"]["message"]) == (400, "The body is not valid zstd data")
    assert b"10,000 zstd frames" in (await gateway.post(CHAT, zstd.compress(b"") * 10_001, headers=ZSTD)).body
    assert (await gateway.post(CHAT, body, headers={"Content-Encoding": "br"})).status == 415


async def test_unknown_routes_and_methods(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    missing = await gateway.post("/chat/completions", VALID)
    assert missing.status == 404
    assert "should end in /v1" in missing.json["error"]["message"]
    wrong_method = await gateway.get(CHAT)
    assert (wrong_method.status, wrong_method.headers["Allow"]) == (405, "POST")
    validate("ErrorResponse", missing.json)
