"""Signing in and out: with a key, or at the identity provider."""

from urllib.parse import quote, unquote

from aiohttp import web

from gateway.config.schema import Sso
from gateway.core.errors import ApiError
from gateway.dashboard.rendering import url
from gateway.dashboard.sessions import SESSION_SECONDS, Sessions, cookie_name
from gateway.dashboard.visit import redirect
from gateway.pipeline.state import Gateway

_FLOW_COOKIE, _FLOW_PATH, _FLOW_SECONDS = "gateway_sso", "/ui/sso", 600
_MAX_TARGET_LENGTH = 1000  # it has to fit in a cookie


async def with_form(sessions: Sessions, request: web.Request, form: dict[str, str]) -> web.Response:
    """The form posts to the page that was asked for, so that a link to a request survives signing in."""
    if "sign_out" in form:
        response = redirect("/ui")
        response.del_cookie(cookie_name(request), path="/ui")
    else:
        response = redirect(_local(request.rel_url.raw_path_qs))
        set_cookie(request, response, await sessions.open_for_key(request, form.get("key", "").strip()))
    await sessions.close(request)
    return response


def sso_link(settings: Sso, request: web.Request) -> str:
    """A link, since browsers hold a form's redirects to the page's policy."""
    is_page = request.method == "GET" and not request.path.startswith(_FLOW_PATH)
    return url(f"{settings.public_url.rstrip('/')}{_FLOW_PATH}", next=is_page and request.rel_url.raw_path_qs)


async def to_provider(gateway: Gateway, sessions: Sessions, request: web.Request) -> web.Response:
    is_https = _settings(gateway).public_url.startswith("https:")
    address, secret = await gateway.features.load("sso").begin()
    response, value = redirect(address), f"{secret}.{quote(_local(request.query.get('next', '')), safe='')}"
    response.set_cookie(
        _FLOW_COOKIE, value, max_age=_FLOW_SECONDS, path=_FLOW_PATH, httponly=True, samesite="Lax", secure=is_https
    )
    return response


async def from_provider(gateway: Gateway, sessions: Sessions, request: web.Request) -> web.Response:
    is_https = _settings(gateway).public_url.startswith("https:")
    secret, _, quoted = request.cookies.get(_FLOW_COOKIE, "").partition(".")
    query = {name: value.encode(errors="replace").decode() for name, value in request.query.items()}
    person = await gateway.features.load("sso").finish(query, secret)
    target = _local(unquote(quoted))
    response = redirect("/ui/me" if target == "/ui" and not person.roles else target)
    response.del_cookie(_FLOW_COOKIE, path=_FLOW_PATH)
    set_cookie(request, response, await sessions.open_for_person(person), is_https)
    await sessions.close(request)
    return response


def set_cookie(request: web.Request, response: web.Response, value: str, is_https: bool = False) -> None:
    is_https |= request.headers.get("Origin", "").startswith("https:")  # a proxy ends TLS, so ask the browser
    # Lax, so that a link in a chat or a ticket opens its page. Such a link can only read.
    response.set_cookie(
        cookie_name(request), value, max_age=SESSION_SECONDS, path="/ui", httponly=True, samesite="Lax", secure=is_https
    )


def _settings(gateway: Gateway) -> Sso:
    if gateway.config.sso is None:
        raise ApiError(404, "This gateway's file has no `sso`.")
    return gateway.config.sso


def _local(target: str) -> str:
    """A page of the dashboard, and never another site."""
    is_page = target.startswith(("/ui/", "/ui?")) and not target.startswith(_FLOW_PATH)
    return (
        target if is_page and target.isascii() and target.isprintable() and len(target) <= _MAX_TARGET_LENGTH else "/ui"
    )
