"""The targets for MCP: a client's messages are damaged, or a server's."""

import functools
from random import Random

from msgspec import Struct, structs

from gateway.core.jsonio import dumps, loads, loads_or_none
from testbed.fuzz.mutation import Mutator, as_header, damage, words_in
from testbed.fuzz.replies import Seed, sse
from testbed.fuzz.rig import LOG, Reply, visit
from testbed.fuzz.traffic import answers_from, damaged_reply, reply_of

_TOKEN = "the-servers-token"
_SETTINGS = {
    "mcp_servers": [{"name": "tickets", "url": "http://127.0.0.1:9/mcp", "headers": {"X-Token": _TOKEN}}],
    "guards": [{"name": "cards", "detect": ["card"], "action": "record"}],
}
_ID = "its-id"  # in a server's message, it stands for the id that the server was sent
_VERSION = "io.modelcontextprotocol/protocolVersion"
_META = {
    "progressToken": 1,
    "threadId": "t",
    "callId": "call_1",
    _VERSION: "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {"extensions": {"io.modelcontextprotocol/tasks": {}}},
}
_CALL = {"name": "open", "arguments": {"title": "Card 4111 1111 1111 1111"}}
_MESSAGES = [
    {"jsonrpc": "2.0"} | message
    for message in (
        {"id": 1, "method": "initialize", "params": {"protocolVersion": "2025-06-18", "capabilities": {}}},
        {"id": 1, "method": "server/discover", "params": {"_meta": _META}},
        {"method": "notifications/cancelled", "params": {"requestId": 1}},
        {"id": "a", "method": "tools/list", "params": {"cursor": None}},
        {"id": 2, "method": "tools/call", "params": _CALL},
        {"id": 2, "method": "tools/call", "params": _CALL | {"_meta": _META, "inputResponses": {"a": {}}}},
        {"id": 3, "result": {"action": "accept", "content": {"name": "Ann"}}},
        {"id": 3, "error": {"code": -1, "message": "No"}},
    )
]
_HEADERS = {
    "Accept": b"application/json",
    "MCP-Protocol-Version": b"2026-07-28",
    "Mcp-Method": b"tools/call",
    "Mcp-Name": b"=?base64?b3Blbg==?=",
    "Mcp-Param-Region": b"north",
    "Mcp-Session-Id": b"00ff.session",
}
_TOOL = {"name": "open", "description": "Opens", "inputSchema": {"type": "object"}, "annotations": {"title": "O"}}
_GREETING = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "instructions": "Be brief", "ttlMs": 1}
_RESULTS = {
    "initialize": [_GREETING],
    "server/discover": [_GREETING | {"supportedVersions": ["2026-07-28"], "cacheScope": "public"}],
    "tools/list": [{"tools": [_TOOL]}, {"tools": [_TOOL]}, {"tools": [_TOOL | {"name": "shut"}], "nextCursor": "2"}],
    "tools/call": [
        {"content": [{"type": "text", "text": f"Opened with {_TOKEN}"}], "resultType": "complete"},
        {"content": [{"type": "image", "data": "AAAA"}], "structuredContent": {"a": 1}, "isError": True},
        {"resultType": "input_required", "inputRequests": {"a": {"method": "elicitation/create"}}},
    ],
}
_ASIDES = [
    {"jsonrpc": "2.0", "method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}},
    {"jsonrpc": "2.0", "id": 3, "method": "elicitation/create", "params": {"message": "Who?"}},
]
_ERROR = {"jsonrpc": "2.0", "id": _ID, "error": {"code": -32602, "message": "No", "data": {"supported": ["a"]}}}
_REFUSALS = [Seed(_ERROR), Seed(_ERROR, status=400), Seed([_ERROR], sse)]


class Messages(Struct):
    sent: list[str]  # as Latin-1
    headers: dict[str, str] = {}
    replies: dict[str, list[Reply]] = {}

    def run(self, invent=None):
        """Returns the last reply."""
        scripted = answers_from(self.replies, invent)

        def answer(path, body):
            reply, id = scripted(path, body), dumps(loads(body or b"{}").get("id")).decode("latin-1")
            return structs.replace(reply, reads=[read.replace(f'"{_ID}"', id) for read in reply.reads])

        return visit([{"type": "anthropic"}], _SETTINGS, answer, self._converse)

    async def _converse(self, ask):
        LOG.connection.execute("DELETE FROM mcp_pin")
        headers = {"Accept": "application/json, text/event-stream"} | self.headers
        for message in self.sent:
            served = await ask("POST", "/mcp/tickets", message.encode("latin-1"), headers)
            assert _TOKEN in message or _TOKEN.encode() not in served.body, "the client got the server's credential"
        return served


def damaged_messages(random: Random):
    body = dumps(_mutator().mutate(random.choice(_MESSAGES), random))
    body = damage(body, random) if random.random() < 0.05 else body
    names = random.sample(list(_HEADERS), random.choice((0, 0, 1, 2)))
    values = (damage(_HEADERS[name], random)[:4000] if random.random() < 0.5 else _HEADERS[name] for name in names)
    case = Messages([body.decode("latin-1")], dict(zip(names, map(as_header, values), strict=True)))
    return case, functools.partial(case.run, lambda path, sent: reply_of(_seed(sent, random)))


def damaged_replies(random: Random):
    """Several messages, so that what is pinned is also compared."""

    def invent(path, sent):
        seed = _seed(sent, random) if random.random() < 0.9 else random.choice(_REFUSALS)
        reply = damaged_reply(seed, _mutator(), random) if random.random() < 0.6 else reply_of(seed)
        if seed.is_stream and random.random() < 0.2:  # it is then asked for the rest
            reply.reads[-1:] = [f"id: {random.choice(('1', 'é', ''))}\nretry: 1\ndata:\n\n"]
        reply.headers["mcp-session-id"] = random.choice(("session",) * 20 + ("", "é", "a" * 2000))
        return reply

    case = Messages([dumps(message).decode() for message in random.choices(_MESSAGES, k=3)])
    return case, functools.partial(case.run, invent)


def _seed(sent, random):
    method = (loads_or_none(sent) or {}).get("method", "tools/call")
    response = {"jsonrpc": "2.0", "id": _ID, "result": random.choice(_RESULTS.get(method, [{}]))}
    return Seed(response) if random.random() < 0.5 else Seed([*_ASIDES, response], sse)


@functools.cache
def _mutator():
    return Mutator([*_MESSAGES, _RESULTS, *_ASIDES, _ERROR], words_in("mcp/*.py", "audit/tool_calls.py"))
