"""The dashboard's pages of keys and budgets in headless Chromium."""

import asyncio
from urllib.parse import quote

import pytest
from playwright.async_api import expect

from tests.e2e.dashboard import test_dashboard_browser

pytestmark = [test_dashboard_browser.pytestmark, pytest.mark.asyncio(loop_scope="module")]


def settings(upstream):
    priced = {"price": {"input": 0, "output": 0, "per_request": 1}}
    return {
        "upstreams": [upstream.config(models={"chat": priced, "big": priced}), upstream.config("any", allow=["beh*"])],
        "keys": [
            *test_dashboard_browser.KEYS,
            {"name": "lead", "key": "sk-lead", "roles": ["team_admin"], "team": "lab"},
        ],
        "teams": [
            {"name": "lab", "deny": ["big"]},
            {"name": "sales", "budget": {"month": 1_000_000}, "per_user": {"budget": {"week": 2}}},
        ],
        "managed_keys": True,
    }


async def make(site, name, **rules):
    return (await site.post("/admin/keys", {"name": name} | rules, "sk-ops")).json["key"]


async def change(site, name, **rules):
    assert (await site.post(f"/admin/keys/{name}", rules, "sk-ops", method="PATCH")).status == 200


async def rules_of(site, name):
    return next(key["rules"] for key in (await site.get("/admin/keys", "sk-ops")).json["data"] if key["name"] == name)


def button(window, name):
    return window.page.get_by_role("button", name=name)


def field(window, label):
    return window.page.get_by_label(label, exact=True)


async def test_an_admin_makes_changes_rotates_and_revokes_a_key(site, window):
    page, name = window.page, "<i>ann</i> & co"
    await window.open("/ui/keys")
    await field(window, "Name").fill(name)
    await page.get_by_role("combobox", name="Team").select_option("lab")
    await field(window, "Budget a day").fill("five")
    await field(window, "Requests a minute for each user").fill("30")
    await field(window, "behind").press("Space")  # which only its upstream's list has
    await field(window, "More names or patterns").fill("*-70b, *-8b")
    await page.get_by_label("Other rules").fill("user_hedaer: X-User")
    await window.enter(button(window, "Make the key"))
    await expect(page.get_by_role("alert")).to_contain_text("did you mean 'user_header'?")
    await expect(page.get_by_role("alert")).to_contain_text("budget.day: must be a number")
    await expect(field(window, "Budget a day")).to_have_value("five")
    await field(window, "Budget a day").fill("5")
    await page.get_by_label("Other rules").fill("user_header: X-User")
    await window.enter(button(window, "Make the key"))
    await expect(page.get_by_role("heading", level=1)).to_contain_text(name)
    first = await page.locator(".secret").inner_text()
    assert await rules_of(site, name) == {
        "team": "lab",
        "budget": {"day": 5},
        "per_user": {"requests_per_minute": 30},
        "allow": ["behind", "*-70b", "*-8b"],
        "user_header": "X-User",
    }

    await window.enter(page.get_by_role("link", name="Go on to the key"))
    assert first not in await page.content() and (await site.chat(first)).status == 403
    await field(window, "chat").press("Space")
    await field(window, "Budget a day").fill("7")
    await window.enter(field(window, "Budget a day"))
    usage = (await site.get("/v1/usage", first)).json
    assert (usage["team"], usage["budget"]["day"]) == ("lab", 7)

    await window.enter(button(window, "Rotate"))
    second = await page.locator(".secret").inner_text()
    assert [(await site.chat(each, {"X-User": "bob"})).status for each in (first, second)] == [401, 200]
    await window.open(f"/ui/keys?name={quote(name)}")
    await expect(field(window, "Usage")).to_contain_text("1.00 of 7.00 today")
    await expect(field(window, "Usage").get_by_role("row", name="chat")).to_contain_text("1.00")
    await expect(field(window, "Latest requests").locator("tbody tr").first).to_contain_text("bob")
    await page.get_by_label("End it for good").press("Space")
    await window.enter(button(window, "Revoke"))
    assert (await site.chat(second)).status == 401
    changes = ["Revoked by ops in the dashboard", "Rotated by ops", "budget: {day: 7.0} was {day: 5.0}", "Made by ops"]
    await expect(page.locator(".change")).to_contain_text(changes)
    await window.enter(page.get_by_role("link", name="All keys"))
    await page.get_by_label("Search").fill("ANN")
    await window.enter(button(window, "Find"))
    await expect(page.locator("tbody tr")).to_contain_text(["revoked"])


async def test_saving_an_untouched_form_changes_no_rule(site, window):
    odd = {"enabled": False, "private_only": True, "priority": "low", "expires": "2099-01-01", "deny": ["a*"]}
    limits = {"budget": {"day": 0, "week": 1e-7, "month": 1234567.5}, "per_user": {"budget": {"day": 10}}}
    rules = odd | limits | {"allow": ["z*", "chat"]}
    await make(site, "odd", **rules)
    await window.open("/ui/keys?name=odd")
    await window.enter(button(window, "Save"))
    await expect(window.page.locator(".change")).to_have_count(2)
    assert await rules_of(site, "odd") == rules


async def test_typing_what_an_empty_field_shows_lifts_its_rule(site, window):
    await make(site, "lifted", expires="2999-01-01", budget={"day": 5, "week": 9})
    await window.open("/ui/keys?name=lifted")
    await field(window, "Expires").fill("Never")
    await field(window, "Budget a day").fill("none")
    await window.enter(button(window, "Save"))
    assert await rules_of(site, "lifted") == {"budget": {"week": 9}}


async def test_a_double_click_and_a_reload_post_once_and_the_secret_is_copied(site, window):
    page, posts = window.page, []

    async def slowly(route):
        if route.request.method == "POST":
            posts.append(route.request)
            await asyncio.sleep(0.3)
        await route.continue_()

    await page.context.grant_permissions(["clipboard-read"])
    await page.route("**/ui/keys*", slowly)
    await window.open("/ui/keys")
    await field(window, "Name").fill("twice")
    for count, name in enumerate(("Make the key", "Rotate"), 1):
        await button(window, name).dblclick(delay=40)
        await expect(button(window, "Copy")).to_be_focused()
        await page.wait_for_url("**?name=twice")
        await page.keyboard.press("Enter")
        await expect(button(window, "Copied")).to_be_visible()
        assert (await site.chat(await page.evaluate("navigator.clipboard.readText()"))).status == 200
        await window.look()
        await page.reload()
        await expect(page.locator(".change")).to_have_count(count)
        assert len(posts) == count


@pytest.mark.parametrize("first_try", ["many", "60"])
async def test_a_form_that_comes_back_undoes_no_other_admins_change(site, window, first_try):
    name = f"shared-{first_try}"
    await make(site, name, budget={"day": 5})
    await window.open(f"/ui/keys?name={name}")
    await change(site, name, budget={"day": 1}, deny=["big"], max_concurrency=2)
    await field(window, "Requests a minute").fill(first_try)
    await field(window, "Requests at once").fill("3")
    await window.enter(button(window, "Save"))
    await expect(window.page.locator(".notice")).to_contain_text(
        "both changed max_concurrency. Saving replaces theirs: 2"
    )
    await expect(field(window, "Requests a minute")).to_have_value(first_try)
    await field(window, "Requests a minute").fill("60")
    await window.enter(button(window, "Save"))
    assert await rules_of(site, name) == {
        "budget": {"day": 1},
        "deny": ["big"],
        "max_concurrency": 3,
        "requests_per_minute": 60,
    }


async def test_two_admins_who_each_take_a_model_away_do_not_allow_all(site, window):
    await make(site, "narrowed", allow=["chat", "big"])
    await window.open("/ui/keys?name=narrowed")
    await change(site, "narrowed", allow=["big"])
    await field(window, "big").press("Space")
    await window.enter(button(window, "Save"))
    await expect(window.page.locator(".notice")).to_contain_text("both changed models. Saving replaces theirs: big")
    await window.enter(button(window, "Save"))
    assert await rules_of(site, "narrowed") == {"allow": ["chat"]}


async def test_an_admin_sees_who_is_near_a_budget_and_raises_it(site, window):
    page = window.page
    seller = await make(site, "seller", team="sales", budget={"month": 4})
    for user in ("sam", "sam", "sue"):
        assert (await site.chat(seller, user=user)).status == 200
    await window.open("/ui/keys")
    await window.enter(page.get_by_role("link", name="Budgets"))
    rows = page.locator("tbody tr").filter(has_text="sales").or_(page.locator("tbody tr", has_text="seller"))
    await expect(rows).to_contain_text(
        [
            "user sam of the team sales 100% 2.00 of 2.00 this week Spent until",
            "key seller 75% 3.00 of 4.00 this month",
            "user sue of the team sales 50%",
            "team sales 0% 3.00 of 1,000,000.00 this month",
        ]
    )
    await expect(rows.first).to_contain_text("Set the team's per_user.budget.week in the file")
    await window.enter(rows.get_by_role("link", name="Raise"))
    await expect(field(window, "Budget a month")).to_be_focused()
    await field(window, "Budget a month").fill("30")
    await window.enter(field(window, "Budget a month"))
    await expect(field(window, "Usage")).to_contain_text("10% · 3.00 of 30.00 this month")
    await window.open("/ui/budgets")
    await window.enter(page.get_by_role("link", name="sam"))
    await expect(page.locator("tbody tr")).to_have_count(2)


async def test_a_teams_admin_sees_nothing_of_a_keys_former_team(site, window):
    await site.chat(await make(site, "moved", team="sales"), user="old-customer")
    await change(site, "moved", team="lab")
    await change(site, "moved", budget={"day": 8})
    for path in ("/ui/budgets", "/ui/keys?name=moved"):
        await window.open(path, "sk-lead")
        shown = await window.page.content()
        assert "moved" in shown and "sales" not in shown and "old-customer" not in shown
    await expect(window.page.locator(".change")).to_contain_text(["Changed by ops through the API"])
    await expect(window.page.locator(".choices label")).to_have_text(["chat", "behind"])
