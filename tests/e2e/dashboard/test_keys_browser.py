"""The dashboard's page of keys in headless Chromium."""

import pytest
from playwright.async_api import expect

from testbed.browser import sign_in
from tests.e2e.dashboard.test_dashboard_browser import KEYS, page, pytestmark  # noqa: F401


@pytest.mark.parametrize("width, scheme", [(1280, "light"), (375, "dark")])
async def test_an_admin_makes_changes_rotates_and_revokes_a_key(start_gateway, scripted, page, tmp_path, width, scheme):  # noqa: F811
    async def press(name):
        async with page.expect_navigation():
            await page.get_by_role("button", name=name).click()
        assert await page.evaluate("document.documentElement.scrollWidth") <= width
        await page.screenshot(path=tmp_path / f"{name}.png", full_page=True)

    gateway = await start_gateway((await scripted()).config(), keys=KEYS, managed_keys=True, teams=[{"name": "lab"}])
    await page.set_viewport_size({"width": width, "height": 700})
    await page.emulate_media(color_scheme=scheme)
    await sign_in(page, f"{gateway.url}/ui/keys", "sk-ops")
    await page.get_by_label("Name", exact=True).fill("<i>ann</i> & co")
    await page.get_by_role("combobox").select_option("lab")
    await page.get_by_label("Other rules").fill("budgte: {day: 5}")
    await press("Make the key")
    await expect(page.get_by_role("alert")).to_contain_text("did you mean 'budget'?")
    await page.get_by_label("Other rules").fill("budget: {day: 5}\nallow: ['*-70b']")
    await press("Make the key")
    await expect(page.get_by_role("heading", level=1)).to_contain_text("<i>ann</i> & co")
    first = await page.locator(".secret").inner_text()
    await press("Save")
    assert first not in await page.content() and (await gateway.chat(first)).status == 403
    await page.get_by_label("Other rules").fill("budget: {day: 7}")
    await press("Save")
    usage = (await gateway.get("/v1/usage", first)).json
    assert (usage["team"], usage["budget"]["day"]) == ("lab", 7)

    await press("Rotate")
    second = await page.locator(".secret").inner_text()
    assert [(await gateway.chat(each)).status for each in (first, second)] == [401, 200]
    await page.get_by_label("End it for good").check()
    await press("Revoke")
    assert (await gateway.chat(second)).status == 401
    await page.get_by_role("link", name="All keys").click()
    await page.get_by_label("Search").fill("ANN")
    await press("Find")
    await expect(page.locator("tbody tr")).to_contain_text(["revoked"])
