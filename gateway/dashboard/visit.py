"""What a page is given: who is looking, what they asked for, and the ways to answer."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web

from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dashboard.rendering import render
from gateway.db.connection import Connection
from gateway.keys.viewer import Viewer
from gateway.pipeline.readings import NotRecorded, Readings
from gateway.pipeline.state import Gateway

T = TypeVar("T")

# Gives a template's values, and perhaps a `status`. It runs on a thread.
Read = Callable[[Connection, Viewer, dict[str, str]], Json]


@dataclass
class Visit:
    gateway: Gateway
    viewer: Viewer
    query: dict[str, str]  # with the parts of the path that its pattern names; for a form, its fields
    frame: Json  # what every template is given

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await self.gateway.features.get(Readings).read(self.viewer, work)

    async def page(self, template: str, read: Read, **values: Any) -> web.Response:
        """Where a reading cannot be recorded, a page that can do without content is shown without it."""

        def rendered(db: Connection) -> tuple[bytes, int]:
            found = self.frame | values | read(db, self.viewer, self.query)
            return render(template, found), found.get("status", 200)

        try:
            return html(*await self.read(rendered))
        except NotRecorded as failure:
            if "text" in self.query:  # a search of less would seem to have found all
                raise
            self.viewer.withhold_others_content()
            values["unrecorded"] = failure.message
            try:
                return html(*await self.read(rendered))
            except ApiError:
                raise failure from None

    async def render(self, template: str, values: Json, status: int = 200) -> web.Response:
        return html(await asyncio.to_thread(render, template, self.frame | values), status)


Page = Callable[[Visit], Awaitable[web.Response]]


def html(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="text/html", charset="utf-8")


def redirect(location: str) -> web.Response:
    return web.Response(status=303, headers={"Location": location})


def whole_number(query: dict[str, str], name: str) -> int | None:
    text = query.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ApiError(400, f"'{name}' must be a whole number.")
    return None if text is None else int(text)
