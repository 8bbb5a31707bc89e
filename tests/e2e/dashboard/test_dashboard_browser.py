"""The dashboard in headless Chromium."""

import asyncio
import os
import sys
from contextlib import closing

import pytest
from aiohttp import web
from playwright.async_api import expect

from testbed.browser import PROGRAM, chromium, sign_in
from testbed.scripted import after, completion, failure, reply
from tests.support.audit_log import Log, record
from tests.support.batches import line, start_batch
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
        opened.on("console", lambda said: "Failed to load resource" in said.text or complaints.append(said.text))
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
    await expect(page.get_by_role("alert")).to_contain_text("no role that opens the dashboard")
    await sign_in(page, f"{gateway.url}/ui", "sk-ops")
    assert await page.evaluate("document.cookie") == ""
    await expect(page.get_by_label("Tokens", exact=True)).to_contain_text("20 in, 6 out")
    await expect(page.get_by_label("Time to first token over time")).to_be_visible()
    await page.get_by_label("Requests over time").locator("a:has(.main)").first.click()
    await page.get_by_label("Text").fill("order 7")
    await page.get_by_role("button", name="Filter").click()
    await page.wait_for_url("**/requests?text=*")
    await page.locator("tbody tr").click()

    await expect(page.locator(":target mark")).to_have_text("order 7")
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
    await page.goto(await gateway.dashboard_link())
    lists = ("/requests", f"/requests?text={markup}", "/conversations")
    for path in ("", *lists, f"/conversation?id={row['id']}", f"/requests/{row['id']}"):
        await page.goto(f"{gateway.url}/ui{path}")
        assert markup in await page.locator("main").text_content()
        assert await page.locator(".planted, main script").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") == 390, path
    await expect(page.locator(".attachment")).to_contain_text(f"(not loaded) {url}/picture.png")
    async with page.expect_download() as download:
        await page.get_by_role("link", name="request.json").click()
    assert (await download.value).suggested_filename == f"{row['id']}-request.json"
    assert visits == []


async def test_the_panel_follows_slots_the_queue_and_local_models_without_a_reload(start_gateway, scripted, page):
    release = asyncio.Event()
    upstream = await scripted(default=after(release))
    local = {"name": "local", "type": "tgi", "launch": {"command": [sys.executable, str(SIMULATOR)]}}
    gateway = await start_gateway(
        local | {"models": {"small": {"model_id": "acme/small"}}}, upstream.config("gpu", max_concurrency=2)
    )
    await page.goto(await gateway.dashboard_link())
    panel = page.locator("#upstreams")
    await expect(panel).to_contain_text("small unloaded")
    calls = asyncio.gather(gateway.chat(model="small"), *(gateway.chat() for _ in range(3)))
    await expect(panel).to_contain_text("small loaded")
    await expect(panel).to_contain_text("2 in progress · 1 queued")
    await expect(panel.get_by_role("row").filter(has_text="gpu")).to_contain_text("2 of 2 1")
    assert b'gateway_model_loaded{model="small",upstream="local"} 1.0' in (await gateway.get("/metrics")).body
    release.set()
    await calls
    await gateway.stop()
    await expect(panel).to_contain_text("The gateway does not answer")


async def test_on_a_phone_everything_is_in_reach_and_a_refresh_disturbs_nothing(start_gateway, scripted, page):
    release = asyncio.Event()
    gateway = await start_gateway((await scripted(default=after(release))).config("gpu", max_concurrency=1))
    models = [f"meta-llama/Meta-Llama-3.1-70B-Instruct-Turbo-GGUF-{ending}" for ending in ("Q4_K_M", "Q8_0")]
    with closing(Log(gateway.folder)) as log:
        log.write(*(record("Hi", model=models[n % 2], outcome="failed" if n < 6 else "ok") for n in range(76)))
    phone = await page.context.browser.new_page(viewport={"width": 390, "height": 700}, has_touch=True, is_mobile=True)

    async def is_unclipped(locator):
        box = await locator.bounding_box()
        return box["x"] + box["width"] <= 390 and await locator.evaluate("e => e.scrollWidth <= e.clientWidth")

    await phone.goto(f"{await gateway.dashboard_link()}&period=30d")
    await expect(phone.get_by_text("times in UTC")).to_be_visible()
    assert await is_unclipped(phone.get_by_role("cell", name=models[0]))
    await phone.get_by_role("link", name="gpu").first.focus()
    scroll = await phone.evaluate("scrollY")
    calls = asyncio.gather(gateway.chat(), gateway.chat())
    await expect(phone.locator("#live")).to_contain_text("1 in progress · 1 queued")
    assert await phone.evaluate("[document.activeElement.textContent, scrollY]") == ["gpu", scroll] and scroll > 0
    assert await is_unclipped(phone.locator(".slots")) and await is_unclipped(phone.locator(".queue"))
    release.set()
    await calls

    await phone.get_by_label("Errors over time").locator("a:has(.bad)").tap()
    await phone.get_by_label("Errors", exact=True).locator(".readout", has_text="errors 6").tap()
    await expect(phone.locator("tbody tr")).to_have_count(6)
    for cell in await phone.locator("tbody tr").first.locator(".name, .number").filter(visible=True).all():
        assert await is_unclipped(cell)


async def test_a_mistaken_time_keeps_the_form(start_gateway, scripted, page):
    gateway = await start_gateway((await scripted()).config())
    await gateway.chat(user="ann")
    await page.goto(await gateway.dashboard_link())
    await page.goto(f"{gateway.url}/ui/requests")
    user = page.get_by_role("combobox", name="User")
    assert await user.evaluate("input => input.list.options[0].value") == "ann"
    await user.fill("ann")
    await page.get_by_label("Since").fill("a while")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("Since: 'a while' is not a time")
    await expect(user).to_have_value("ann")
    await expect(page.get_by_label("Since")).to_be_focused()
    await page.get_by_label("Since").fill("1 Hour")
    await page.get_by_label("Until").fill("now")
    await page.keyboard.press("Enter")
    await expect(page.locator("tbody tr")).to_have_count(1)


async def test_a_sign_in_outlasts_another_gateways_and_a_link_from_another_site(start_gateway, scripted, serve, page):
    upstream = (await scripted()).config()
    one, other = [await start_gateway(upstream, keys=KEYS) for _ in range(2)]
    await sign_in(page, f"{one.url}/ui", "sk-ops")
    await sign_in(page, f"{other.url}/ui", "sk-ops")
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()

    async def ticket(request):
        return web.Response(text=f'<a href="{one.url}/ui/requests">Look</a>', content_type="text/html")

    app = web.Application()
    app.router.add_get("/", ticket)
    await page.goto((await serve(app)).replace("127.0.0.1", "localhost"))  # to a browser, that is another site
    await page.get_by_role("link").click()
    await expect(page.get_by_role("heading", name="Requests")).to_be_visible()


async def test_a_batchs_progress_moves_by_itself(start_gateway, scripted, page):
    gate = asyncio.Event()
    gateway = await start_gateway((await scripted(default=after(gate))).config(), keys=KEYS)
    await start_batch(gateway.openai("sk-support"), [line("one"), line("two")])
    await sign_in(page, f"{gateway.url}/ui/batches", "sk-ops")
    await expect(page.get_by_role("table")).to_contain_text("0 of 2")
    gate.set()
    await expect(page.get_by_role("table")).to_contain_text("2 of 2")
