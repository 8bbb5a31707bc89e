"""The dashboard's pages, read with a browser and without."""

import html
import os
import re


def words_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


async def markup_of(gateway, path, key=None):
    reply = await gateway.get(path.partition("#")[0], key)
    assert reply.status == 200, reply.body
    return reply.body.decode()


async def text_of(gateway, path, key=None):
    return words_of(await markup_of(gateway, path, key))


def link_in(markup, text):
    """Where the first link with this text leads."""
    links = re.findall(r'<a [^>]*?href="([^"]*)"[^>]*>(.*?)</a>', markup, re.DOTALL)
    return next(html.unescape(target) for target, inside in links if words_of(inside) == text)


class Window:
    """A browser's page that is worked by keyboard, and checks that each page fits."""

    def __init__(self, page, folder):
        self.page, self._folder = page, folder
        self.complaints = []  # a breach of the Content-Security-Policy would be among them
        page.on("pageerror", lambda error: self.complaints.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or self.complaints.append(line.text))

    async def open(self, path, key="sk-ops"):
        await self.page.set_extra_http_headers({"Authorization": f"Bearer {key}"})
        await self.page.goto(path)
        await self.look()

    async def enter(self, locator):
        async with self.page.expect_navigation():
            await locator.press("Enter")
        await self.look()

    async def look(self):
        fits = "boxes => boxes.every(box => box.scrollWidth <= box.clientWidth)"
        assert await self.page.locator("html, .scrolls").evaluate_all(fits), self.page.url
        if os.environ.get("GATEWAY_TEST_SCREENSHOTS"):
            count = len(list(self._folder.glob("*.png")))
            await self.page.screenshot(path=self._folder / f"{count}.png", full_page=True)
