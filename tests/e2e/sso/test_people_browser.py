"""Four people, each in a real browser, at a real OpenID provider."""

import asyncio
import os
import subprocess
import sys
import tomllib

import pytest
from playwright.async_api import expect

from testbed.browser import PROGRAM, chromium
from testbed.harness import ROOT
from testbed.scripted import ANSWER

pytestmark = pytest.mark.skipif(not PROGRAM and not os.environ.get("CI"), reason="chromium is not on PATH")

PROMPT = "Draft the merger announcement"


async def test_a_researcher_their_lead_finance_and_an_auditor(start, own_provider):
    teams = [{"name": "research", "budget": {"month": 500}, "per_user": {"budget": {"day": 20}}}]
    gateway = await start(own_provider.settings(), listen=own_provider.public_url.removeprefix("http://"), teams=teams)
    async with chromium() as browser:

        async def signed_in(login, path="/ui"):
            page = await browser.new_page()
            await page.goto(gateway.url + path)
            await page.get_by_role("link", name="Use single sign-on").click()
            await page.get_by_role("button", name=login).click()
            await expect(page.get_by_role("button", name=f"Sign out {login}@example.com")).to_be_visible()
            return page

        researcher = await signed_in("researcher")
        await researcher.get_by_label("Label").fill("laptop")
        await researcher.get_by_role("button", name="Make a key").click()
        secret = await researcher.locator(".secret").inner_text()
        _, python, _, codex = await researcher.locator("#settings code").all_text_contents()
        assert tomllib.loads(codex)["model_providers"]["gateway"]["base_url"] == f"{gateway.url}/v1"
        ran = await asyncio.to_thread(
            subprocess.check_output, [sys.executable, "-c", python], env=os.environ | {"GATEWAY_KEY": secret}, text=True
        )
        assert ran.strip() == ANSWER
        request = (await gateway.chat(secret, messages=[{"role": "user", "content": PROMPT}])).id

        lead = await signed_in("lead", "/ui/keys")
        row = lead.get_by_role("row").filter(has_text="researcher@example.com")
        await expect(row).to_contain_text("3.20")
        await row.get_by_role("link").click()
        await lead.get_by_label("End it for good").check()
        await lead.get_by_role("button", name="Revoke").click()
        await expect(lead.locator("h1")).to_contain_text("revoked")
        assert (await gateway.chat(secret)).status == 401

        finance = await signed_in("finance")
        await expect(finance.get_by_label("By team").get_by_role("row").filter(has_text="research")).to_contain_text(
            "3.20"
        )
        for page in (lead, finance):
            for path in ("/ui/requests", "/ui/conversations", f"/ui/requests/{request}"):
                assert (await page.goto(gateway.url + path)).status == 200 and PROMPT not in await page.content()

        auditor = await signed_in("auditor", f"/ui/requests/{request}")
        await expect(auditor.get_by_text(PROMPT)).to_be_visible()
        await researcher.goto(f"{gateway.url}/ui/me")
        await expect(researcher.get_by_label("Readers")).to_contain_text("auditor@example.com")
        for page, path in ((researcher, "/ui/me"), (auditor, "/ui/readings")):
            await page.set_viewport_size({"width": 320, "height": 700})
            await page.goto(gateway.url + path)
            assert await page.evaluate("document.documentElement.scrollWidth") <= 320
        await researcher.get_by_role("button", name="Sign out").click()
        await expect(researcher.get_by_role("link", name="Use single sign-on")).to_be_visible()


def test_the_demo_shows_the_same():
    result = subprocess.run([ROOT / "scripts" / "demo", "--people", "--once"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("The prompt: not shown") == 2 and "The prompt: 'What is" in result.stdout
    assert (
        "Paris" in result.stdout and "was revoked" in result.stdout and "auditor@example.com  opened" in result.stdout
    )
