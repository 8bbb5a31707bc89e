"""Who is asking: the key, the web page's origin, and the client's address."""

import ipaddress
import time
from collections.abc import Awaitable, Callable, Mapping

from multidict import MultiMapping

from gateway.audit.end_users import as_end_user
from gateway.audit.recorder import Recorder
from gateway.config.schema import Config, Key
from gateway.core.errors import ApiError
from gateway.keys.keyring import KeyRefused, Keyring
from gateway.keys.principal import ANONYMOUS, PersonalKey, Principal

UNAUTHENTICATED_ROWS_PER_MINUTE = 60
_MAX_PROXY_HOPS = 32
_EXPOSED_HEADERS = (
    "retry-after, x-should-retry, x-request-id, x-gateway-upstream, x-gateway-dropped-params, x-gateway-cache,"
    " mcp-session-id,"
    " x-ratelimit-limit-requests, x-ratelimit-remaining-requests, x-ratelimit-reset-requests,"
    " x-ratelimit-limit-tokens, x-ratelimit-remaining-tokens, x-ratelimit-reset-tokens"
)


class Access:
    def __init__(self, config: Config, keyring: Keyring) -> None:
        self._minute = self._unauthenticated = 0
        self._keyring = keyring
        self.check_token: Callable[[str], Awaitable[Principal]] | None = None  # set by `sso`
        self.configure(config)

    def configure(self, config: Config) -> None:
        self._origins = {origin.lower().rstrip("/") for origin in config.cors_origins}
        self._proxies = [ipaddress.ip_network(network, strict=False) for network in config.trusted_proxies]

    async def authenticate(self, headers: Mapping[str, str]) -> Principal:
        """A key is found without a wait. A token may need the provider's keys."""
        if not self._keyring.is_required:
            # A browser names the origin of every POST, and marks the GETs that another site set off.
            is_from_page = "Origin" in headers or headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
            if is_from_page and not self.cors_headers(headers):
                raise origin_not_allowed()
            return ANONYMOUS
        scheme, _, token = headers.get("Authorization", "").partition(" ")
        secret = token.strip() if scheme.lower() == "bearer" else ""
        other = headers.get("x-api-key")
        if principal := (secret and self._keyring.find(secret)) or (other and self._keyring.find(other)):
            return principal
        for token in (secret, other or ""):
            if self.check_token and token.startswith("eyJ") and token.count(".") == 2:  # a JWT, whose header is JSON
                return await self.check_token(token)
        problem = "The API key is not valid" if secret or other else "Send an API key, as 'Authorization: Bearer KEY'"
        raise ApiError(401, problem, "invalid_api_key")

    def user_header(self, key: Key | None) -> str | None:
        """The header in which the key's requests name their end user, if it has one."""
        if key is None or isinstance(key, PersonalKey):
            return None
        team = self._keyring.team_of(key)
        return key.user_header or (team.user_header if team else None)

    def note_refusal(self, recorder: Recorder, error: ApiError) -> None:
        """Of a request without a valid key. Only so many get a row, since anyone could fill the disk with them."""
        if isinstance(error, KeyRefused):
            recorder.note_key(error.key.name, error.key.team, Principal(error.key).owner)
        minute = int(time.monotonic() // 60)
        self._unauthenticated = self._unauthenticated + 1 if minute == self._minute else 1
        self._minute = minute
        if self._unauthenticated > UNAUTHENTICATED_ROWS_PER_MINUTE:
            recorder.count_only(error.code or "refused")

    def cors_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        origin = headers.get("Origin")
        if origin is None or not origin.isascii() or not (origin.lower() in self._origins or "*" in self._origins):
            return {}
        return {
            "Access-Control-Allow-Origin": origin,
            "Access-Control-Expose-Headers": _EXPOSED_HEADERS,
            "Vary": "Origin",
        }

    def client_ip(self, address: str | None, headers: MultiMapping[str]) -> str | None:
        """The nearest address that is not a trusted proxy's. Anything before it, the client could have made up."""
        if self._proxies and address:
            chain = ",".join(headers.getall("X-Forwarded-For", ()))
            forwarded = chain.rsplit(",", _MAX_PROXY_HOPS)[-_MAX_PROXY_HOPS:]
            try:
                while forwarded and self._is_proxy(address):
                    address = str(ipaddress.ip_address(forwarded.pop().strip()))
            except ValueError:
                pass
        return address

    def _is_proxy(self, address: str) -> bool:
        parsed = ipaddress.ip_address(address)
        return any((getattr(parsed, "ipv4_mapped", None) or parsed) in network for network in self._proxies)


def user_in_header(headers: Mapping[str, str], name: str) -> str | None:
    given = headers.get(name, "")
    try:
        given.encode()
    except UnicodeEncodeError:  # replacing what cannot be read would make two people one
        raise ApiError(400, f"The header {name} must be in UTF-8", "invalid_user_header") from None
    return as_end_user(given) or None


def origin_not_allowed() -> ApiError:
    return ApiError(403, "This web page's origin is not in `cors_origins`", "origin_not_allowed")
