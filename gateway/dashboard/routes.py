"""The dashboard's HTTP side. Reading the log and rendering what was read both leave the event loop free."""

import asyncio
from collections.abc import Callable
from importlib import resources
from typing import TypeVar
from urllib.parse import parse_qsl, quote, urlencode

from aiohttp import web

from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dashboard import conversation, keys, listing, live, overview
from gateway.dashboard import request as request_page
from gateway.dashboard.rendering import render
from gateway.dashboard.sessions import SESSION_SECONDS, Sessions, cookie_name, refuse_other_sites
from gateway.db.connection import Connection, StoreError
from gateway.pipeline.features import Feature
from gateway.pipeline.state import Gateway

T = TypeVar("T")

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
_QUERY_SECONDS = 30  # a reader holds back checkpoints
_READS_AT_ONCE = 2
_MAX_FORM_BYTES = 64 * 1024


class Dashboard(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        shared = gateway.peers.sign_ins if gateway.peers else None
        self._sessions = Sessions(gateway.access, gateway.keyring, shared, gateway.log)
        gateway.before_keys_change.append(self._sessions.end_lapsed)
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)
        self._files = {name: resources.files("gateway.dashboard").joinpath(name).read_bytes() for name in _STATIC}

    async def handle(self, request: web.Request) -> web.StreamResponse:
        # The frame says nothing about this gateway until the viewer is admitted.
        frame: Json = {}
        try:
            response = await self._answer(request, frame)
        except StoreError:  # the viewer may not be admitted yet, and so is not told the cause
            problem = "Sign-ins are kept in the database, which cannot be reached."
            response = _html(render("problem.html", {"problem": problem, "status": 503}), 503)
        except ApiError as error:
            asks_for_key = error.status == 401 or error.code == "role_required"
            page = "login.html" if asks_for_key else "problem.html"
            response = _html(render(page, frame | {"problem": error.message, "status": error.status}), error.status)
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
        if request.method == "POST" and gateway.keyring.is_required:
            form = await self._read_form(request)
            if path == ["keys"] and "action" in form:
                return await self._change_key(request, frame, form)
            return await self._sign_in_or_out(request, form)
        if request.method not in ("GET", "HEAD"):
            raise ApiError(405, "This page can only be read.")
        if (name := "/".join(path)) in _STATIC:
            return web.Response(body=self._files[name], content_type=_STATIC[name], charset="utf-8")
        key = await self._sessions.admit(request)
        if key is None and "token" in request.query:  # it moves to a cookie, out of the address bar
            target = request.rel_url.without_query_params("token")
            response = web.Response(status=303, headers={"Location": _valid(target.raw_path_qs)})
            _set_cookie(request, response, request.query["token"])
            return response
        frame |= {"node": gateway.node, "viewer": key.name if key else None}
        query = {name: _valid(value) for name, value in request.query.items() if value}
        match path:
            case []:
                frame["live"] = live.panel(gateway)
                return await self._page("overview.html", frame, lambda db: overview.summary(db, query))
            case ["live"]:
                for backend in gateway.router.backends.values():
                    backend.check_if_quiet()
                return _html(render("live.html", {"live": live.panel(gateway)}))
            case ["keys"]:
                frame["token"] = key and self._sessions.form_token(request, key)
                return await self._keys_page(frame, query, {})
            case ["requests"]:
                frame["known"] = listing.known_names(gateway)
                return await self._page("requests.html", frame, lambda db: listing.requests(db, query))
            case ["conversations"]:
                frame["known"] = listing.known_names(gateway)
                return await self._page("conversations.html", frame, lambda db: listing.conversations(db, query))
            case ["conversation"]:  # its id is the client's own text, which a path could not always hold
                return await self._page("conversation.html", frame, lambda db: conversation.page(db, query))
            case ["requests", id]:
                return await self._page("request.html", frame, lambda db: request_page.page(db, id, query))
            case ["requests", id, "request.json" | "response.json" as file]:
                body = await self._read(lambda db: request_page.stored_json(db, id, file))
                download = {"Content-Disposition": f"attachment; filename={quote(id, safe='')}-{file}"}
                return web.Response(body=body, content_type="application/json", charset="utf-8", headers=download)
        raise ApiError(404, "There is no such page.")

    async def _change_key(self, request: web.Request, frame: Json, form: dict[str, str]) -> web.Response:
        viewer = await self._sessions.admit(request)
        assert viewer is not None
        frame |= {"node": self._gateway.node, "viewer": viewer.name}
        self._sessions.require_token(request, viewer, form.get("token", ""))
        frame["token"] = form["token"]
        try:
            stored, secret = await keys.submit(self._gateway, viewer.name, form)
        except ApiError as error:
            if error.status == 404:
                raise
            # What was typed is kept, unless it would overwrite a change that its author has not seen.
            typed = {"fields": form} if form["action"] in ("add", "set") and error.code != "key_changed" else {}
            query = {} if form["action"] == "add" else {"name": form.get("name", "")}
            return await self._keys_page(frame, query, typed | {"problem": error.message}, error.status)
        if secret:  # in this reply alone, since a redirect would need it kept somewhere
            return await self._keys_page(frame, {"name": stored.name}, {"secret": secret})
        return web.Response(status=303, headers={"Location": f"/ui/keys?{urlencode({'name': stored.name})}"})

    async def _keys_page(self, frame: Json, query: dict[str, str], outcome: Json, status: int = 200) -> web.Response:
        async with self._reads:
            values = frame | await keys.page(self._gateway, query) | {"problem": None, "secret": None} | outcome
        template = "keys_one.html" if "name" in query else "keys.html"
        return _html(await asyncio.to_thread(render, template, values), status)

    async def _read_form(self, request: web.Request) -> dict[str, str]:
        if (request.content_length or _MAX_FORM_BYTES) >= _MAX_FORM_BYTES:
            raise ApiError(400, "The form is empty, or too large.")
        try:
            async with asyncio.timeout(self._gateway.config.timeouts.idle):
                return dict(parse_qsl((await request.read()).decode(errors="replace")))
        except TimeoutError:
            raise ApiError(408, "The form did not arrive in time.") from None

    async def _sign_in_or_out(self, request: web.Request, form: dict[str, str]) -> web.Response:
        """The form posts to the page that was asked for, so that a link to a request survives signing in."""
        response = web.Response(status=303, headers={"Location": "/ui"})
        if "sign_out" in form:
            response.del_cookie(cookie_name(request), path="/ui")
        else:
            _set_cookie(request, response, await self._sessions.open(form.get("key", "").strip()))
            if (target := request.rel_url.raw_path_qs).isascii() and target.isprintable():
                response.headers["Location"] = target
        await self._sessions.close(request)
        return response

    async def _page(self, template: str, frame: Json, read: Callable[[Connection], Json]) -> web.Response:
        def rendered(db: Connection) -> tuple[bytes, int]:
            values = frame | read(db)
            return render(template, values), values.get("status", 200)

        return _html(*await self._read(rendered))

    async def _read(self, read: Callable[[Connection], T]) -> T:
        """A browser that leaves cancels its handler, and that stops the query, as the time limit does."""
        try:
            async with asyncio.timeout(_QUERY_SECONDS), self._reads:
                return await self._gateway.log.report(read)
        except TimeoutError:
            raise ApiError(504, f"The query was stopped after {_QUERY_SECONDS} s. Try a shorter period.") from None
        except StoreError as error:
            raise ApiError(503, f"The audit log cannot be read: {error}") from None


def _set_cookie(request: web.Request, response: web.Response, value: str) -> None:
    is_https = request.headers.get("Origin", "").startswith("https:")  # a proxy ends TLS, so ask the browser
    # Lax, so that a link in a chat or a ticket opens its page. Such a link can only read.
    response.set_cookie(
        cookie_name(request), value, max_age=SESSION_SECONDS, path="/ui", httponly=True, samesite="Lax", secure=is_https
    )


def _html(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="text/html", charset="utf-8")


def _valid(text: str) -> str:
    """A URL can hold bytes that are not UTF-8, which the store would refuse."""
    return text.encode(errors="replace").decode()
