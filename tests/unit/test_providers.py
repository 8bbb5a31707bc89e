"""Providers' default addresses and keys, call ids, proxies and usage."""

import json
import os
import re
import socket

import pytest
from yarl import URL

from gateway.config.load import ConfigError
from gateway.core import call_ids
from gateway.core.errors import UpstreamError
from gateway.core.normalise import normalise_usage
from gateway.core.reasoning import TaggedReasoning
from gateway.server.configuration import parse_config
from gateway.upstreams import adapter_class
from gateway.upstreams.connections import Connections, PreparedRequest
from gateway.upstreams.http import proxy_for
from gateway.upstreams.providers.message_changes import StrictOrder
from gateway.upstreams.providers.table import PROVIDERS
from testbed.harness import ROOT


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for provider in PROVIDERS.values():
        if variable := provider.defaults.key_variable:
            monkeypatch.setenv(variable, f"from {variable}\n")


def upstream(**settings):
    return parse_config(json.dumps({"upstreams": [{"name": "a"} | settings]}).encode(), "file", ROOT).upstreams[0]


def test_the_page_gives_each_types_address_and_variable():
    page = (ROOT / "docs/reference/providers.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (None: )?`(http\S+)` \| (?:`(\w+)`|None)", page, re.MULTILINE)
    assert [name for name, *_ in rows] == sorted(PROVIDERS)
    for name, needs_url, url, variable in rows:
        url = url.replace("REGION", "us-east-1")
        config = upstream(type=name, url=url if needs_url else None)
        assert (config.url, config.api_key, config.private) == (url, f"from {variable}" if variable else None, False)
    example = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    assert parse_config(example.encode(), "page", ROOT).upstreams[0].api_key == "from GROQ_API_KEY"


@pytest.mark.parametrize(
    ("kind", "url", "is_read"),
    [
        ("groq", "https://api.groq.com/openai/v1/", True),
        ("groq", "http://api.groq.com/openai/v1", False),
        ("groq", "https://api.groq.com.example/openai/v1", False),
        ("vllm", "http://127.0.0.1:8000/v1", True),
        ("vllm", "http://127.0.0.1:8001/v1", False),
        ("azure", "https://openai.azure.com.example/openai/v1", False),
        ("bedrock", "https://bedrock-mantle.eu-west-1.api.aws/v1", True),
        ("bedrock", "https://bedrock-runtime.s3.amazonaws.com/v1", False),
        ("openai", "https://api.openai.com/v1", False),
    ],
)
def test_the_variable_is_read_only_at_the_providers_own_address(kind, url, is_read):
    assert (upstream(type=kind, url=url).api_key is not None) == is_read


def test_a_hosted_provider_needs_a_key(monkeypatch):
    monkeypatch.delenv("GROQ_API_KEY")
    monkeypatch.delenv("VLLM_API_KEY")
    with pytest.raises(ConfigError, match="needs a key: set `api_key`, or GROQ_API_KEY"):
        upstream(type="groq")
    assert (upstream(type="groq", api_key="mine").api_key, upstream(type="vllm").api_key) == ("mine", None)


def test_openai_is_known_not_to_prefill_only_without_a_url():
    assert upstream(type="openai").capabilities.prefill is False
    config = upstream(type="openai", url="https://api.openai.com/v1", models={"a": "a"})
    known = adapter_class(config)(config, None).capabilities_of(config.models["a"])
    assert (config.capabilities.prefill, known.prefill) == (None, None)


def test_a_packed_id_is_portable_and_gives_back_both_parts():
    packed = call_ids.pack("functions.é:0", "a+/==")
    assert call_ids.PORTABLE.fullmatch(packed)
    assert call_ids.unpack(packed) == ("functions.é:0", "a+/==", None)
    assert re.fullmatch("[A-Z0-9]{9}", call_ids.fit(packed))
    for other in ("call_1", "call_gw_", "call_gw_é", "call_gw_a", "call_gw_WzFd"):
        assert call_ids.unpack(other) == (other, None, None)


def test_a_strict_order_gives_every_call_its_result():
    calls = {"role": "assistant", "tool_calls": [{"id": "a"}, {"id": "b"}]}
    result = {"role": "tool", "tool_call_id": "b", "content": "Sunny"}
    body = {"messages": [calls, {"role": "system", "content": "Be brief."}, result]}
    assert StrictOrder().apply(body) == ["messages.order"]
    order = [message.get("tool_call_id", message["role"]) for message in body["messages"]]
    assert (order, body["messages"][2]) == (["assistant", "a", "b", "assistant", "user"], result)
    assert StrictOrder().apply(body) == []


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        ("\n<think>a < b</think>\n\nSo <think>", "a < b", "So <think>"),
        ("<think>cut off </thi", "cut off </thi", ""),
        (" <th", "", " <th"),
        ("<table>", "", "<table>"),
    ],
)
def test_tagged_reasoning_is_found_wherever_the_text_is_cut(text, reasoning, answer):
    for cut in range(len(text) + 1):
        tagged, deltas = TaggedReasoning(lambda tag: False), [{"content": text[:cut]}, {"content": text[cut:]}, {}]
        for delta in deltas:
            tagged.move(delta, is_last=delta is deltas[-1])
        joined = ["".join(delta.get(name, "") for delta in deltas) for name in ("reasoning_content", "content")]
        assert joined == [reasoning, answer]


def test_usage_that_is_normalised_twice_counts_once():
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 10, "cost": 1, "is_byok": True}
    usage |= {"completion_tokens_details": {"reasoning_tokens": 3}, "cost_details": {"upstream_inference_cost": 2}}
    twice = normalise_usage(normalise_usage(usage))
    assert (twice["completion_tokens"], twice["total_tokens"], twice["cost"]) == (5, 10, 3)


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("", "https://llm.example", False),
        ("*", "https://llm.example", True),
        ("other.example, .example", "https://llm.example", True),
        ("lm.example", "https://llm.example", False),
        ("192.0.2.0/24", "https://192.0.2.7:8443", True),
        ("192.0.2.0/24", "https://198.51.100.7", False),
        ("llm.example:8443", "https://llm.example:8443", True),
        ("llm.example:443", "https://llm.example", True),
        ("llm.example:8443", "https://llm.example", False),
        ("192.0.2.7:8443", "https://192.0.2.7:8443", True),
        ("2001:db8::1", "https://[2001:db8::1]", True),
    ],
)
@pytest.mark.parametrize("variable", ["HTTPS_PROXY", "ALL_PROXY"])
def test_proxy_variables(monkeypatch, variable, no_proxy, url, is_direct):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("ALL_PROXY", "general.example")
    monkeypatch.setenv(variable, "me:pw@proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(URL(url)) == (None if is_direct else "http://me:pw@proxy.example:3128")


async def test_a_socks_proxy_is_named_as_the_cause():
    with pytest.raises(UpstreamError, match="not an HTTP proxy"):
        PreparedRequest("GET", URL("http://127.0.0.1"), {}, "socks5://127.0.0.1:1080")


async def test_connections_have_tcp_keepalive(scripted):
    connections = Connections()
    connection = await connections._connect(
        PreparedRequest("GET", URL((await scripted()).url), {}, None), 5, fresh=True
    )
    opened = connection.transport.get_extra_info("socket")
    assert opened.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert opened.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 60
    connection.close()
    await connections.close(0)
