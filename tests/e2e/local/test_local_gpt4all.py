"""The real gpt4all package, in its child process."""

import importlib.util
import signal
import sys

import aiohttp
import pytest

from gateway.config.schema import Launch
from gateway.core.errors import UpstreamError
from gateway.local.engines import ENGINES
from gateway.local.gguf import read_metadata
from gateway.local.server import command_of
from testbed.harness import run_command
from testbed.provision import small_model
from tests.support.launching import FRANCE, port_of, servers_of

needs_gpt4all = pytest.mark.skipif(not importlib.util.find_spec("gpt4all"), reason="no gpt4all for this platform")
COUNTING = {"model": "chat", "prompt": "1, 2, 3,", "temperature": 0}


def upstream(**settings):
    model = {"file": str(small_model("starcoder")), "context_size": 64, "threads": 1} | settings
    return {"name": "desk", "type": "gpt4all", "models": {"chat": model, "framed": model | {"template": "chatml"}}}


@needs_gpt4all
async def test_chat_completions_stops_and_usage(start_gateway):
    gateway = await start_gateway(upstream())
    client = gateway.openai()
    own = await client.chat.completions.create(model="chat", messages=FRANCE, temperature=0, max_tokens=7)
    assert (own.choices[0].message.content, own.choices[0].finish_reason) == (
        "The capital of France is Paris.",
        "length",
    )
    assert (own.usage.prompt_tokens, own.usage.completion_tokens) == (37, 7)

    framed = await gateway.chat(model="framed", messages=FRANCE, temperature=0, stop="ce is P", stream=True, seed=1)
    assert (framed.text, framed.choices[-1]["finish_reason"]) == ("The capital of Fran", "stop")
    assert framed.headers["x-gateway-dropped-params"] == "seed"
    row = await gateway.row(framed.id)
    assert (row["prompt_tokens"], row["completion_tokens"], row["usage_estimated"]) == (16, 6, 0)

    async def complete(prompt, **fields):
        return (await gateway.post("/v1/completions", COUNTING | {"prompt": prompt} | fields)).json

    two = await complete(["1, 2, 3,", "5, 6, 7,"], max_tokens=2, echo=True)
    assert [choice["text"] for choice in two["choices"]] == ["1, 2, 3, 4", "5, 6, 7, 8"]
    in_bytes = await complete("a龘 b龘 c龘 d龘 e", max_tokens=4)  # this character takes several tokens
    assert (in_bytes["choices"][0]["text"][0], in_bytes["usage"]["completion_tokens"]) == ("龘", 4)
    full = await complete("a " * 55)
    assert (full["usage"]["total_tokens"], full["choices"][0]["finish_reason"]) == (64, "length")
    odd = await gateway.chat(max_tokens=1, top_k=2**70, min_p="x", temperature=-1)
    assert set(odd.headers["x-gateway-dropped-params"].replace(" ", "").split(",")) == {"top_k", "min_p", "temperature"}

    for path, body, words in [
        ("completions", {"prompt": "a " * 100}, "context_length_exceeded"),
        ("completions", {"prompt": ""}, "empty text"),
        ("completions", {"prompt": "a\0b"}, "NUL"),
        ("completions", {"prompt": [1, 2]}, "token ids"),
        ("chat/completions", {"messages": FRANCE, "response_format": {"type": "json_object"}}, "response_format"),
        ("embeddings", {"input": "a"}, "only with a BERT model"),
    ]:
        reply = await gateway.post(f"/v1/{path}", {"model": "chat"} | body)
        assert (reply.status, words in reply.body.decode()) == (400, True), reply.body

    (server,) = servers_of(gateway)
    assert {connection.laddr.ip for connection in server.net_connections()} == {"127.0.0.1"}
    async with aiohttp.request("GET", f"http://127.0.0.1:{port_of(server)}/info") as direct:
        assert direct.status == 401


@needs_gpt4all
async def test_a_client_that_leaves_frees_the_model_and_a_native_crash_spares_the_gateway(start_gateway):
    # It does one thing at a time, so the second call would time out behind 8,000 tokens.
    settings = {"timeouts": {"first_token": 20, "keepalive": 100}, "routing": {"resume": "never"}}
    gateway = await start_gateway(upstream(context_size=8192), **settings)
    endless = COUNTING | {"prompt": "a " * 20, "stream": True}
    async with gateway.open("/v1/completions", endless) as left:
        await left.content.readany()
    assert (await gateway.row(left.headers["x-request-id"]))["outcome"] == "cancelled"
    async with gateway.open("/v1/completions", endless) as running:
        await running.content.readany()
        assert running.status == 200
        servers_of(gateway)[0].send_signal(signal.SIGSEGV)
        assert b"was killed by SIGSEGV" in await running.read()
    assert (await gateway.chat(max_tokens=1)).status == 200


@needs_gpt4all
async def test_a_model_that_it_cannot_load_is_reported(start_gateway):
    gateway = await start_gateway(upstream(file=str(small_model())))
    reply = await gateway.chat()
    assert reply.status == 502
    assert "unknown pre-tokenizer" in reply.json["error"]["message"]


def test_without_the_extra_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpt4all", None)
    with pytest.raises(UpstreamError, match=r"pip install 'llm-audit-gateway\[gpt4all\]'"):
        command_of(ENGINES["gpt4all"], Launch())


@pytest.mark.parametrize("size", [0, 3, 20, 500, 100_000])
def test_a_cut_gguf_file_is_refused(tmp_path, size):
    with small_model().open("rb") as whole:
        (tmp_path / "cut.gguf").write_bytes(whole.read(size))
    with pytest.raises(ValueError, match=r"cut\.gguf is not a whole GGUF file"):
        read_metadata(tmp_path / "cut.gguf")


def test_check_names_the_missing_extra(tmp_path):
    (tmp_path / "config.yaml").write_text("upstreams: [{name: desk, type: gpt4all, models: {chat: {file: a.gguf}}}]")
    program = "import sys; sys.modules['gpt4all'] = None; import gateway.cli; gateway.cli.main()"
    done = run_command("check", cwd=tmp_path, command=[sys.executable, "-c", program])
    assert "Warning: 'desk' cannot start" in done.stdout and "'llm-audit-gateway[gpt4all]'" in done.stdout
