"""The overview in headless Chromium: on a cluster, while requests wait or stream, and on a narrow phone."""

# ruff: noqa: F811

import asyncio
import re
import shutil
import signal

import pytest
from playwright.async_api import expect

from gateway.dashboard.rendering import NOTHING
from testbed.browser import sign_in
from testbed.harness import GatewayProcess, command_with, free_port, until
from testbed.nginx import running_balancer
from testbed.scripted import FOREVER, after, sse, text
from tests.e2e.dashboard.test_dashboard_browser import KEYS, page, pytestmark  # noqa: F401


def row(page, name):
    return page.locator("#live tr").filter(has=page.locator(".who", has_text=name))


async def assert_fits(page):
    await page.set_viewport_size({"width": 320, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") == 320
    spilling = "cards => cards.filter(card => card.scrollWidth > card.clientWidth).map(card => card.innerText)"
    assert await page.eval_on_selector_all(".card", spilling) == []


async def test_each_gateway_shows_the_whole_cluster_and_its_dead(start_gateway, scripted, postgres_url, page):
    upstream = await scripted(default=after(FOREVER))
    shared = {"keys": KEYS, "audit": {"database": postgres_url}, "timeouts": {"shutdown": 0}}
    gpu = upstream.config("gpu", max_concurrency=2, allow=["chat"])
    spare = upstream.config("spare", type="llamacpp", allow=["other"])
    cut_off = spare | {"url": f"http://127.0.0.1:{free_port()}"}
    names = {"north": spare, "south": spare, "west": cut_off, "retired": spare}
    north, south, west, retired = await asyncio.gather(
        *(start_gateway(gpu, second, node=name, **shared) for name, second in names.items())
    )
    await retired.stop()
    calls = [asyncio.create_task(node.chat("sk-support")) for node in (north, south)]
    await until(lambda: upstream.active == 2)
    calls += [asyncio.create_task(node.chat("sk-support")) for node in (north, south, south)]

    for node in (south, west, north):
        await page.context.clear_cookies()
        await sign_in(page, f"{node.url}/ui", "sk-ops")
        await expect(page.locator("#live header").first).to_contain_text("2 in progress · 3 queued")
        await expect(row(page, "gpu").locator(".slots, .queue")).to_have_text(["2 of 2", "3"])
        await expect(row(page, "spare").locator(".health")).to_contain_text("down as seen by west")
        await expect(page.get_by_label("Gateways").locator(".who")).to_contain_text(["north", "south", "west"])
        await expect(page.get_by_label("Gateways").locator(".badge")).to_have_text(["up"] * 3)
    await expect(row(page, "south").locator(".number")).to_have_text(["1", "2"])

    await west.stop(signal.SIGKILL)
    await expect(row(page, "west").locator(".health")).to_contain_text("dead last heard from")
    await expect(row(page, "spare").locator(".badge")).to_have_text("up")
    await assert_fits(page)
    await west.start()
    await expect(row(page, "west").locator(".badge")).to_have_text("up")
    for call in calls:
        call.cancel()


@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")
async def test_behind_nginx_a_frozen_gateway_does_not_stop_the_panel(
    start_gateway, scripted, postgres_url, page, tmp_path
):
    gpu, shared = (await scripted()).config("gpu", private=True), {"keys": KEYS, "audit": {"database": postgres_url}}
    nodes = await asyncio.gather(*(start_gateway(gpu, node=name, **shared) for name in ("north", "south", "west")))
    await nodes[0].chat("sk-support")
    async with running_balancer(tmp_path, [node.url.removeprefix("http://") for node in nodes]) as url:
        await sign_in(page, f"{url}/ui", "sk-ops")
        await page.evaluate(
            "new MutationObserver(() => window.wasStale ||= !stale.hidden).observe(stale, {attributes: true})"
        )
        nodes[1].process.send_signal(signal.SIGSTOP)
        try:
            await expect(row(page, "south").locator(".badge")).to_have_text("silent", timeout=15_000)
            await nodes[2].chat("sk-support")
            await expect(row(page, "gpu").locator(".health")).to_have_text(
                re.compile("answered (just now|[1-6] s ago)")
            )
        finally:
            nodes[1].process.send_signal(signal.SIGCONT)
        assert not await page.evaluate("window.wasStale")


async def test_a_long_stream_is_an_answer_and_a_queued_request_is_not_in_progress(tmp_path, scripted, page):
    upstream = await scripted(default=sse(text("Once"), FOREVER))
    hurried = command_with({"gateway.routing.status.FRESH_SECONDS": 0})
    config = {"upstreams": [upstream.config("gpu", max_concurrency=1)], "keys": KEYS}
    gateway = GatewayProcess(tmp_path, config, command=hurried)
    try:
        await gateway.start()
        await sign_in(page, f"{gateway.url}/ui", "sk-ops")
        async with gateway.open_stream("sk-support"):
            waiting = asyncio.create_task(gateway.chat("sk-support"))
            await expect(page.locator("#live header")).to_contain_text("1 in progress · 1 queued")
            await expect(row(page, "gpu").locator(".health")).to_have_text("up is in the middle of an answer")
            waiting.cancel()
        await expect(row(page, "gpu").locator(".badge")).to_have_text("no recent traffic")
    finally:
        await gateway.close()


async def test_the_first_token_leads_to_streams_alone_and_the_page_fits_a_narrow_phone(start_gateway, scripted, page):
    long = "an-upstream-with-a-very-long-name-" * 2
    models = {long: {"price": {"input": 1e9}}}
    gateway = await start_gateway((await scripted()).config(long, models=models), keys=KEYS, node=long)
    streamed = await gateway.chat("sk-support", model=long, stream=True)
    await gateway.row((await gateway.chat("sk-support", model=long)).id)
    await sign_in(page, f"{gateway.url}/ui", "sk-ops")
    await assert_fits(page)

    card = page.get_by_label("Time to first token", exact=True)
    await card.locator(".figure").click()
    await expect(page.locator("tbody a.row")).to_have_attribute("href", f"/ui/requests/{streamed.id}")
    await page.go_back()
    await card.get_by_role("group").focus()
    while f"median {NOTHING}" in (await card.locator(".readout").text_content() or f"median {NOTHING}"):
        await page.keyboard.press("ArrowLeft")
    await page.keyboard.press("Enter")
    await expect(page.locator("tbody a.row")).to_have_attribute("href", f"/ui/requests/{streamed.id}")
