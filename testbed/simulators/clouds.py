"""The three clouds on loopback: each hands out a machine's credentials, and refuses a call that lacks them."""

import asyncio
import hmac
import json
import re
import secrets
import time
from datetime import UTC, datetime
from hashlib import sha256
from urllib.parse import quote

import aiohttp
import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from testbed.simulators.anthropic import KEY

SCOPES = {"azure": "https://ai.azure.com", "google": "https://www.googleapis.com/auth/cloud-platform"}
VERTEX = "/v1/projects/lab/locations/global"
_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)")
_VERTEX_CLAUDE = re.compile(f"{VERTEX}/publishers/anthropic/models/([^/]+):(rawPredict|streamRawPredict)")
_CHAT_PATHS = ("/openai/v1/chat/completions", f"{VERTEX}/endpoints/openapi/chat/completions")
_RESPONSES_PATHS = ("/openai/v1/responses", f"{VERTEX}/publishers/openai/v1/responses")
_PASSWORD = "what-the-machine-was-given"  # for its source of credentials


def signature_of(secret, scope, method, raw_path, query, headers, body):
    """Signature Version 4 from AWS's description, without its library. `headers` are the signed ones, in order."""
    lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
    canonical = [method, quote(raw_path), query, lines, ";".join(headers), sha256(body).hexdigest()]
    text = ["AWS4-HMAC-SHA256", headers["x-amz-date"], scope, sha256("\n".join(canonical).encode()).hexdigest()]
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), "\n".join(text)):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


class CloudSimulator:
    """One cloud's front for Claude, chat and Responses, and the source of a machine's credentials there."""

    def __init__(self, cloud, claude_url, chat_url, responses_url):
        self.cloud = cloud
        self.url = None
        self.lifetime = 3600  # of the tokens that it hands out
        self.tokens = []
        self.accepts_tokens = self.gives_tokens = True
        self.may_give = asyncio.Event()  # cleared, it keeps whoever asks for a token waiting
        self.may_give.set()
        self.times_asked = 0
        self.calls = []  # each one's path and token
        self._claude_url, self._chat_url, self._responses_url = claude_url, chat_url, responses_url
        self._key = rsa.generate_private_key(65537, 2048) if cloud == "google" else None

    def app(self):
        app = web.Application()
        app.router.add_route("*", "/identity", self._identity)
        app.router.add_route("*", "/{path:.*}", self._call)
        return app

    def environment(self, folder):
        """What makes the cloud's library take its credentials from here, and from nowhere else."""
        source = f"{self.url}/identity"
        if self.cloud == "aws":
            container = {"AWS_CONTAINER_CREDENTIALS_FULL_URI": source, "AWS_CONTAINER_AUTHORIZATION_TOKEN": _PASSWORD}
            return container | {"AWS_REGION": "eu-west-1"}
        if self.cloud == "azure":
            app_service = {"IDENTITY_ENDPOINT": source, "IDENTITY_HEADER": _PASSWORD}
            return app_service | {"AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential"}
        key = self._key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
        account = {"type": "service_account", "project_id": "lab", "client_email": "gateway@lab.example"}
        (folder / "account.json").write_text(json.dumps(account | {"private_key": key, "token_uri": source}))
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(folder / "account.json")}

    async def _identity(self, request):
        self.times_asked += 1
        await self.may_give.wait()
        if not (self.gives_tokens and await self._is_the_machine(request)):
            return web.json_response({"error": "invalid_grant", "error_description": "No such machine"}, status=400)
        token, ends_at = f"token-{secrets.token_hex(8)}", int(time.time()) + self.lifetime
        self.tokens.append(token)
        if self.cloud != "aws":
            return web.json_response({"access_token": token, "expires_in": self.lifetime, "expires_on": ends_at})
        keys = {"AccessKeyId": "ASIASIMULATED", "SecretAccessKey": token[::-1], "Token": token}
        return web.json_response(keys | {"Expiration": datetime.fromtimestamp(ends_at, UTC).isoformat()})

    async def _is_the_machine(self, request):
        if self.cloud == "aws":
            return request.headers.get("Authorization") == _PASSWORD
        if self.cloud == "azure":
            return (request.headers.get("X-IDENTITY-HEADER"), request.query["resource"]) == (_PASSWORD, SCOPES["azure"])
        assertion = (await request.post())["assertion"]
        claims = jwt.decode(assertion, self._key.public_key(), ["RS256"], options={"verify_aud": False})
        return claims["scope"] == SCOPES["google"]

    async def _call(self, request):
        data, headers = await request.read(), request.headers
        token = headers.get("X-Amz-Security-Token") or headers.get("Authorization", "").removeprefix("Bearer ")
        self.calls.append((request.path, token))
        is_signed = self.cloud != "aws" or self._is_signed(request, data, token)
        if not (self.accepts_tokens and token in self.tokens and is_signed) or "x-api-key" in headers:
            refusal = {"message": f"The request with the token {token} is not valid"}
            return web.json_response(refusal, status=403 if self.cloud == "aws" else 401)
        if request.path in _CHAT_PATHS:
            return await _forward(self._chat_url + "/v1/chat/completions", json.loads(data), headers)
        if request.path in _RESPONSES_PATHS:
            return await _forward(self._responses_url + "/v1/responses", json.loads(data), headers)
        if request.path == "/anthropic/v1/messages" and self.cloud != "google":
            return await _forward(self._claude_url + "/v1/messages", json.loads(data), headers)
        if named := _VERTEX_CLAUDE.fullmatch(request.path):
            return await self._claude_at_vertex(*named.groups(), json.loads(data), headers)
        return web.json_response({"message": "There is no such route"}, status=404)

    async def _claude_at_vertex(self, model, method, body, headers):
        is_count = model == "count-tokens"
        is_right = ("model" in body) == is_count and bool(body.get("stream")) == (method == "streamRawPredict")
        if body.pop("anthropic_version", None) != "vertex-2023-10-16" or not is_right:
            return web.json_response([{"error": {"code": 400, "message": "Invalid argument"}}], status=400)
        route = "/v1/messages/count_tokens" if is_count else "/v1/messages"
        return await _forward(self._claude_url + route, body | {"model": body.get("model", model)}, headers)

    def _is_signed(self, request, data, token):
        if not (parts := _SIGNATURE.fullmatch(request.headers.get("Authorization", ""))):
            return False
        _, scope, names, signature = parts.groups()
        signed = {name: request.headers[name] for name in names.split(";")}
        if not (scope.endswith("/eu-west-1/bedrock/aws4_request") and {"host", "x-amz-security-token"} <= {*signed}):
            return False
        path, query = request.rel_url.raw_path, request.rel_url.raw_query_string
        return signature == signature_of(token[::-1], scope, request.method, path, query, signed, data)


async def _forward(url, body, headers):
    """Each cloud has its own names for Claude's models."""
    model = re.search(r"claude-[\w-]+|$", body["model"])[0] or body["model"]
    sent = {name: value for name, value in headers.items() if name.startswith("anthropic-")}
    sent["Authorization"] = f"Bearer {KEY}"
    async with aiohttp.request("POST", url, json=body | {"model": model}, headers=sent) as reply:
        return web.Response(body=await reply.read(), status=reply.status, content_type=reply.content_type)
