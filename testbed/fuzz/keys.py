"""The targets for who may call: a token, all that an identity provider sends, and the rules of a managed key."""

import base64
import functools
import hmac
import itertools
from contextlib import asynccontextmanager
from random import Random
from types import SimpleNamespace
from unittest.mock import patch

import aiohttp
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from joserfc.jwk import ECKey, RSAKey
from msgspec import Struct

from gateway.core.jsonio import dumps, loads
from testbed.fuzz.mutation import Mutator, as_header, damage, words_in
from testbed.fuzz.replies import FAMILIES
from testbed.fuzz.rig import LOG, MODEL, visit
from testbed.fuzz.traffic import reply_of, seeds_for


def _base64(data):
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


_ISSUER = "http://127.0.0.1:9"
_SETTINGS = {
    "sso": {"issuer": _ISSUER, "client_id": "gateway", "client_secret": "s", "public_url": "https://gateway.example"}
    | {"api_audience": "api", "user_claim": "email", "groups": {"research": {"team": "staff", "roles": ["viewer"]}}},
    "teams": [{"name": "staff"}],
}
_SECRET = b"of-the-browser"
_STATE, _NONCE = (_base64(hmac.digest(_SECRET, purpose, "sha256")) for purpose in (b"state", b"nonce"))
_SIGNING_KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
_HEADERS = [
    {"alg": "Ed25519", "kid": "own", "typ": "at+jwt"},
    {"alg": "RS256", "kid": "rsa", "crit": ["b64"], "b64": True, "x5c": ["AAAA"]},
    {"alg": "ES256", "kid": "ec", "jwk": {"kty": "oct"}, "cty": "JWT"},
]
_PERSON = {"sub": "1", "email": "ann@example.com", "email_verified": True, "groups": ["research"]}
_CLAIMS = {"iss": _ISSUER, "sub": "1", "exp": 2**32, "iat": 1, "nbf": 1}
_ACCESS_CLAIMS, _ID_CLAIMS = _CLAIMS | _PERSON | {"aud": ["api"]}, _CLAIMS | {"aud": "gateway", "nonce": _NONCE}
_DISCOVERY = {
    "issuer": _ISSUER,
    "jwks_uri": f"{_ISSUER}/keys",
    "token_endpoint_auth_methods_supported": ["client_secret_post"],
    **{f"{name}_endpoint": f"{_ISSUER}/{name}" for name in ("authorization", "token", "userinfo")},
}
_NUMBERS = itertools.count()
_RULES = {
    "team": "staff",
    "expires": "2099-01-31T12:00+01:00",
    "allow": ["a*"],
    "upstreams": ["u0"],
    "mcp": ["s/*"],
    "priority": "low",
    "cache": {"seconds": 9},
    "user_header": "x-user",
    "per_user": {"budget": {"day": 1}, "tokens_per_minute": 9},
}


class SignIn(Struct):
    """A sign-in, and then a request with a token."""

    token: str
    documents: dict[str, str]  # the provider's, by path, as Latin-1

    def run(self):
        with patch.object(aiohttp, "request", self._call_provider):
            return _visit(_SETTINGS, self._converse)

    async def _converse(self, ask):
        await ask("GET", "/ui/sso")
        await ask("GET", f"/ui/sso/callback?code=c&state={_STATE}", b"", {"Cookie": f"gateway_sso={_SECRET.decode()}."})
        return await _chat(ask, self.token)

    @asynccontextmanager
    async def _call_provider(self, method, url, **options):
        reads = [b"", self.documents.get(url.path, "").encode("latin-1")]

        async def readany():
            return reads.pop()

        yield SimpleNamespace(status=200 if reads[1] else 404, content=SimpleNamespace(readany=readany))


class KeyRules(Struct):
    added: str  # as Latin-1
    changed: str
    rotated: str

    def run(self):
        settings = {"managed_keys": True, "keys": [{"name": "admin", "key": "sk-admin", "roles": ["admin"]}]}
        settings |= {"teams": _SETTINGS["teams"], "mcp_servers": [{"name": "s", "url": "http://127.0.0.1:9/mcp"}]}
        return _visit(settings, self._converse)

    async def _converse(self, ask):
        LOG.connection.execute("DELETE FROM managed_key")
        admin, name = {"Authorization": "Bearer sk-admin"}, f"ann-{next(_NUMBERS)}"  # none is given out twice
        added = await ask("POST", "/admin/keys", self.added.replace('"ann"', f'"{name}"').encode("latin-1"), admin)
        await ask("PATCH", f"/admin/keys/{name}", self.changed.encode("latin-1"), admin)
        rotated = await ask("POST", f"/admin/keys/{name}/rotate", self.rotated.encode("latin-1"), admin)
        await ask("GET", "/admin/keys", b"", admin)
        return await _chat(ask, loads(rotated.body)["key"]) if rotated.status == 200 else added


def damaged_token(random: Random):
    """It is signed after the damage, so that its claims are read."""
    header, claims, roll = _HEADERS[0], _ACCESS_CLAIMS, random.random()
    if roll < 0.3:
        header = _mutator().mutate(random.choice(_HEADERS), random)
    elif roll < 0.9:
        claims = _mutator().mutate(claims, random)
    token = _token(header, claims).encode()
    token = damage(token, random, (b".", b"=", b"-")) if roll > 0.9 else token
    case = SignIn(as_header(token[:8000]), _encoded(provider_documents()))
    return case, case.run


def damaged_provider(random: Random):
    documents = provider_documents()
    if random.random() < 0.2:
        documents["/token"]["id_token"] = _token(_HEADERS[0], _mutator().mutate(_ID_CLAIMS, random))
    else:
        path = random.choice([*documents, "/keys"])
        documents[path] = _mutator().mutate(documents[path], random)
    case = SignIn(_token(random.choice([_HEADERS[0], *_HEADERS]), _ACCESS_CLAIMS), _encoded(documents))
    return case, case.run


def damaged_rules(random: Random):
    bodies, at = [{"name": "ann"}, _RULES | {"allow": None}, {"grace": 60}], random.choice((0, 0, 1, 1, 2))
    bodies[at] = _mutator().mutate(bodies[at] | (_RULES if at == 0 else {}), random)
    case = KeyRules(*(dumps(body).decode("latin-1") for body in bodies))
    return case, case.run


def _visit(settings, converse):
    family = FAMILIES["openai"]
    return visit(
        [family.settings[0]], settings, lambda path, sent: reply_of(seeds_for(family, path, sent)[0]), converse
    )


def _chat(ask, key):
    body = dumps({"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]})
    return ask("POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {key}"})


def _token(header, claims):
    signed = f"{_base64(dumps(header))}.{_base64(dumps(claims))}"
    return f"{signed}.{_base64(_SIGNING_KEY.sign(signed.encode()))}"


def provider_documents():
    return {
        "/.well-known/openid-configuration": _DISCOVERY,
        "/keys": {"keys": _public_keys()},
        "/token": {"id_token": _token(_HEADERS[0], _ID_CLAIMS), "access_token": "a"},
        "/userinfo": _PERSON,
    }


def _encoded(documents):
    return {path: dumps(document).decode("latin-1") for path, document in documents.items()}


@functools.cache
def _public_keys():
    own = {"kty": "OKP", "crv": "Ed25519", "kid": "own", "x": _base64(_SIGNING_KEY.public_key().public_bytes_raw())}
    rsa = RSAKey.generate_key().as_dict(private=False) | {"kid": "rsa", "alg": "RS256", "use": "sig"}
    return [own, rsa, ECKey.generate_key().as_dict(private=False) | {"kid": "ec", "key_ops": ["verify"]}]


@functools.cache
def _mutator():
    seeds = [*_HEADERS, _ACCESS_CLAIMS, _ID_CLAIMS, provider_documents(), _RULES]
    return Mutator(seeds, words_in("sso/*.py", "keys/rules.py", "server/admin.py"), max_repeats=200)
