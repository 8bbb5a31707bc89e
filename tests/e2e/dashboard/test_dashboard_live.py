"""What the upstreams' panel says of upstreams that are quiet, dead, broken or back."""

import asyncio
import re
import sys
from types import SimpleNamespace

from aiohttp import web

from gateway.routing.health import Health
from gateway.routing.observations import FRESH_SECONDS, Observations
from gateway.routing.status import _verdict
from testbed.harness import free_port, serve_app
from testbed.scripted import FOREVER, ROLE, ScriptedUpstream, answer, failure, sse, text
from tests.support.faults import eventually, llamacpp, origin
from tests.support.pages import markup_of, words_of


async def health_of(gateway, name, path="/ui/live"):
    row = re.search(rf'>{name}</a>.*?<td class="health">(.*?)</td>', await markup_of(gateway, path), re.DOTALL)
    return words_of(row[1])


async def test_the_panel_says_what_is_known(start_gateway, scripted):
    broken, box = await scripted(failure(400), default=failure(500, "the prompt: secret")), await scripted()
    never_starts = {"command": [sys.executable, "-c", "raise SystemExit(3)"]}
    gateway = await start_gateway(
        broken.config("broken", allow=["chat"]),
        llamacpp(box, allow=["other"]),
        {"name": "local", "type": "tgi", "launch": never_starts, "models": {"small": {"model_id": "acme/small"}}},
        routing={"retries": 0},
    )
    await gateway.open_dashboard()
    await gateway.chat()
    assert await health_of(gateway, "broken") == "no recent traffic"  # a refusal is the request's fault
    for model in ("chat", "chat", "small"):
        await gateway.chat(model=model)
    told = await health_of(gateway, "broken")
    assert re.fullmatch(
        r"failing for .*: 2 failures in a row 2 failures in 5 min. Last error .*: it answered 500", told
    )
    assert (await health_of(gateway, "local")).startswith("failing")
    assert await health_of(gateway, "box") == "up passes its health check"
    broken.default = answer
    await gateway.chat()
    assert (await health_of(gateway, "broken")).startswith("up answered")

    box.health_status = 503
    await gateway.reload(gateway.config | {"upstreams": [llamacpp(box, timeouts={"connect": 4}, api_key="k")]})
    told = await eventually(lambda: health_of(gateway, "box"), lambda told: told.startswith("down for"))
    assert told.endswith("it answered 503")


async def test_a_dead_upstream_is_found_without_a_request_and_its_rest_ends(start_gateway, scripted):
    port = free_port()
    killed = ScriptedUpstream()
    runner, killed.url = await serve_app(killed.app())
    late = {"name": "late", "type": "openai", "url": f"http://127.0.0.1:{port}/v1", "allow": ["other"]}
    gateway = await start_gateway(killed.config("killed", allow=["chat"]), late, routing={"cooldown": 0.2})
    await gateway.open_dashboard()
    await runner.cleanup()
    for _ in range(3):
        await gateway.chat(model="other")
    assert "Resting upstream 'late'" in gateway.log
    back = await scripted(port=port)

    await eventually(lambda: health_of(gateway, "killed"), lambda told: told.startswith("down for"))
    told = await eventually(lambda: health_of(gateway, "late"), lambda told: "it can be reached again" in told)
    assert told.startswith("no recent traffic") and "3 failures in 5 min" in told
    assert b'gateway_upstream_state{state="resting",upstream="late"} 0.0' in (await gateway.get("/metrics")).body
    assert back.requests == []


def test_an_old_answer_says_nothing_about_the_present():
    backend = SimpleNamespace(
        observed=Observations(), health=Health(), upstream=SimpleNamespace(url=None), slots=SimpleNamespace(active=0)
    )
    backend.observed.answered_at = 1000
    assert _verdict(backend, 1000 + FRESH_SECONDS - 1).state == "up"
    assert _verdict(backend, 1045) == ("no recent traffic", "answered 45 s ago")
    backend.slots.active = 1
    assert _verdict(backend, 1045).state == "no answer yet"
    backend.observed.streams = 1
    assert _verdict(backend, 1045) == ("up", "is in the middle of an answer")


async def test_every_private_upstream_is_checked_unasked_and_routing_does_not_act_on_it(start_gateway, scripted, serve):
    seen = []

    async def only_a_post(request):
        seen.append((request.method, request.path, await request.text()))
        return web.Response(status=400 if seen[-1][:2] == ("POST", "/v1/chat/completions") else 404)

    async def refuses_its_list(request):
        return web.Response(status=503)

    async def has_lost_its_server(request):
        return web.Response(status=502)

    hiding, proxy, sick = web.Application(), web.Application(), await scripted()
    proxy.router.add_route("*", "/v1/chat/completions", has_lost_its_server)
    hiding.router.add_route("*", "/{path:.*}", only_a_post)
    sick._get = refuses_its_list
    urls = {
        "sick": await serve(sick.app()),
        "dead": f"http://127.0.0.1:{free_port()}",
        "empty": await serve(web.Application()),
        "hiding": await serve(hiding),
        "proxy": await serve(proxy),
    }
    upstreams = [{"name": name, "type": "openai", "url": f"{url}/v1", "private": True} for name, url in urls.items()]
    upstreams += [{"name": f"{name}_llama", "type": "llamacpp", "url": urls[name]} for name in ("empty", "hiding")]
    starts = {"command": [sys.executable, "-c", "open('started', 'w')"]}
    upstreams.append({"name": "local", "type": "tgi", "launch": starts, "models": {"small": {"model_id": "a/b"}}})
    upstreams.append({"name": "cloud", "type": "openai", "url": f"{urls['dead']}/v1"})
    busy = await scripted(sse(ROLE, text("Hello"), FOREVER))
    busy._get = refuses_its_list  # as a server may that does one thing at a time
    busy.url = await serve(busy.app())
    upstreams.insert(0, busy.config("busy", private=True, allow=["long"]))
    gateway = await start_gateway(*upstreams)
    streaming = asyncio.create_task(gateway.chat(model="long", stream=True))

    async def down():
        return set(re.findall(r'state="down",upstream="(\w+)"} 1', (await gateway.get("/metrics")).body.decode()))

    await eventually(down, lambda names: names == {"sick", "dead", "empty", "empty_llama", "proxy"})
    await gateway.open_dashboard()
    assert (await health_of(gateway, "empty")).endswith("it answers 404 to everything")
    assert [await health_of(gateway, name) for name in ("hiding", "hiding_llama")] == ["up passes its health check"] * 2
    assert {body for _, _, body in seen} == {""} and not (gateway.folder / "started").exists()
    assert origin(await gateway.chat()) == "sick"
    assert "sick" not in await down()
    await asyncio.sleep(2.5)  # by when its first words are too old to count
    assert "busy" not in await down()
    streaming.cancel()
