"""Headless Chromium, from the PATH."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

PROGRAM = shutil.which("chromium-headless-shell") or shutil.which("chromium")  # the first is much the cheaper
_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@asynccontextmanager
async def chromium():
    assert PROGRAM, "there is no `chromium` on the PATH"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=PROGRAM, args=_OFFLINE)
        try:
            yield browser
        finally:
            await browser.close()


async def sign_in(page, url, key):
    await page.goto(url)
    await page.get_by_label("Key").fill(key)
    async with page.expect_navigation():
        await page.get_by_role("button", name="Sign in").click()
