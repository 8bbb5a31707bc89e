"""One remote server as a gateway knows it: its address, its sessions, and its pins."""

import asyncio
import functools
import hmac
import math
import re
import time
from collections.abc import Awaitable
from typing import TypeVar

from msgspec.structs import replace
from yarl import URL

from gateway.audit.events import Author
from gateway.audit.ownership import Owner
from gateway.config.schema import McpServer, Timeouts, Upstream
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps, loads
from gateway.db.connection import StoreError
from gateway.mcp import pins
from gateway.pipeline.state import Gateway
from gateway.upstreams.http import Endpoint, parse_object

T = TypeVar("T")

_CREDENTIAL = re.compile("auth|key|token|secret|password|cookie", re.IGNORECASE)  # in a header's or parameter's name
_SHORTEST_CREDENTIAL = 8  # anything shorter turns up in a result by chance
_MAX_PREPARED = 256
_FRESH_SECONDS = 0.1  # after this, a call looks for what another gateway or a command has changed
_LIST_SECONDS = 60  # after this, a call first asks the server for its list
_LOG_SECONDS = 5


class Server:
    def __init__(self, config: McpServer, gateway: Gateway) -> None:
        self.config = config
        self.name = config.name
        as_upstream = Upstream(config.name, "mcp", url=config.url, headers=config.headers, private=config.private)
        self.endpoint = Endpoint(as_upstream, gateway.router.connections, strip_v1=False)
        self.prepare = functools.lru_cache(_MAX_PREPARED)(self.endpoint.prepare_at_base)
        self._gateway = gateway
        self.open_questions: set[bytes] = set()  # those that the server has asked in the calls that run here
        sent = (*config.headers.items(), *URL(config.url or "").query.items())
        values = (value.rpartition(" ")[2] for name, value in sent if _CREDENTIAL.search(name))
        self._credentials = [dumps(value)[1:-1] for value in values if len(value) >= _SHORTEST_CREDENTIAL]
        self._secret: bytes | None = None
        self._tools: dict[str, bool] | None = None
        self._read_at = self._listed_at = -math.inf
        self._reading = asyncio.Lock()

    @property
    def timeouts(self) -> Timeouts:
        timeouts = self._gateway.config.timeouts
        return replace(timeouts, **self.config.timeouts) if self.config.timeouts else timeouts

    @property
    def is_list_old(self) -> bool:
        return time.monotonic() - self._listed_at > _LIST_SECONDS

    def without_credentials(self, message: Json) -> Json:
        """A tool can quote the request's headers, as in an error of the API behind it."""
        encoded = cleaned = dumps(message)  # afresh, since servers differ in which characters they escape
        for credential in self._credentials:
            cleaned = cleaned.replace(credential, b"[redacted]")
        return message if cleaned == encoded else parse_object(cleaned)

    async def session_for(self, owner: Owner, servers_id: str) -> str:
        """The id that a client is given. The server sees one account, so only this ties a session to its owner."""
        if self._secret is None:
            self._secret = await self._from_log(self._gateway.log.write(pins.session_secret, self.name))
        return f"{hmac.digest(self._secret, dumps([owner, servers_id]), 'sha256')[:20].hex()}.{servers_id}"

    async def servers_session(self, owner: Owner, clients_id: str) -> str | None:
        """None unless this owner was given the id."""
        servers_id = clients_id.partition(".")[2]
        return servers_id if hmac.compare_digest(await self.session_for(owner, servers_id), clients_id) else None

    async def is_callable(self, tool: str) -> bool | None:
        """None for a tool that no list has had."""
        async with self._reading:
            if self._tools is None or time.monotonic() - self._read_at > _FRESH_SECONDS:
                try:
                    self._tools = await self._from_log(self._gateway.log.read(pins.known_tools, self.name))
                except ApiError:
                    if self._tools is None:  # otherwise `audit.on_failure` decides, as for any request
                        raise
                self._read_at = time.monotonic()
            return self._tools.get(tool)

    async def approved_tools(self, tools: dict[str, Json], version: str) -> list[Json]:
        """Those of a whole list that are as they were pinned."""
        withheld = {pin.name for pin in await self._compare("tool", version, tools) if pin.waiting}
        async with self._reading:  # or a read from before could come after this
            self._tools = (self._tools or {}) | {name: name not in withheld for name in tools}
        self._listed_at = time.monotonic()
        return [tool for name, tool in tools.items() if name not in withheld]

    async def approved_instructions(self, instructions: object, version: str) -> object:
        """While others wait for approval, the model is told those that are pinned."""
        found = await self._compare("instructions", version, {"": instructions})
        found.sort(key=lambda pin: pin.version != version)
        return loads(next(pin.pinned for pin in found if pin.pinned))

    def _compare(self, kind: pins.Kind, version: str, seen: Json) -> Awaitable[list[pins.Pin]]:
        gateway = self._gateway
        author = Author(gateway.node, gateway.config.audit.seal_key)
        return self._from_log(gateway.log.write(pins.compare, self.name, kind, version, seen, author))

    async def _from_log(self, work: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(_LOG_SECONDS):
                return await work
        except (StoreError, TimeoutError):
            message = "The gateway cannot reach its log, which has the MCP server's pins and sessions"
            raise ApiError(503, message, "audit_unavailable", retry_after=1) from None
