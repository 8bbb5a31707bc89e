"""Where a request may go after a 400 that the gateway does not recognise."""

import pytest
import pytest_asyncio

from testbed.scripted import ANSWER, ScriptedUpstream, failure
from tests.support.faults import keys, llamacpp, secret, trail
from tests.support.simulated import Rig

pytestmark = pytest.mark.asyncio(loop_scope="module")

REWORDED = failure(400, "This is new wording", code="new_code")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def running(tmp_path_factory):
    async with Rig() as rig:
        first, box, other = ScriptedUpstream(), ScriptedUpstream(), ScriptedUpstream()
        for each in (first, box, other):
            each.url = await rig.serve(each.app())
        upstreams = [
            first.config("first"),
            other.config("outside", type="vllm"),
            other.config("alike", private=True),
            llamacpp(box, private=True),
            other.config("last", type="sglang"),
        ]
        settings = {"keys": keys("all") + keys("narrow", upstreams=["first", "outside"])}
        folder = tmp_path_factory.mktemp("refusals")
        yield await rig.gateway(folder, upstreams, routing={"retries": 0, "cooldown": 0}, **settings), first, box


@pytest.mark.parametrize("stream", [False, True])
async def test_it_moves_only_to_a_private_upstream_of_another_type(running, stream):
    gateway, first, _ = running
    first.script.append(REWORDED)
    reply = await gateway.chat(secret("all"), stream=stream)
    assert (reply.text, await trail(gateway, reply)) == (ANSWER, [("first", "bad_request"), ("box", "ok")])


@pytest.mark.parametrize("second", [failure(400, "Other words"), failure(503), failure(400, "prompt is too long")])
async def test_it_never_goes_outside_later_and_the_client_gets_the_first_refusal(running, second):
    gateway, first, box = running
    first.script.append(REWORDED)
    box.script.append(second)
    reply = await gateway.chat(secret("all"))
    assert (reply.status, reply.json["error"]["code"], b"new wording" in reply.body) == (400, "new_code", True)
    assert [name for name, _ in await trail(gateway, reply)] == ["first", "box"]


@pytest.mark.parametrize(("key", "refusal"), [("narrow", REWORDED), ("all", failure(400, code="content_filter"))])
async def test_the_keys_rules_and_a_filters_verdict_hold(running, key, refusal):
    gateway, first, _ = running
    first.script.append(refusal)
    reply = await gateway.chat(secret(key))
    assert (reply.status, await trail(gateway, reply)) == (400, [("first", "bad_request")])


async def test_a_recognised_refusal_may_go_outside(running):
    gateway, first, _ = running
    first.script.append(failure(400, "This response_format type is unavailable now"))
    assert await trail(gateway, await gateway.chat(secret("all"))) == [("first", "unsupported"), ("outside", "ok")]
