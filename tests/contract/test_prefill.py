"""A final assistant message that the client wants continued, at each self-hosted type and at Replicate."""

import pytest
import pytest_asyncio

from testbed.simulators.replicate import ReplicateSimulator
from testbed.simulators.tgi import TgiSimulator
from tests.support.launching import FRANCE
from tests.support.simulated import Rig, dropped

pytestmark = pytest.mark.asyncio(loop_scope="module")
either_way = pytest.mark.parametrize("stream", [False, True])


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(tmp_path_factory, llama_url):
    async with Rig() as rig:
        cloud = ReplicateSimulator()
        upstreams = [
            {"name": "llamacpp", "type": "llamacpp", "url": llama_url, "models": {"llamacpp": "smollm"}},
            {
                "name": "replicate",
                "type": "replicate",
                "url": await rig.serve(cloud.app()),
                "api_key": cloud.token,
                "models": {"replicate": "meta/meta-llama-3-8b-instruct"},
            },
        ]
        for release in ("2.4.1", "3.3.7"):
            url = await rig.serve(TgiSimulator(version=release, tokens=[" Paris", "."]).app())
            models = {f"tgi-{release}": "acme/simulated", f"template-{release}": {"template": "chatml"}}
            upstreams.append({"name": release, "type": "tgi", "url": url, "models": models})
        yield await rig.gateway(tmp_path_factory.mktemp("prefill"), upstreams)


def continue_from(gateway, begun, **fields):
    messages = [*FRANCE, {"role": "assistant", "content": begun, "prefix": True}]
    return gateway.chat(messages=messages, continue_final_message=True, temperature=0, max_tokens=2, **fields)


@either_way
@pytest.mark.parametrize("model", ["llamacpp", "tgi-3.3.7", "template-2.4.1"])
async def test_the_answer_is_just_the_continuation(gateway, model, stream):
    reply = await continue_from(gateway, "The capital of France is", model=model, stream=stream)
    assert (reply.text, dropped(reply)) == (" Paris.", set())


async def test_a_whole_reply_from_llama_server_loses_its_echo(gateway):
    tools = [{"type": "function", "function": {"name": "clock"}}]
    fields = {"model": "llamacpp", "logprobs": True, "tools": tools, "tool_choice": "none"}
    assert (await continue_from(gateway, "The capital of France is", **fields)).text == " Paris."


@either_way
async def test_the_whitespace_that_tgi_trims_is_not_doubled(gateway, stream):
    assert (await continue_from(gateway, "The capital is ", model="tgi-3.3.7", stream=stream)).text == "Paris."


@pytest.mark.parametrize(("model", "is_named"), [("replicate", False), ("tgi-2.4.1", True)])
async def test_prefill_is_named_only_where_it_is_in_doubt(gateway, model, is_named):
    assert ("prefill" in dropped(await continue_from(gateway, "The capital", model=model))) == is_named
