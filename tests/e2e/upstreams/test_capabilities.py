"""What an upstream can do: learned from it, overridden by the file, and never ignored."""

import asyncio

from aiohttp import web

from testbed.harness import until
from testbed.scripted import ANSWER, ScriptedUpstream, after
from testbed.simulators.tgi import TgiSimulator
from tests.support.faults import eventually, launch, llamacpp, origin, refusal, said, trail

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
IMAGE = said([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])


def props(slots=1, context=512, can=False):
    return {
        "total_slots": slots,
        "default_generation_settings": {"n_ctx": context},
        "chat_template_caps": {"supports_tools": can},
        "modalities": {"vision": can},
    }


async def context_lengths(gateway):
    return {model["id"]: model.get("context_length") for model in (await gateway.get("/v1/models")).json["data"]}


async def test_an_upstream_that_would_ignore_a_feature_is_passed_over(start_gateway, scripted):
    plain, able = await scripted(), await scripted()
    plain.props, able.props = props(), props(can=True)
    gateway = await start_gateway(llamacpp(plain, "plain"), llamacpp(able, "able", allow=["chat"]))

    assert origin(await gateway.chat()) == origin(await gateway.chat(tools=TOOLS, tool_choice="none")) == "plain"
    for feature, fields in {"tools": {"tools": TOOLS}, "images": {"messages": IMAGE}}.items():
        assert await trail(gateway, await gateway.chat(**fields)) == [("able", "ok")]
        refused = await gateway.chat(model="only-plain", **fields)
        assert refusal(refused) == (400, "unsupported_feature") and feature in refused.json["error"]["message"]
    assert len(plain.requests) == 2


async def test_capabilities_are_learned_again_after_a_restart(start_gateway, scripted):
    gate = asyncio.Event()
    box = await scripted()
    box.props = props()
    gateway = await start_gateway(llamacpp(box, allow=["chat"]), routing={"cooldown": 0.1})
    assert await context_lengths(gateway) == {"chat": 512}
    box.default = after(gate)
    requests = [await launch(gateway) for _ in range(4)]
    await until(lambda: box.active)
    assert box.most_active == 1

    box.props = props(slots=3, context=4096, can=True)
    await until(lambda: box.active == 3)
    gate.set()
    await asyncio.gather(*requests)
    assert box.most_active == 3
    assert await context_lengths(gateway) == {"chat": 4096}
    assert (await gateway.chat(tools=TOOLS)).status == 200


async def test_the_file_overrides_what_was_learned(start_gateway, scripted):
    gate = asyncio.Event()
    box = await scripted(default=after(gate))
    box.props = props()
    models = {"chat": {}, "small": {"capabilities": {"tools": False, "context_length": 100}}}
    capabilities = {"tools": True, "context_length": 9000}
    gateway = await start_gateway(llamacpp(box, models=models, capabilities=capabilities, max_concurrency=2))

    requests = asyncio.gather(gateway.chat(tools=TOOLS), gateway.chat(tools=TOOLS))
    await until(lambda: box.active == 2)
    gate.set()
    assert [reply.status for reply in await requests] == [200, 200]
    assert refusal(await gateway.chat(model="small", tools=TOOLS)) == (400, "unsupported_feature")
    assert await context_lengths(gateway) == {"chat": 9000, "small": 100}


async def test_a_request_waits_for_the_first_probe_but_only_up_to_connect(start_gateway, scripted, serve):
    async def slow_to_describe(gate):
        @web.middleware
        async def delay(request, handler):
            if request.method == "GET":
                await gate.wait()
            return await handler(request)

        upstream = ScriptedUpstream()
        upstream.props = props()
        app = upstream.app()
        app.middlewares.append(delay)
        upstream.url = await serve(app)
        return upstream

    gate = asyncio.Event()
    slow, mute = await slow_to_describe(gate), await slow_to_describe(asyncio.Event())
    gateway = await start_gateway(
        llamacpp(slow, "slow", allow=["chat"], timeouts={"connect": 60}),
        llamacpp(mute, "mute", allow=["other"], timeouts={"connect": 1}),
        (await scripted()).config("spare", allow=["chat"]),
    )

    request = await launch(gateway, tools=TOOLS)
    gate.set()
    assert origin(await request) == "spare" and not slow.requests
    assert (await gateway.chat(model="other")).text == ANSWER


async def test_tgi_reports_its_limits(start_gateway, serve):
    tgi = TgiSimulator()
    upstream = {"name": "tgi", "type": "tgi", "url": await serve(tgi.app()), "allow": ["chat"]}
    gateway = await start_gateway(upstream)
    assert await context_lengths(gateway) == {"chat": tgi.limits.max_total_tokens}


async def test_a_real_llama_server_reports_its_context_and_has_no_vision(start_gateway, llama_url):
    gateway = await start_gateway({"name": "box", "type": "llamacpp", "url": llama_url, "allow": ["chat"]})
    assert await eventually(lambda: context_lengths(gateway), lambda found: found["chat"]) == {"chat": 1024}
    refused = await gateway.chat(messages=IMAGE)
    assert refusal(refused) == (400, "unsupported_feature") and await trail(gateway, refused) == []
