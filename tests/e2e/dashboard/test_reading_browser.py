"""Finding and reading conversations in headless Chromium."""

import json

import pytest
from playwright.async_api import expect

from testbed.scripted import ANSWER, completion, reply
from tests.e2e.dashboard import test_dashboard_browser
from tests.support.faults import eventually, said
from tests.support.pages import text_of

pytestmark = [test_dashboard_browser.pytestmark, pytest.mark.asyncio(loop_scope="module")]

ANSWERED = {"role": "assistant", "content": ANSWER}


def settings(upstream):
    price = {"input": 1000, "output": 1000}
    return {
        "upstreams": [
            upstream.config("cloud", private=False, models={"chat": {"price": price}, "unpriced": {}}),
            upstream.config("gpu", private=True, models={"chat": {}}),
        ],
        "keys": test_dashboard_browser.KEYS,
        "guards": [{"name": "projects", "pattern": r"PROJ-\d{4}", "action": "keep_private"}],
    }


async def say(site, name, messages, **fields):
    answer = await site.chat("sk-support", {"x-conversation-id": name}, messages=messages, **fields)
    assert answer.status == 200, answer.body


async def talk(site, name, questions):
    history = []
    for question in questions:
        history += said(question)
        await say(site, name, history)
        history.append(ANSWERED)
    return history


async def test_each_turn_that_a_guard_kept_private_says_so(site, window):
    await talk(site, "guarded", ["Hi", "About PROJ-1234", "And then?"])
    await window.open("/ui/conversation?id=guarded")
    notices = [window.page.get_by_label(f"Turn {n}").get_by_text("kept the request private") for n in (1, 2, 3)]
    assert [await notice.count() for notice in notices] == [0, 1, 1]


async def test_a_search_leads_to_the_turn_that_first_said_it(site, window):
    await talk(site, "long", ["filler " * 900 + "a Needle" if n == 28 else f"Question {n}" for n in range(1, 31)])
    page = window.page
    await window.open("/ui/conversations")
    await page.get_by_label("Text").fill("needle")
    await window.enter(page.get_by_label("Text"))
    await window.enter(page.locator("a.row"))
    await expect(page.get_by_label("Turn 28").locator("mark")).to_be_in_viewport()
    await expect(page.locator("mark")).to_have_text(["Needle"])


@pytest.mark.parametrize("wrapping", ["plain", "nested", "cut"])
async def test_a_tools_json_is_unescaped_and_marked(site, window, wrapping):
    result = json.dumps({"note": f'Café "{wrapping}"\nopens at 9', "open": True})
    result = {"plain": result, "nested": json.dumps([{"text": result}]), "cut": result[:-5]}[wrapping]
    call = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    used = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call_1", "content": result}]
    await say(site, wrapping, [*said("When?"), *used, *[ANSWERED, *said("Well?")] * 7])
    page = window.page
    for listing in ("conversations", "requests"):
        await window.open(f'/ui/{listing}?text=café "{wrapping}"')
        await window.enter(page.locator("a.row"))
        await expect(page.locator(".tool mark")).to_have_text(f'Café "{wrapping}"')
        await expect(page.locator(".tool mark")).to_be_in_viewport()
    if wrapping != "cut":
        await window.open(page.url.partition("?")[0])
        await expect(page.locator(".tool .text")).to_contain_text(f'note: Café "{wrapping}" opens at 9')


async def test_every_page_in_the_navigation_fits(site, window):
    call = {"id": "call_1", "type": "function", "function": {"name": "read_file", "arguments": "{}"}}
    site.upstream.script = [reply(completion({"content": None, "tool_calls": [call]}))]
    await say(site, "tools", said("Read it"))
    await eventually(lambda: text_of(site, "/ui/tools", "sk-ops"), lambda text: "read_file" in text)
    await window.open("/ui")
    links = window.page.locator(".top nav a")
    for link in await links.all():
        await window.enter(link)
        await expect(window.page.locator("h1")).to_have_text(await link.inner_text())
    await window.page.set_viewport_size({"width": 1024, "height": 700})
    assert (await window.page.locator(".top").bounding_box())["height"] < 60  # one line


async def test_a_request_for_a_title_is_no_compaction(site, window):
    system = {"role": "system", "content": "Be brief."}
    history = [system, *said("One"), ANSWERED, *said("Two"), ANSWERED, *said("Three")]
    await say(site, "titled", history)
    await say(site, "titled", [system, *said(f"Give this chat a title.\nUSER: Three\nASSISTANT: {ANSWER}")])
    await window.open("/ui/conversation?id=titled")
    await expect(window.page.locator(".notice")).to_have_text(
        "It does not repeat the history of the turns just before it."
    )


async def test_people_who_open_alike_are_not_read_as_one(site, window):
    for messages in (
        said("Morning"),
        said("Morning"),
        *([*said("Morning"), ANSWERED, *said(x)] for x in ("Tax", "Rash")),
    ):
        await site.chat("sk-support", messages=messages)
    await window.open("/ui/conversations?text=Rash")
    await window.enter(window.page.locator("a.row"))
    await expect(window.page.locator(".user .text")).to_have_text(["Morning", "Rash"])


async def test_a_total_says_that_it_lacks_costs_and_lists_name_the_user(site, window):
    for model in ("chat", "unpriced"):
        await say(site, "mixed", said("Hi"), model=model, user="ann")
    page = window.page
    await window.open("/ui/requests?user=ann")
    await expect(page.locator("td[data-label=user]")).to_have_text(["ann", "ann"])
    await window.open("/ui/conversations?user=ann")
    await expect(page.locator("td[data-label=cost]")).to_have_text("≥ 0.013")
    await window.enter(page.locator("a.row"))
    await expect(page.get_by_label("Details")).to_contain_text("Cost≥ 0.013 Without a cost1 of the turns")
    await window.open("/ui")
    await expect(page.get_by_label("By key").get_by_role("row", name="support")).to_contain_text("≥")
    await expect(page.get_by_label("By model").get_by_role("row", name="unpriced")).to_contain_text("unknown")


async def test_paging_keeps_a_conversation_that_goes_on(site, window):
    for number in range(51):
        await say(site, f"paged-{number}", said(f"Topic {number}"), user="pat")
    await window.open("/ui/conversations?user=pat")
    await say(site, "paged-0", said("Still here"), user="pat")
    await window.enter(window.page.get_by_role("link", name="Older").first)
    await expect(window.page.locator("td.said")).to_have_text(["Topic 0"])
