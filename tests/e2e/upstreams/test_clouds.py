"""`credentials`, with the vendors' own libraries, against simulated clouds. conftest.py keeps them on loopback."""

import asyncio
from importlib.metadata import PackageNotFoundError

import pytest
from yarl import URL

from gateway.core.errors import UserError
from gateway.server.configuration import parse_config
from gateway.upstreams import clouds
from testbed.harness import HELLO, run_command, until
from testbed.scripted import ANSWER
from testbed.simulators.anthropic import KEY, AnthropicSimulator
from testbed.simulators.clouds import VERTEX, CloudSimulator, signature_of
from testbed.simulators.responses import REASONER, ResponsesSimulator

CLAUDE, NEWEST = "Claude here.", "Responses here."
MESSAGE = {"model": "claude", "max_tokens": 64, "messages": HELLO}
every_cloud = pytest.mark.parametrize("name", ["aws", "google", "azure"])


def upstreams_at(name, url):
    newest = {"newest": {"name": REASONER, "api": "responses"}}
    if name == "google":
        models = {
            "claude": "claude-haiku-4-5@20251001",
            "chat": "openai/gpt-oss-120b-maas",
            "gemini": "google/gemini-3",
        }
        return [
            {"name": "vertex", "type": "vertex", "url": url + VERTEX, "models": models},
            {"name": "openai", "type": "openai", "url": f"{url}{VERTEX}/publishers/openai/v1", "models": newest},
        ]
    chat_type, claude = ("bedrock", "eu.anthropic.claude-haiku-4-5") if name == "aws" else ("azure", "claude-haiku-4-5")
    return [
        {"name": "claude", "type": "anthropic", "url": f"{url}/anthropic", "models": {"claude": claude}},
        {"name": "chat", "type": chat_type, "url": f"{url}/openai/v1", "models": {"chat": "gpt"} | newest},
    ]


@pytest.fixture
async def chat_models(scripted):
    return await scripted()


@pytest.fixture
async def cloud(name, serve, chat_models):
    claude, responses = AnthropicSimulator(text=CLAUDE), ResponsesSimulator(KEY, NEWEST)
    cloud = CloudSimulator(name, await serve(claude.app()), chat_models.url, await serve(responses.app()))
    cloud.url = await serve(cloud.app())
    return cloud


@pytest.fixture
async def gateway(name, cloud, start_gateway, scripted, tmp_path):
    upstreams = [
        upstream | {"credentials": name, "timeouts": {"connect": 30}} for upstream in upstreams_at(name, cloud.url)
    ]
    spare = (await scripted()).config("spare", private=True, models={"spare": "behind"})
    routing = {"cooldown": 0, "fallbacks": {"claude": ["spare"]}}
    return await start_gateway(*upstreams, spare, routing=routing, env=cloud.environment(tmp_path))


async def check(gateway, env=None):
    return await asyncio.to_thread(run_command, "check", "--probe", cwd=gateway.folder, env=env)


@every_cloud
async def test_one_token_serves_claude_and_chat_models(name, cloud, gateway):
    asked = [gateway.chat(model=model, stream=stream) for model in ("claude", "chat") for stream in (False, True)]
    assert [reply.text for reply in await asyncio.gather(*asked)] == [CLAUDE, CLAUDE, ANSWER, ANSWER]
    assert (await gateway.post("/v1/responses", {"model": "chat", "input": "Héllo"})).status == 200
    # Only Vertex's simulator counts tokens. Elsewhere the gateway estimates them, and goes on using the model.
    assert (await gateway.post("/v1/messages/count_tokens", MESSAGE)).json["input_tokens"] > 0
    assert (await gateway.attempts())[0]["outcome"] == ("ok" if name == "google" else "failed")
    passed = (await gateway.post("/v1/messages", MESSAGE)).json
    assert (passed["id"], passed["content"][0]["text"]) == ("msg_01Simulated", CLAUDE)  # not a translation
    assert (await gateway.post("/v1/messages", MESSAGE | {"model": "chat"})).json["content"][0]["text"] == ANSWER
    assert (await gateway.chat(model="newest")).text == NEWEST
    assert len(cloud.tokens) == 1


@every_cloud
async def test_a_token_is_renewed_before_it_ends_while_other_requests_go_on(cloud, gateway):
    cloud.lifetime = 100
    assert (await gateway.chat()).text == ANSWER
    cloud.may_give.clear()
    times_asked, cloud.lifetime = cloud.times_asked, 3600
    waiting = asyncio.create_task(gateway.chat())
    await until(lambda: cloud.times_asked > times_asked)
    assert (await gateway.chat(model="spare")).text == ANSWER
    cloud.may_give.set()
    assert (await waiting).text == ANSWER
    assert cloud.calls[-1][1] == cloud.tokens[-1] != cloud.tokens[0]


@every_cloud
async def test_missing_or_refused_credentials_fail_over_and_no_token_is_kept(name, cloud, gateway):
    cloud.gives_tokens = False
    assert (await gateway.chat(model="claude")).headers["x-gateway-upstream"] == "spare"
    assert f"has no {name} credentials" in (await gateway.attempts())[0]["error"]
    assert cloud.calls == []

    cloud.gives_tokens, cloud.accepts_tokens = True, False
    refused = await gateway.chat()
    stored = str(await gateway.attempts())
    assert refused.status == 502 and "the token [redacted]" in stored
    assert cloud.tokens[0] not in stored + gateway.log + refused.body.decode()


@pytest.mark.parametrize("name", ["google"])
async def test_googles_token_is_used_to_its_end_while_it_cannot_be_renewed(cloud, gateway):
    cloud.lifetime = 100
    await gateway.chat()
    cloud.gives_tokens = False
    assert (await gateway.chat()).text == ANSWER


@pytest.mark.parametrize("name", ["google"])
async def test_gemini_at_vertex_gets_what_gemini_takes(gateway, chat_models):
    await gateway.chat(model="gemini", store=True)
    assert chat_models.requests[0].body == {"model": "google/gemini-3", "messages": HELLO}


@every_cloud
async def test_check_says_whether_the_machine_has_credentials(name, cloud, gateway, tmp_path):
    without = await check(gateway)
    assert without.returncode == 1 and f"has no {name} credentials: " in without.stdout
    probed = await check(gateway, cloud.environment(tmp_path))
    assert probed.returncode == 0, probed.stdout


@pytest.mark.parametrize(
    ("host", "scope"),
    [
        ("bedrock-runtime.us-east-1.amazonaws.com", "us-east-1/bedrock"),
        ("bedrock-runtime-fips.us-gov-west-1.amazonaws.com", "us-gov-west-1/bedrock"),
        ("vpce-1.bedrock-runtime.eu-west-2.vpce.amazonaws.com", "eu-west-2/bedrock"),
        ("bedrock-mantle.eu-west-1.api.aws", "eu-west-1/bedrock-mantle"),
        ("aws-external-anthropic.us-west-2.api.aws", "us-west-2/aws-external-anthropic"),
    ],
)
async def test_an_aws_address_names_the_service_and_region_to_sign_for(host, scope, monkeypatch):
    """Nothing is sent."""
    for variable, value in {"ACCESS_KEY_ID": "AKIA1", "SECRET_ACCESS_KEY": "secret", "REGION": "sa-east-1"}.items():
        monkeypatch.setenv(f"AWS_{variable}", value)
    headers = await clouds.Identity("aws").headers_for("POST", URL(f"https://{host}/v1/a:b"), b"{}")
    date = headers["X-Amz-Date"]
    signed = {"host": host, "x-amz-date": date}
    expected = signature_of("secret", f"{date[:8]}/{scope}/aws4_request", "POST", "/v1/a:b", "", signed, b"{}")
    assert headers["Authorization"].endswith(f"Signature={expected}")


def upstream_of(settings, folder):
    return parse_config(b"upstreams: [{name: up, %b}]" % settings.encode(), "file", folder).upstreams[0]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("type: anthropic, credentials: aws", "needs `url`"),
        ("type: azure, url: 'http://127.0.0.1:1', credentials: azure, api_key: k", "replaces `api_key`"),
        ("type: vertex, url: 'http://127.0.0.1:1'", "needs `credentials: google`"),
        ("type: vertex, url: 'http://127.0.0.1:1', credentials: gcp", "google"),
    ],
)
def test_mistakes_in_the_file(settings, problem, tmp_path):
    with pytest.raises(UserError, match=problem):
        upstream_of(settings, tmp_path)


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    def lacking(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(clouds, "distribution", lacking)
    with pytest.raises(UserError, match=r"llm-audit-gateway\[aws\]"):
        upstream_of("type: bedrock, url: 'http://127.0.0.1:1', credentials: aws", tmp_path)


def test_a_key_in_the_environment_is_not_sent_beside_the_credentials(monkeypatch, tmp_path):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "long-lived")
    settings = "type: azure, url: 'https://lab.openai.azure.com/openai/v1', credentials: azure"
    assert upstream_of(settings, tmp_path).api_key is None
