"""Checks the provider's tokens, and reads the person from their claims."""

from typing import Any

from joserfc import jwt
from joserfc.errors import ExpiredTokenError, InvalidKeyIdError, JoseError
from joserfc.jwk import KeySet
from joserfc.jws import JWSRegistry

from gateway.audit.record import LABEL_LENGTH
from gateway.config.schema import Sso
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.keys.people import Person
from gateway.sso.provider import Provider

_LEEWAY_SECONDS = 60
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["Ed25519", "EdDSA"]


class _Registry(JWSRegistry):
    max_header_length = 16_384  # a header may carry a chain of certificates


_REGISTRY = _Registry(algorithms=_ALGORITHMS, strict_check_header=False)


def refused(why: str) -> ApiError:
    return ApiError(401, f"The token is not valid: {why}", "invalid_api_key")


async def id_claims(provider: Provider, id_token: str, nonce: str) -> Json:
    client_id = provider.settings.client_id
    claims = (await _verified(provider, id_token, client_id, "client_id")).claims
    if claims.get("nonce") != nonce or claims.get("azp", client_id) != client_id or "iat" not in claims:
        raise refused("it is not from this sign-in")
    return claims


async def access_claims(provider: Provider, access_token: str) -> Json:
    settings = provider.settings
    assert settings.api_audience is not None
    token = await _verified(provider, access_token, settings.api_audience, "api_audience")
    claims, audiences = token.claims, _as_list(token.claims["aud"])
    # The first is RFC 9068's mark, and the second Keycloak's. Other providers give an access token none.
    is_marked = str(token.header.get("typ")).lower().endswith("at+jwt") or claims.get("typ") == "Bearer"
    is_id_token = not is_marked and (settings.client_id in audiences or "nonce" in claims or "at_hash" in claims)
    if is_id_token and not settings.accept_id_tokens:
        raise refused("it is an ID token, and the API takes an access token. See `sso.accept_id_tokens`")
    return claims


def lacks_claims(claims: Json, settings: Sso) -> bool:
    verified = ["email_verified"] if settings.user_claim == "email" else []
    return any(_claim(claims, name) is None for name in (settings.user_claim, settings.groups_claim, *verified))


def person_in(claims: Json, settings: Sso) -> Person:
    id = _claim(claims, settings.user_claim)
    if not (type(id) is str and id.isprintable() and 0 < len(id) <= LABEL_LENGTH):
        raise refused(f"it has no usable claim '{settings.user_claim}'. See `sso.user_claim` and `sso.scopes`")
    if settings.user_claim == "email" and claims.get("email_verified") not in (True, "true"):
        raise refused("`sso.user_claim` is email, and the provider does not say that this address is verified")
    groups = {group for group in _as_list(_claim(claims, settings.groups_claim)) if type(group) is str}
    return Person.of(id, groups, settings)


def in_no_group(claims: Json, settings: Sso) -> ApiError:
    if _claim(claims, settings.groups_claim) is None:
        why = f"The provider sent no claim '{settings.groups_claim}'. See `sso.groups_claim` and `sso.scopes`"
    else:
        why = "None of this person's groups is in `sso.groups`"
    return ApiError(403, why, "group_required")


async def _verified(provider: Provider, text: str, audience: str, setting: str) -> jwt.Token:
    try:
        token = _decoded(provider, text)
        if token is None:
            await provider.fetch_on_demand()
            token = _decoded(provider, text)
    except (JoseError, ValueError, TypeError, RecursionError):  # malformed ones raise more than `JoseError`
        token = None
    if token is None or type(token.claims) is not dict:
        raise refused("it is not signed with a key of `sso.issuer`")
    if token.claims.get("iss") != provider.settings.issuer:
        raise refused("it is not from `sso.issuer`")
    if audience not in _as_list(token.claims.get("aud")):
        raise refused(f"its audience is not `sso.{setting}`")
    try:
        needed: Any = {"essential": True}
        jwt.JWTClaimsRegistry(leeway=_LEEWAY_SECONDS, sub=needed, exp=needed).validate(token.claims)
    except JoseError as error:
        raise refused("it has expired" if isinstance(error, ExpiredTokenError) else error.description) from None
    return token


def _decoded(provider: Provider, text: str) -> jwt.Token | None:
    """None where it names a key that is not known."""
    try:
        return jwt.decode(text, KeySet(provider.keys), registry=_REGISTRY) if provider.keys else None
    except InvalidKeyIdError:
        return None


def _claim(claims: Json, name: str) -> Any:
    """A name can itself hold dots, as a URL does. Only otherwise is it a path, such as `realm_access.roles`."""
    if name in claims:
        return claims[name]
    outer, _, rest = name.partition(".")
    return _claim(claims[outer], rest) if type(claims.get(outer)) is dict else None


def _as_list(value: Any) -> list[Any]:
    return value if type(value) is list else [value]
