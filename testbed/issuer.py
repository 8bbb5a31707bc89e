"""An issuer of tokens, which signs whatever it is asked to, with another library than the gateway's."""

import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec


class Issuer:
    def __init__(self):
        self.keys = {"first": ec.generate_private_key(ec.SECP256R1())}
        self.fetches = 0

    def app(self):
        app = web.Application()
        app.router.add_get("/{path:.*}", self._handle)
        return app

    async def _handle(self, request):
        if request.path == "/keys":
            self.fetches += 1
            keys = [
                jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), True) | {"kid": id} for id, key in self.keys.items()
            ]
            return web.json_response({"keys": [{"kty": "RSA", "kid": "malformed"}, *keys]})
        endpoints = {"authorization_endpoint": self.url, "token_endpoint": self.url, "jwks_uri": f"{self.url}/keys"}
        return web.json_response({"issuer": self.url} | endpoints)

    def settings(self, **others):
        groups = {"research": {"team": "research", "roles": ["admin"]}, "finance": {"roles": ["viewer"]}}
        client = {"issuer": self.url, "client_id": "gateway", "public_url": "https://gateway.example.com"}
        return client | {"api_audience": "api", "groups": groups} | others

    def token(self, sub="ann", header=None, key=None, algorithm="ES256", **claims):
        usual = {"iss": self.url, "aud": "api", "sub": sub, "exp": time.time() + 600, "groups": ["research"]}
        claims = {name: value for name, value in (usual | claims).items() if value is not None}
        header = {"kid": "first"} | (header or {})
        return jwt.encode(claims, None if algorithm == "none" else key or self.keys[header["kid"]], algorithm, header)
