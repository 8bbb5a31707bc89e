"""Talks to the identity provider: its discovery document, its rotating keys, and its endpoints."""

import asyncio
import time
from contextlib import suppress
from typing import Any
from urllib.parse import quote_plus

import aiohttp
from joserfc.errors import JoseError
from joserfc.jwk import Key, import_key
from yarl import URL

from gateway.config.addresses import is_secure_url
from gateway.config.schema import Sso
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, loads_or_none
from gateway.upstreams.http import proxy_for

_ANSWER_SECONDS = 10
_PAUSE_SECONDS = 5  # between fetches that anyone can ask for
_MAX_REPLY_BYTES = 2**20
_NEEDED_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")


class ProviderError(ApiError):
    """The provider cannot be reached, or does not agree with a setting, which the message then names."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message, "sso_unavailable", retry_after=_PAUSE_SECONDS)


class Provider:
    def __init__(self, settings: Sso) -> None:
        self.settings = settings
        self.keys: list[Key] = []  # the last that were fetched, which hold through an outage
        self._metadata: Json = {}
        self._fetching: asyncio.Task[ProviderError | None] | None = None
        self._next_fetch = 0.0

    async def fetch(self) -> None:
        """The discovery document and the keys."""
        metadata = await self._discover()
        _, key_set = await self._call("GET", metadata["jwks_uri"])
        keys = []
        for each in key_set["keys"] if type(key_set.get("keys")) is list else ():
            with suppress(JoseError, ValueError, TypeError, KeyError):  # one bad key must not spoil the others
                if each["kty"] != "oct":
                    keys.append(import_key(each))
        if not keys:
            raise ProviderError(f"The provider publishes no signing key at {metadata['jwks_uri']}")
        self._metadata, self.keys = metadata, keys

    async def fetch_on_demand(self) -> None:
        """One at a time and with a pause between, in which callers get the last one's outcome."""
        if self._fetching is None or (self._fetching.done() and time.monotonic() >= self._next_fetch):
            self._fetching = asyncio.create_task(self._try_to_fetch())
        if error := await asyncio.shield(self._fetching):
            raise ProviderError(error.message)

    async def authorization_endpoint(self) -> URL:
        return URL((await self._known_metadata())["authorization_endpoint"])

    async def redeem(self, code: str, verifier: str) -> Json:
        """The provider's reply, which has either tokens or an `error` that is about the code."""
        settings, metadata = self.settings, await self._known_metadata()
        form = {"grant_type": "authorization_code", "code": code, "code_verifier": verifier}
        form["redirect_uri"], headers = settings.redirect_uri, {}
        methods = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        if settings.client_secret and (type(methods) is not list or "client_secret_basic" in methods):
            halves = quote_plus(settings.client_id), quote_plus(settings.client_secret)
            headers["Authorization"] = aiohttp.encode_basic_auth(*halves)
        else:
            form["client_id"] = settings.client_id
            form |= {"client_secret": settings.client_secret} if settings.client_secret else {}
        status, reply = await self._call("POST", metadata["token_endpoint"], data=form, headers=headers)
        if status == 401 or reply.get("error") in ("invalid_client", "unauthorized_client"):
            raise ProviderError("The provider does not accept `sso.client_id` with `sso.client_secret`")
        if status != 200 and "error" not in reply:
            raise ProviderError(f"The provider's token endpoint answered {status}")
        return reply

    async def userinfo(self, access_token: object) -> Json:
        endpoint = (await self._known_metadata()).get("userinfo_endpoint")
        if not (type(access_token) is str and type(endpoint) is str and is_secure_url(endpoint)):
            return {}
        status, claims = await self._call("GET", endpoint, headers={"Authorization": f"Bearer {access_token}"})
        if status != 200:
            raise ProviderError(f"The provider's userinfo endpoint answered {status}")
        return claims

    async def _known_metadata(self) -> Json:
        if not self._metadata:
            await self.fetch_on_demand()
        return self._metadata

    async def _try_to_fetch(self) -> ProviderError | None:
        try:
            await self.fetch()
        except ProviderError as error:
            return error
        finally:
            self._next_fetch = time.monotonic() + _PAUSE_SECONDS
        return None

    async def _discover(self) -> Json:
        issuer = self.settings.issuer
        address = f"{issuer.removesuffix('/')}/.well-known/openid-configuration"
        status, metadata = await self._call("GET", address)
        if status != 200 or "issuer" not in metadata:
            raise ProviderError(f"`sso.issuer` has no discovery document: {address} answered {status}")
        if metadata["issuer"] != issuer:
            raise ProviderError(f"`sso.issuer` must be exactly what the provider calls itself: {metadata['issuer']}")
        for name in _NEEDED_ENDPOINTS:
            if not (type(metadata.get(name)) is str and is_secure_url(metadata[name])):
                raise ProviderError(f"The provider at `sso.issuer` has no `{name}` with HTTPS")
        return metadata

    async def _call(self, method: str, address: str, **options: Any) -> tuple[int, Json]:
        """The reply's JSON is empty unless it is an object."""
        url, body = URL(address), b""
        try:
            async with (
                asyncio.timeout(_ANSWER_SECONDS),
                aiohttp.request(method, url, proxy=proxy_for(url), allow_redirects=False, **options) as response,
            ):
                while len(body) <= _MAX_REPLY_BYTES and (piece := await response.content.readany()):
                    body += piece
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            cause = str(error) or "it did not answer in time"
            raise ProviderError(f"The provider at `sso.issuer` cannot be reached: {cause}") from None
        reply = loads_or_none(body.decode(errors="replace"))
        return response.status, reply if type(reply) is dict else {}
