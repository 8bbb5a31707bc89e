"""The feature: the code flow with PKCE, and tokens in place of keys."""

import asyncio
import base64
import hashlib
import hmac
import logging
import secrets
from collections.abc import Mapping

from gateway.config.schema import Config, Sso
from gateway.core.errors import ApiError
from gateway.db.connection import Connection
from gateway.keys.people import Person, end_sign_ins_of
from gateway.keys.personal import PersonalKeys
from gateway.keys.principal import Principal
from gateway.keys.store import KeyStore
from gateway.pipeline.features import Feature
from gateway.pipeline.key_service import service_of
from gateway.sso import tokens
from gateway.sso.provider import Provider, ProviderError

log = logging.getLogger(__name__)

_REFRESH_SECONDS = 300  # so that a withdrawn key is dropped
_MAX_ERROR_LENGTH = 300
_SETTING_AT_FAULT = {"invalid_scope": " See `sso.scopes`.", "unauthorized_client": " See `sso.client_id`."}


class SignOn(Feature):
    """A sign-in under way is one secret in the browser's cookie, so that any gateway can finish it."""

    _provider: Provider | None = None
    _refresher: asyncio.Task[None] | None = None

    def configure(self, config: Config) -> None:
        settings = config.sso
        self._gateway.access.check_token = self._principal_of if settings and settings.api_audience else None
        if settings and self._provider and settings.issuer == self._provider.settings.issuer:
            self._provider.settings = settings  # its keys hold, even if it is down just now
            return
        if self._refresher:
            self._refresher.cancel()
        self._provider = Provider(settings) if settings else None
        self._refresher = asyncio.create_task(_keep_fresh(self._provider)) if self._provider else None

    async def stop(self) -> None:
        if self._refresher:
            self._refresher.cancel()

    async def begin(self) -> tuple[str, str]:
        """Where to send the browser, and the secret that it must bring back."""
        provider, secret = self._configured(), secrets.token_urlsafe(32)
        settings = provider.settings
        query = {
            "response_type": "code",
            "client_id": settings.client_id,
            "redirect_uri": settings.redirect_uri,
            "scope": " ".join(settings.scopes),
            "state": _derived(secret, "state"),
            "nonce": _derived(secret, "nonce"),
            "code_challenge": _base64(hashlib.sha256(_derived(secret, "verifier").encode()).digest()),
            "code_challenge_method": "S256",
        }
        return str((await provider.authorization_endpoint()).update_query(query)), secret

    async def finish(self, query: Mapping[str, str], secret: str) -> Person:
        """`query` is the callback's. The person's keys follow what the provider says, even if they are refused."""
        provider = self._configured()
        settings = provider.settings
        if not (secret and hmac.compare_digest(query.get("state", "").encode(), _derived(secret, "state").encode())):
            raise ApiError(401, "That sign-in took too long, or was not begun in this browser at `sso.public_url`.")
        if query.get("iss", settings.issuer) != settings.issuer:
            raise ApiError(401, "The answer is not from `sso.issuer`.")
        _raise_error_in(query)
        reply = await provider.redeem(query.get("code", ""), _derived(secret, "verifier"))
        _raise_error_in(reply)
        claims = await tokens.id_claims(provider, str(reply.get("id_token")), _derived(secret, "nonce"))
        if tokens.lacks_claims(claims, settings):
            more = await provider.userinfo(reply.get("access_token"))
            claims |= more if more.get("sub") == claims["sub"] else {}
        person = tokens.person_in(claims, settings)
        self._gateway.keyring.refuse_disabled(person.id)
        await service_of(self._gateway).change(lambda db: self._follow(db, person))
        if not person.groups:
            raise tokens.in_no_group(claims, settings)
        return person

    def _follow(self, db: Connection, person: Person) -> None:
        gateway = self._gateway
        PersonalKeys(KeyStore(db, gateway.config.audit.seal_key), gateway.node, person.id).renew(person.team)
        if not person.groups:
            end_sign_ins_of(db, person.id)

    async def _principal_of(self, token: str) -> Principal:
        provider = self._configured()
        claims = await tokens.access_claims(provider, token)
        person = tokens.person_in(claims, provider.settings)
        if not person.groups:
            raise tokens.in_no_group(claims, provider.settings)
        if person.team is None:
            raise ApiError(403, "Only someone whose groups give them a team can call models", "team_required")
        return self._gateway.keyring.confirm(Principal(person.token_key))

    def _configured(self) -> Provider:
        if self._provider is None:
            raise ApiError(404, "This gateway's file has no `sso`.")
        return self._provider


async def probe(settings: Sso) -> tuple[bool, str]:
    """For `gateway check --probe`. A provider looks at who the client is before it finds that the code is made up."""
    provider = Provider(settings)
    try:
        await provider.fetch()
        await provider.redeem("probe", _derived("probe", "verifier"))
    except ProviderError as error:
        return False, error.message
    return True, f"its redirect URI must be {settings.redirect_uri}"


async def _keep_fresh(provider: Provider) -> None:
    while True:
        try:
            await provider.fetch()
        except ProviderError as error:
            log.warning("Single sign-on: %s", error.message)
        await asyncio.sleep(_REFRESH_SECONDS)


def _raise_error_in(reply: Mapping[str, object]) -> None:
    if "error" in reply:
        said = f"{reply['error']} {reply.get('error_description', '')}".strip()[:_MAX_ERROR_LENGTH]
        raise ApiError(401, f"The provider refused: {said}.{_SETTING_AT_FAULT.get(str(reply['error']), '')}")


def _derived(secret: str, purpose: str) -> str:
    return _base64(hmac.digest(secret.encode(errors="replace"), purpose.encode(), "sha256"))


def _base64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
