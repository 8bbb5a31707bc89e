"""Who may see the dashboard: a key with a role, a browser that has signed in, or with no keys one that has a link."""

import asyncio
import hmac
import re
import secrets
import time
from urllib.parse import urlsplit

from aiohttp import web

from gateway.audit.dashboard_links import recent_links
from gateway.audit.record import timestamp
from gateway.config.addresses import is_loopback
from gateway.config.schema import Key, key_digest
from gateway.core.errors import ApiError, UserError
from gateway.db.connection import StoreError
from gateway.keys.people import Person, add_sign_in, end_sign_ins, signed_in
from gateway.keys.principal import ANONYMOUS, Principal
from gateway.keys.viewer import Viewer
from gateway.pipeline.key_uses import KeyUses
from gateway.pipeline.state import Gateway
from gateway.pipeline.wrong_keys import recording_refusal, shows_key

SESSION_SECONDS = 12 * 3600
_MAX_SESSIONS = 1000
_COOKIE_PREFIX = "gateway_session"
_MAX_COOKIES = 8
_MAX_ENDED = 100_000
_OF_PERSON = "person."  # how a person's cookie starts
_PATIENCE_SECONDS = 2
_RETRY_SECONDS = 0.25


class Sessions:
    """A cookie is a random number, so it is no use as a key.

    A person's sign-in is in the log, where commands can end it. A key's is there only where gateways share the log, so
    that an admin can still sign in to a lone gateway whose disk is full.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._keyring = gateway.keyring
        self._log = gateway.log
        self._shared = gateway.peers.sign_ins if gateway.peers else None
        self._links: dict[str, str] = {}  # as they were last read
        # Keys' sign-ins that were opened or seen here, by the cookie's digest: the key's digest, and when it ends.
        self._open: dict[str, tuple[str, float]] = {}
        self._ended: set[str] = set()  # here, but not yet in the log
        self._announcer: asyncio.Task[None] | None = None

    async def admit(self, request: web.Request) -> tuple[Viewer, str]:
        """Who is looking, and the token for their forms. Raises for anyone who may not look."""
        if not self._keyring.is_required:
            await self._require_link(request)
            return Viewer.of(ANONYMOUS), ""
        if shows_key(request.headers):
            with recording_refusal(self._gateway, request, "/ui"):
                principal = await self._gateway.access.authenticate(request.headers)
            viewer = self._viewer_of(principal.key)
            return viewer, _form_token(request.headers.get("Authorization"), request.headers.get("x-api-key"))
        for cookie in _cookies(request):
            if key_digest(cookie) in self._ended:
                continue
            if not cookie.startswith(_OF_PERSON):
                if key := await self._holder_of(cookie):
                    return self._viewer_of(key), _form_token(cookie)
            elif (sso := self._gateway.config.sso) and (
                person := await self._log.read(signed_in, key_digest(cookie), sso)
            ):
                self._keyring.refuse_disabled(person.id)
                return Viewer.of_person(person), _form_token(cookie)
        raise ApiError(401, "")

    async def open_for_key(self, request: web.Request, secret: str) -> str:
        """A new cookie for the holder of this key."""
        with recording_refusal(self._gateway, request, "/ui"):
            if (principal := self._keyring.find(secret)) is None:
                raise ApiError(401, "That key is not valid.", "invalid_api_key")
        viewer = self._viewer_of(principal.key)
        cookie, digest = secrets.token_urlsafe(32), key_digest(secret)
        if self._shared:
            await self._shared.add(cookie, digest, str(viewer.name), SESSION_SECONDS)
        self._remember(cookie, digest)
        return cookie

    async def open_for_person(self, person: Person) -> str:
        cookie = f"{_OF_PERSON}{secrets.token_urlsafe(32)}"
        await self._log.write(add_sign_in, person, key_digest(cookie), SESSION_SECONDS)
        return cookie

    def end_unusable(self) -> None:
        """Call it before any change to the keys, which could bring a key back and its sign-ins with it."""
        keyring = self._keyring
        self._end([each for each, (digest, _) in self._open.items() if not _opens_pages(keyring.usable_key(digest))])

    async def close(self, request: web.Request) -> None:
        """It holds here at once. While the database is away, the other gateways learn of it later."""
        if len(self._ended) < _MAX_ENDED:  # anyone can invent cookies
            self._end([key_digest(cookie) for cookie in _cookies(request)])
        if self._announcer:
            await asyncio.wait([self._announcer], timeout=_PATIENCE_SECONDS)

    def stop(self) -> None:
        if self._announcer:
            self._announcer.cancel()

    def _viewer_of(self, key: Key | None) -> Viewer:
        if key is None or not _opens_pages(key):
            raise ApiError(403, "That key has no role that opens the dashboard, such as admin.", "role_required")
        self._gateway.features.get(KeyUses).note(key.name)
        return Viewer.of(Principal(key))

    async def _require_link(self, request: web.Request) -> None:
        """Its token is in the address at first, and then in a cookie."""
        if not _is_local(request):
            raise ApiError(
                403,
                "Without keys, the dashboard opens only on the gateway's own machine, as localhost or 127.0.0.1."
                " To use it from elsewhere, add a key with the admin role.",
            )
        tokens = [request.query["token"]] if "token" in request.query else _cookies(request)
        digests = [key_digest(token) for token in tokens]
        if digests and not self._has_link(digests):
            self._links = await self._log.report(recent_links)
        if not self._has_link(digests):
            raise ApiError(403, "Run `gateway dashboard`, and open the link that it prints. A link lasts 12 hours.")

    def _has_link(self, digests: list[str]) -> bool:
        return any(self._links.get(digest, "") > timestamp() for digest in digests)

    async def _holder_of(self, cookie: str) -> Key | None:
        if self._shared:
            found = await self._shared.find(cookie)
            self._open.pop(key_digest(cookie), None)
            if found:
                self._remember(cookie, found)
        digest, ends_at = self._open.get(key_digest(cookie), ("", 0))
        self._keyring.require_verifiable(digest)
        key = self._keyring.usable_key(digest)
        if _opens_pages(key) and ends_at >= time.time():
            return key
        if digest:
            self._end([key_digest(cookie)])
        return None

    def _remember(self, cookie: str, digest: str) -> None:
        if len(self._open) >= _MAX_SESSIONS:
            del self._open[next(iter(self._open))]
        self._open[key_digest(cookie)] = digest, time.time() + SESSION_SECONDS

    def _end(self, cookie_digests: list[str]) -> None:
        for cookie_digest in cookie_digests:
            self._open.pop(cookie_digest, None)
        if cookie_digests and (self._shared or self._gateway.config.sso):
            self._ended.update(cookie_digests)
            self._announcer = self._announcer or asyncio.create_task(self._announce_ends())

    async def _announce_ends(self) -> None:
        while ended := list(self._ended):
            try:
                if self._shared:
                    await self._shared.remove(ended)
                await self._log.write(end_sign_ins, ended)
                self._ended.difference_update(ended)
            except (StoreError, UserError):
                await asyncio.sleep(_RETRY_SECONDS)
        self._announcer = None


def cookie_name(request: web.Request) -> str:
    """A browser shares a host's cookies among its ports, so each port has a name of its own."""
    port = re.search(r":([0-9]{1,5})$", request.headers.get("Host", ""))
    return f"{_COOKIE_PREFIX}_{port[1]}" if port else _COOKIE_PREFIX


def refuse_other_sites(request: web.Request) -> None:
    """Another site may link here, but not post a form or fetch a page, whose timing could tell what the log holds."""
    is_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and not is_link:
        raise ApiError(403, "The dashboard does not answer other sites' pages.")


def _opens_pages(key: Key | None) -> bool:
    return key is not None and Viewer.of(Principal(key)).opens_pages


def _form_token(*secrets: str | None) -> str:
    """Proof that a form came from a page that this sign-in was given, which no other site can read.

    It is keyed with the viewer's own secret, so that it holds at every gateway.
    """
    return hmac.new(ascii(secrets).encode(), b"form", "sha256").hexdigest()


def _cookies(request: web.Request) -> list[str]:
    """This port's first. Another's may hold too, where the gateways share a database."""
    own = cookie_name(request)
    names = sorted((name for name in request.cookies if name.startswith(_COOKIE_PREFIX)), key=lambda name: name != own)
    return [request.cookies[name] for name in names[:_MAX_COOKIES]]


def _is_local(request: web.Request) -> bool:
    """A proxy on this machine makes everyone look local, so whatever a proxy says, trusted or not, must agree."""
    headers = request.headers
    forwarded = ",".join([*headers.getall("X-Forwarded-For", ()), *headers.getall("X-Real-IP", ())])
    addresses = [request.remote, *(address.strip() for address in forwarded.split(",") if forwarded)]
    try:
        # Any site can point a name of its own at 127.0.0.1.
        host = urlsplit(f"//{headers.get('Host', '')}").hostname
    except ValueError:
        return False
    return "Forwarded" not in headers and all(map(is_loopback, (host, *addresses)))
