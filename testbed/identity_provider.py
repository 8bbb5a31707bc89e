"""A real OpenID provider on loopback, npm's oidc-provider, and what a browser does to sign in at it."""

import asyncio
import base64
import hashlib
import json
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from yarl import URL

from testbed.harness import free_port
from testbed.provision import node, oidc_provider

AUDIENCE = "gateway-api"
GROUPS = {
    "research": {"team": "research"},
    "research-leads": {"team": "research", "roles": ["team_admin"]},
    "finance": {"roles": ["viewer"]},
    "security": {"roles": ["auditor"]},
}
PEOPLE = {"researcher": ["research"], "lead": ["research-leads"], "finance": ["finance"], "auditor": ["security"]}
_SECRET = "a secret: with+odd/characters"
_PROGRAMS_ADDRESS = "http://127.0.0.1/program"  # never called: the code is read from the redirect
_VERIFIER = "v" * 43


class IdentityProvider:
    """Each login's address is LOGIN@example.com. Email and groups are only in its userinfo and its access tokens."""

    def __init__(self, folder, public_url, people):
        self.public_url, self.port = public_url, free_port()
        self.url, self.file = f"http://127.0.0.1:{self.port}", folder / "provider.json"
        self.set_people(people)

    def set_people(self, people):
        """Each login's groups."""
        clients = [
            {"client_id": "gateway", "client_secret": _SECRET, "redirect_uris": [f"{self.public_url}/ui/sso/callback"]},
            {"client_id": "program", "token_endpoint_auth_method": "none", "redirect_uris": [_PROGRAMS_ADDRESS]},
        ]
        self.file.write_text(
            json.dumps({"port": self.port, "audience": AUDIENCE, "clients": clients, "people": people})
        )

    def settings(self, **others):
        """The gateway's `sso` section."""
        client = {"issuer": self.url, "client_id": "gateway", "client_secret": _SECRET, "public_url": self.public_url}
        return client | {"user_claim": "email", "api_audience": AUDIENCE, "groups": GROUPS} | others

    async def sign_in(self, login, gateway_url, other_gateway_url=None, target=""):
        """The callback's reply, whose body has been read. The sign-in may end at another gateway than it began."""
        async with _browser() as browser:
            async with browser.get(f"{gateway_url}/ui/sso", params={"next": target}, allow_redirects=False) as begun:
                assert begun.status == 303, await begun.text()
            callback = await self._authorize(browser, begun.headers["Location"], login)
            address = f"{other_gateway_url or gateway_url}{callback.raw_path_qs}"
            async with browser.get(address, allow_redirects=False) as reply:
                await reply.read()
                return reply

    async def cookie(self, login, *gateway_urls):
        """The headers of a browser that has signed in."""
        reply = await self.sign_in(login, *gateway_urls)
        assert reply.status == 303, await reply.text()
        return {"Cookie": "; ".join(f"{name}={each.value}" for name, each in reply.cookies.items() if each.value)}

    async def tokens(self, login):
        """What a program gets for a person: `access_token`, which is for the gateway's API, and `id_token`."""
        client = {"client_id": "program", "redirect_uri": _PROGRAMS_ADDRESS}
        challenge = base64.urlsafe_b64encode(hashlib.sha256(_VERIFIER.encode()).digest()).decode().rstrip("=")
        query = client | {"response_type": "code", "scope": "openid api", "resource": self.public_url}
        query |= {"code_challenge": challenge, "code_challenge_method": "S256"}
        async with _browser() as browser:
            code = (await self._authorize(browser, URL(f"{self.url}/auth").with_query(query), login)).query["code"]
            form = client | {"grant_type": "authorization_code", "code": code, "code_verifier": _VERIFIER}
            async with browser.post(f"{self.url}/token", data=form) as reply:
                return await reply.json()

    async def _authorize(self, browser, address, login):
        """Follow the provider's redirects, and return the one that leaves it."""
        address = URL(address)
        while address.port == self.port:
            query = {"login": login} if address.path.startswith("/interaction/") else None
            async with browser.get(address, params=query, allow_redirects=False) as reply:
                assert reply.status == 303, await reply.text()
                address = address.join(URL(reply.headers["Location"]))
        return address


def _browser():
    return aiohttp.ClientSession(cookie_jar=aiohttp.CookieJar(unsafe=True))


@asynccontextmanager
async def running_identity_provider(folder, public_url, people=PEOPLE):
    provider = IdentityProvider(folder, public_url, people)
    modules = await asyncio.to_thread(oidc_provider)
    command = [node(), Path(__file__).with_suffix(".mjs"), modules, provider.file]
    log = folder / "provider.log"
    with log.open("wb") as errors:
        # It ends when its standard input does, and so with this process.
        provider.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors)
    with provider.process as process:
        try:
            is_up = await asyncio.to_thread(lambda: b"listening\n" in iter(process.stdout.readline, b""))
            assert is_up, log.read_text()
            yield provider
        finally:
            process.kill()
