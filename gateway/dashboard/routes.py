"""The dashboard's HTTP side: its pages and forms, and what every reply has in common."""

import asyncio
import hmac
from importlib import resources
from urllib.parse import parse_qsl

from aiohttp import web

from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dashboard import (
    batches,
    budgets,
    conversation,
    keys,
    listing,
    live,
    me,
    overview,
    readings,
    sign_in,
    tools,
)
from gateway.dashboard import request as request_page
from gateway.dashboard.rendering import render
from gateway.dashboard.sessions import Sessions, refuse_other_sites
from gateway.dashboard.visit import Page, Visit, html, redirect
from gateway.db.connection import StoreError
from gateway.pipeline.features import Feature
from gateway.pipeline.state import Gateway

# Each asks its visit's `viewer` what it may show, and has a line in tests/e2e/keys/test_roles.py.
PAGES: dict[str, Page] = {
    "/ui": overview.show,
    "/ui/me": me.show,
    "/ui/readings": readings.show,
    "/ui/live": live.show,
    "/ui/keys": keys.show,
    "/ui/batches": batches.show,
    "/ui/replays/{id}": batches.show_replay,
    "/ui/tools": tools.show,
    "/ui/budgets": budgets.show,
    "/ui/requests": listing.show_requests,
    "/ui/requests/{id}": request_page.show,
    "/ui/requests/{id}/{file}": request_page.download,
    "/ui/conversations": listing.show_conversations,
    "/ui/conversation": conversation.show,  # its id is the client's own text, which a path could not always hold
}
# A form has an `action`, and the frame's `token`.
FORMS: dict[str, Page] = {"/ui/keys": keys.submit, "/ui/me": me.submit}

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
        " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_STATIC = {"style.css": "text/css", "dashboard.js": "text/javascript", "icon.svg": "image/svg+xml"}
_SIGN_ON = {"sso": sign_in.to_provider, "sso/callback": sign_in.from_provider}
_MAX_FORM_BYTES = 64 * 1024


class Dashboard(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self._sessions = Sessions(gateway)
        gateway.before_keys_change.append(self._sessions.end_unusable)
        self._files = {name: resources.files("gateway.dashboard").joinpath(name).read_bytes() for name in _STATIC}

    async def stop(self) -> None:
        self._sessions.stop()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        # The frame says nothing about this gateway until the viewer is admitted.
        frame: Json = {}
        try:
            response = await self._answer(request, frame)
        except StoreError:  # the viewer may not be admitted yet, and so is not told the cause
            problem = "Sign-ins are kept in the database, which cannot be reached."
            response = html(render("problem.html", {"problem": problem, "status": 503}), 503)
        except ApiError as error:
            is_refused = error.code in ("role_required", "group_required", "user_disabled", "sso_unavailable")
            asks_for_key = error.status == 401 or (is_refused and "viewer" not in frame)
            frame["sso_link"] = (sso := self._gateway.config.sso) and sign_in.sso_link(sso, request)
            page = "login.html" if asks_for_key else "problem.html"
            response = html(render(page, frame | {"problem": error.message, "status": error.status}), error.status)
            if error.status == 401:
                response.headers["WWW-Authenticate"] = "Bearer"
            elif error.status == 405:
                response.headers["Allow"] = "GET, HEAD"
        response.headers.update(_HEADERS)
        return response

    async def _answer(self, request: web.Request, frame: Json) -> web.Response:
        gateway = self._gateway
        path = [_valid(part) for part in request.path.split("/")[2:] if part]
        refuse_other_sites(request)
        form = None
        if request.method == "POST" and gateway.keyring.is_required:
            form = await self._read_form(request)
            if "action" not in form:
                return await sign_in.with_form(self._sessions, request, form)
        elif request.method not in ("GET", "HEAD"):
            raise ApiError(405, "This page can only be read.")
        elif (name := "/".join(path)) in _STATIC:
            return web.Response(body=self._files[name], content_type=_STATIC[name], charset="utf-8")
        elif name in _SIGN_ON:
            return await _SIGN_ON[name](gateway, self._sessions, request)
        viewer, token = await self._sessions.admit(request)
        if viewer.name is None and "token" in request.query:  # it moves to a cookie, out of the address bar
            response = redirect(_valid(request.rel_url.without_query_params("token").raw_path_qs))
            sign_in.set_cookie(request, response, request.query["token"])
            return response
        frame |= {"node": gateway.node, "viewer": viewer, "token": token}
        if form and not hmac.compare_digest(form.get("token", "").encode(), token.encode()):
            raise ApiError(403, "The form is not from this sign-in. Load the page again.")
        page, named = _find(FORMS if form else PAGES, path)
        query = form or {name: _valid(value) for name, value in request.query.items() if value}
        return await page(Visit(gateway, viewer, query | named, frame))

    async def _read_form(self, request: web.Request) -> dict[str, str]:
        if (request.content_length or _MAX_FORM_BYTES) >= _MAX_FORM_BYTES:
            raise ApiError(400, "The form is empty, or too large.")
        try:
            async with asyncio.timeout(self._gateway.config.timeouts.idle):
                return dict(parse_qsl((await request.read()).decode(errors="replace")))
        except TimeoutError:
            raise ApiError(408, "The form did not arrive in time.") from None


def _find(pages: dict[str, Page], path: list[str]) -> tuple[Page, dict[str, str]]:
    """With the parts of the path that its pattern names."""
    for pattern, page in pages.items():
        wanted = pattern.split("/")[2:]
        pairs = list(zip(wanted, path, strict=False))
        if len(wanted) == len(path) and all(part == given or part.startswith("{") for part, given in pairs):
            return page, {part[1:-1]: given for part, given in pairs if part.startswith("{")}
    raise ApiError(404, "There is no such page.")


def _valid(text: str) -> str:
    """A URL can hold bytes that are not UTF-8, which the store would refuse."""
    return text.encode(errors="replace").decode()
