"""The dashboard in headless Chromium."""

import asyncio
import os
import sys

import pytest
from aiohttp import web
from playwright.async_api import expect

from testbed.browser import PROGRAM, chromium, sign_in
from testbed.scripted import after, completion, failure, reply
from tests.support.launching import SIMULATOR

pytestmark = pytest.mark.skipif(not PROGRAM and not os.environ.get("CI"), reason="there is no `chromium` on the PATH")

KEYS = [{"name": "ops", "key": "sk-ops", "roles": ["admin"]}, {"name": "support", "key": "sk-support"}]
expect.set_options(timeout=20_000)


@pytest.fixture
async def page():
    async with chromium() as browser:
        opened = await browser.new_page()
        complaints = []
        opened.on("pageerror", lambda error: complaints.append(error))
        opened.on("console", lambda line: "Failed to load resource" in line.text or complaints.append(line.text))
        yield opened
    assert not complaints  # a breach of the Content-Security-Policy would be among them


async def test_an_admin_signs_in_and_follows_a_request_from_the_chart_to_its_attempts(start_gateway, scripted, page):
    call = {"id": "call_1", "type": "function", "function": {"name": "find_order", "arguments": '{"number": 7}'}}
    answer = completion({"content": None, "reasoning_content": "Look it up.", "tool_calls": [call]}, "tool_calls")
    first, second = await scripted(default=after(0.05, failure(404, "no such model"))), await scripted(reply(answer))
    gateway = await start_gateway(first.config("first"), second.config("second"), keys=KEYS)
    await gateway.chat("sk-support", messages=[{"role": "user", "content": "Where is order 7?"}])
    await gateway.row((await gateway.chat("sk-ops", stream=True)).id)

    await sign_in(page, f"{gateway.url}/ui", "sk-support")
    await expect(page.get_by_role("alert")).to_contain_text("admin role")
    await sign_in(page, f"{gateway.url}/ui", "sk-ops")
    assert await page.evaluate("document.cookie") == ""
    await expect(page.get_by_label("Tokens", exact=True)).to_contain_text("20 in, 6 out")
    await expect(page.get_by_label("Time to first token over time")).to_be_visible()
    await page.get_by_label("Requests over time").locator("a:has(.main)").first.click()
    await page.get_by_label("Text").fill("order 7")
    await page.get_by_role("button", name="Filter").click()
    await page.wait_for_url("**/requests?text=*")
    await page.locator("tbody tr").click()

    await expect(page.locator(".message")).to_contain_text(["Where is order 7?", "Look it up."])
    await expect(page.locator(".call")).to_contain_text('Tool call find_order call_1 {"number": 7}')
    await expect(page.locator(".attempt")).to_contain_text(["not_found answered 404: no such model", "2. second"])
    failed, answered = [await page.locator(f".attempt rect.{name}").bounding_box() for name in ("failed", "ok")]
    assert failed["x"] + failed["width"] <= answered["x"] + 1

    light = await page.evaluate("getComputedStyle(document.body).backgroundColor")
    await page.emulate_media(color_scheme="dark")
    assert await page.evaluate("getComputedStyle(document.body).backgroundColor") != light
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


async def test_markup_stays_text_and_no_url_in_a_prompt_is_loaded(start_gateway, scripted, serve, page):
    visits = []

    async def note_visit(request):
        visits.append(request.path)
        return web.Response()

    app = web.Application()
    app.router.add_get("/{path:.*}", note_visit)
    url = await serve(app)
    markup = f"\"'></title></div><img class=planted src={url}/a><script>document.title='ran'</script>{{{{7*7}}}}"
    upstream = await scripted(failure(500, markup), reply(completion({"content": markup})))
    gateway = await start_gateway(upstream.config())
    parts = [{"type": "text", "text": text} for text in (markup, "w" * 5000)]
    parts.append({"type": "image_url", "image_url": {"url": f"{url}/picture.png"}})
    fields = {"model": markup, "user": markup, markup: markup, "messages": [{"role": "user", "content": parts}]}
    row = await gateway.row((await gateway.chat(headers={"User-Agent": markup}, **fields)).id)
    assert row["outcome"] == "ok"

    await page.set_viewport_size({"width": 390, "height": 800})
    for path in ("", "/requests", f"/requests?text={markup}", f"/requests/{row['id']}"):
        await page.goto(f"{gateway.url}/ui{path}")
        assert markup in await page.locator("main").text_content()
        assert await page.locator(".planted, main script").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") == 390, path
    await expect(page.locator(".attachment")).to_contain_text(f"(not loaded) {url}/picture.png")
    await page.get_by_role("link", name="request.json").click()
    await page.wait_for_url("**/request.json")
    assert await page.locator(".planted").count() == 0
    assert visits == []


async def test_the_panel_follows_slots_the_queue_and_local_models_without_a_reload(start_gateway, scripted, page):
    release = asyncio.Event()
    upstream = await scripted(default=after(release))
    local = {"name": "local", "type": "tgi", "launch": {"command": [sys.executable, str(SIMULATOR)]}}
    gateway = await start_gateway(
        local | {"models": {"small": {"model_id": "acme/small"}}}, upstream.config("gpu", max_concurrency=2)
    )
    await page.goto(f"{gateway.url}/ui")
    panel = page.locator("#upstreams")
    await expect(panel).to_contain_text("small unloaded")
    calls = asyncio.gather(gateway.chat(model="small"), *(gateway.chat() for _ in range(3)))
    await expect(panel).to_contain_text("small loaded")
    await expect(panel).to_contain_text("3 in progress · 1 queued")
    await expect(panel.get_by_role("row").filter(has_text="gpu")).to_contain_text("2 of 2 1")
    assert b'gateway_model_loaded{model="small",upstream="local"} 1.0' in (await gateway.get("/metrics")).body
    release.set()
    await calls
    await gateway.stop()
    await expect(panel).to_contain_text("The gateway does not answer")
