"""The dashboard's pages, read without a browser."""

import html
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
