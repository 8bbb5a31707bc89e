"""Who may see the dashboard: an admin key, a browser that has shown one, or with no keys this machine alone."""

import hmac
import secrets
import time
from urllib.parse import urlsplit

from aiohttp import web

from gateway.config.schema import Key, is_loopback, key_digest
from gateway.core.errors import ApiError
from gateway.server.access import Access

COOKIE = "gateway_session"
SESSION_SECONDS = 12 * 3600
_MAX_SESSIONS = 1000


class Sessions:
    """A cookie is a random number that only this process knows, so it is no use as a key, nor after a restart."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._open: dict[str, tuple[str, float]] = {}  # by the cookie's digest: the key's digest, and when it ends
        self._form_secret = secrets.token_bytes(32)

    def admit(self, request: web.Request) -> Key | None:
        """The viewer's key, or None where there are no keys. Raises for anyone who may not look."""
        headers = request.headers
        if not self._access.keyring.is_required:
            if not _is_local(request):
                raise ApiError(
                    403,
                    "Without keys, the dashboard opens only on the gateway's own machine, as localhost or 127.0.0.1."
                    " To use it from elsewhere, add a key with the admin role.",
                )
            return None
        # A proxy's own Basic login also arrives as `Authorization`.
        if headers.get("Authorization", "").lower().startswith("bearer ") or "x-api-key" in headers:
            return _admin(self._access.key_of(request))
        digest, ends_at = self._open.get(_cookie_digest(request), ("", 0))
        key = self._access.keyring.by_digest(digest)
        if key is None or "admin" not in key.roles or ends_at < time.time():
            self.close(request)
            raise ApiError(401, "")
        return key

    def open(self, secret: str) -> str:
        """A new cookie for the holder of this key."""
        digest = key_digest(secret)
        _admin(self._access.keyring.by_digest(digest))
        if len(self._open) >= _MAX_SESSIONS:
            del self._open[next(iter(self._open))]
        cookie = secrets.token_urlsafe(32)
        self._open[key_digest(cookie)] = digest, time.time() + SESSION_SECONDS
        return cookie

    def end_lapsed(self) -> None:
        """Call it before any change to the keys, which could bring a key back and its sign-ins with it."""
        by_digest = self._access.keyring.by_digest
        self._open = {
            cookie: (digest, ends_at)
            for cookie, (digest, ends_at) in self._open.items()
            if (key := by_digest(digest)) and "admin" in key.roles
        }

    def form_token(self, request: web.Request, viewer: Key) -> str:
        """Proof that a form came from a page that this sign-in was given, which no other site can read."""
        return hmac.new(self._form_secret, f"{_cookie_digest(request)} {viewer.name}".encode(), "sha256").hexdigest()

    def require_token(self, request: web.Request, viewer: Key, token: str) -> None:
        if not hmac.compare_digest(token.encode(), self.form_token(request, viewer).encode()):
            raise ApiError(403, "The form is not from this sign-in. Load the page again.")

    def close(self, request: web.Request) -> None:
        self._open.pop(_cookie_digest(request), None)


def refuse_other_sites(request: web.Request) -> None:
    """Another site may link here, but not post a form or fetch a page, whose timing could tell what the log holds."""
    is_link = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and not is_link:
        raise ApiError(403, "The dashboard does not answer other sites' pages.")


def _admin(key: Key | None) -> Key:
    if key is None:
        raise ApiError(401, "That key is not valid.")
    if "admin" not in key.roles:
        raise ApiError(403, "That key does not have the admin role.", "role_required")
    return key


def _cookie_digest(request: web.Request) -> str:
    return key_digest(request.cookies.get(COOKIE, ""))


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
