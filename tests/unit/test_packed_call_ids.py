"""An id into which the gateway has packed something reaches no upstream."""

import json

import pytest

from gateway.core.call_ids import pack
from testbed.fuzz.replies import FAMILIES
from testbed.fuzz.rig import MODEL, serve
from testbed.fuzz.traffic import reply_of, seeds_for

CALL_ID = pack("functions.weather:0", "signed" * 500)
CHAT = [
    {"role": "assistant", "tool_calls": [{"id": CALL_ID, "function": {"name": "weather", "arguments": "{}"}}]},
    {"role": "tool", "tool_call_id": CALL_ID, "content": "Sunny"},
]
MESSAGES = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": CALL_ID, "name": "weather", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": CALL_ID, "content": "Sunny"}]},
]


def ask(name, route, turns):
    """The client's reply, and the call that held the conversation."""
    family, calls = FAMILIES[name], []

    def answer(path, body):
        calls.append(body.decode())
        return reply_of(seeds_for(family, path, body)[0])

    body = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}, *turns]}
    served = serve([family.settings[-1]], route, json.dumps(body).encode(), answer)
    return served, next(call for call in calls if "Sunny" in call)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("route", "turns"), [("/v1/chat/completions", CHAT), ("/v1/messages", MESSAGES)])
def test_no_adapter_passes_a_packed_id_on(name, route, turns):
    served, sent = ask(name, route, turns)
    assert served.status == 200 and "call_gw_" not in sent
    if name in ("gpt4all", "replicate", "tgi"):
        assert "[Result of weather]" in sent


@pytest.mark.parametrize(("name", "route"), [("ollama", "/v1/messages"), ("llamacpp", "/v1/messages/count_tokens")])
def test_the_original_id_is_sent_and_the_lost_signature_named(name, route):
    served, sent = ask(name, route, MESSAGES)
    assert sent.count('"functions.weather:0"') == 2
    assert "messages.thought_signature" in served.headers["x-gateway-dropped-params"]
