"""HTTP towards one upstream: its addresses and credentials, its errors, and bounded reads."""

import asyncio
import functools
import re
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from multidict import CIMultiDict
from yarl import URL

from gateway import __version__
from gateway.config.addresses import is_loopback_url
from gateway.config.schema import Upstream
from gateway.core.errors import Fault, Repair, UpstreamError, fault_of_status, too_large
from gateway.core.huge_json import json_slices
from gateway.core.jsonio import as_text, loads_or_none
from gateway.core.pacing import join_with_pauses
from gateway.core.sse import SseDecoder
from gateway.upstreams.connections import Connections, PreparedRequest
from gateway.upstreams.exchange import FRESH_CONNECTION, Exchange
from gateway.upstreams.http_connection import BROKEN, Response

if TYPE_CHECKING:
    from gateway.upstreams.clouds import Identity

_MAX_ERROR_BYTES = 65536
_MAX_LOOKUP_BYTES = 32 * 2**20
_MAX_DETAIL_CHARACTERS = 2000
_MAX_DEPTH = 128
_MAX_PREPARED_CALLS = 32  # clients can invent headers
_BODY_END_SECONDS = 0.05


def bearer(api_key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"}


class Endpoint:
    """One upstream's address and credentials. The credentials go only to that address's origin."""

    def __init__(
        self,
        config: Upstream,
        connections: Connections,
        strip_v1: bool,
        key_headers: Callable[[str], dict[str, str]] = bearer,
    ) -> None:
        self.connections = connections
        self._base = URL(config.url or "")
        path = self._base.raw_path.rstrip("/")
        self._prefix = path.removesuffix("/v1") if strip_v1 else path
        self._call_to = functools.lru_cache(_MAX_PREPARED_CALLS)(self._prepare_call)
        self._is_private = bool(config.private)
        self._proxy = self._proxy_for(self._base)
        self._anonymous = CIMultiDict({"User-Agent": f"llm-audit-gateway/{__version__}"})
        self._headers = CIMultiDict(self._anonymous, **{"Content-Type": "application/json"})
        if config.api_key:
            self._headers.update(key_headers(config.api_key))
        self._headers.update(config.headers)
        self._identity: Identity | None = None
        if config.credentials:
            self._identity = resolve_name("gateway.upstreams.clouds:identity_at")(config.credentials)
        values = [config.api_key or "", *self._base.query.values()]
        values += (form for value in config.headers.values() for form in (value, value.rpartition(" ")[2]))
        self._secrets = sorted(
            {value for value in values if len(value) >= 6 or value == config.api_key} - {""}, key=len
        )

    def url(self, path: str) -> URL:
        """The address of an already escaped path. The configured query, such as Azure's api-version, is kept."""
        return self._base.with_path(self._prefix + path, encoded=True, keep_query=True)

    def prepare_at_base(self, method: str, *own_headers: tuple[str, str]) -> PreparedRequest:
        """For the configured address itself."""
        headers = self._headers.copy()
        headers.update(own_headers)
        return PreparedRequest(method, self._base, headers, self._proxy)

    def without_secrets(self, text: str) -> str:
        for secret in (*(self._identity.tokens if self._identity else ()), *reversed(self._secrets)):
            # A placeholder such as "x" would otherwise garble the words by which an error is classed.
            edge = r"(?:(?<!\w)|(?!\w))" if len(secret) < 6 else ""
            text = re.sub(edge + re.escape(secret) + edge, "[redacted]", text)
        return text

    def redact(self, text: str) -> str:
        """An upstream's words, without its credentials or address, and of bounded length."""
        text = self.without_secrets(text)[:_MAX_DETAIL_CHARACTERS]
        if host := self._base.host:
            text = re.sub(rf"(\w+://)?\[?(?<![\w.-]){re.escape(host)}(?![\w-])\]?(:\d+)?", "[upstream]", text)
        return text

    async def request(
        self,
        method: str,
        target: str | URL,
        body: Any = None,
        *,
        connect: float | None = None,
        headers: Mapping[str, str] | None = None,
        fresh: bool = False,
    ) -> Response:
        """Send one request and return its reply, whatever the status. Use the reply with `async with`."""
        if isinstance(target, str):
            url, sent, proxy = self.url(target), self._headers, self._proxy
        else:
            is_own = (target.scheme, target.host, target.port) == (self._base.scheme, self._base.host, self._base.port)
            url, sent, proxy = target, self._headers if is_own else self._anonymous, self._proxy_for(target)
        data = b"" if body is None else await join_with_pauses(json_slices(body))
        if self._identity and sent is self._headers:
            headers = {**(headers or {}), **await self._identity.headers_for(method, url, data)}
        if headers:
            sent = sent.copy()
            sent.update(headers)
        prepared = PreparedRequest(method, url, sent, proxy)
        try:
            return await self.connections.send(prepared, data, connect, fresh)
        except UpstreamError as error:
            if error.fault is not Fault.STALE or method != "GET":
                raise
        return await self.connections.send(prepared, data, connect, fresh=True)

    async def post(
        self, path: str, body: Any, exchange: Exchange, headers: Mapping[str, str] | None = None
    ) -> Response:
        """Send an attempt's call. `path` is one of the adapter's few fixed routes. `body` is JSON, unless bytes.

        `headers` are for this call alone, and replace the upstream's own of the same names.
        """
        if type(body) is bytes:
            data = body
        else:
            data = await join_with_pauses(json_slices(body)) if exchange.call.is_huge else exchange.call.encode(body)
        if self._identity:  # a signature holds for one body, so this call is not kept
            signed = await self._identity.headers_for("POST", self.url(path), data)
            prepared = self._prepare_call(path, *{**(headers or {}), **signed}.items())
        else:
            prepared = self._call_to(path, *headers.items()) if headers else self._call_to(path)
        exchange.was_sent = True
        try:
            is_fresh = FRESH_CONNECTION in exchange.repairs
            response = await self.connections.send(prepared, data, exchange.timeouts.connect, is_fresh)
        except UpstreamError as error:
            if error.fault is Fault.STALE:
                error.repair = Repair(FRESH_CONNECTION)
            raise
        exchange.status = response.status
        return response

    async def lookup(
        self, path: str | URL, connect: float | None = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        """GET a JSON document; None where the reply is not JSON. The caller sets the deadline."""
        async with await self.request("GET", path, connect=connect, headers=headers) as response:
            if response.status != 200:
                raise await self.refusal(response)
            return parse_json(await read_body(response, _MAX_LOOKUP_BYTES))

    async def refusal(self, response: Response) -> UpstreamError:
        """The error for a reply with a bad status, classed by that status."""
        return self.error(response.status, await read_error(response), retry_after_of(response))

    def error(self, status: int, body: Any, retry_after: float | None = None) -> UpstreamError:
        """The error for a status and a body in any of the usual shapes."""
        error = body[0] if isinstance(body, list) and body else body
        if isinstance(error, dict) and error.get("error"):
            error = error["error"]
        fields = error if isinstance(error, dict) else {}
        reason = fields.get("message") or fields.get("detail") or error or ""
        code, param = fields.get("code"), fields.get("param")
        return UpstreamError(
            fault_of_status(status),
            f"answered {status}",
            self.redact(as_text(reason)).strip() or None,
            status=status,
            code=self.redact(code) if isinstance(code, str) else None,
            param=self.redact(param) if isinstance(param, str) else None,
            retry_after=retry_after,
        )

    def _prepare_call(self, path: str, *own_headers: tuple[str, str]) -> PreparedRequest:
        headers = self._headers.copy()
        headers.update(own_headers)
        return PreparedRequest("POST", self.url(path), headers, self._proxy)

    def _proxy_for(self, url: URL) -> str | None:
        # A private upstream's prompts stay in the building, and a proxy may not.
        if self._is_private or is_loopback_url(str(url)):
            return None
        return proxy_for(url)


async def read_some(response: Response) -> bytes:
    """Whatever has arrived, or b"" at the end."""
    try:
        return await response.content.readany()
    except BROKEN:
        raise UpstreamError(Fault.RESET, "broke off its reply") from None


async def read_body(response: Response, max_bytes: int, start: bytes = b"") -> bytes:
    parts, size = [start] if start else [], len(start)
    while size <= max_bytes:
        if response.content.at_eof() or not (part := await read_some(response)):
            return b"".join(parts)
        parts.append(part)
        size += len(part)
    raise too_large()


async def read_error(response: Response) -> Any:
    """An error's body, as JSON or else as text. The status is news enough where the body cannot be had."""
    try:
        async with asyncio.timeout(2):
            body = await read_body(response, _MAX_ERROR_BYTES)
    except (UpstreamError, TimeoutError):
        return None
    return parse_json(body) or body.decode(errors="replace")


async def read_frames(response: Response, max_bytes: int) -> AsyncIterator[list[bytes]]:
    """The SSE frames of each network read. An event cut off by the end is left out."""
    decoder = SseDecoder(max_bytes)
    while data := await read_some(response):
        yield decoder.feed(data)


async def stream_frames(
    response: Response, exchange: Exchange, take: Callable[[list[bytes]], bool], start: bytes = b""
) -> bytes | None:
    """Give `take` the SSE frames of each network read, and flush the exchange after each.

    Returns None once `take` says that the stream has ended. If the body ends first, returns what its end cut off.
    """
    decoder, content, has_ended = SseDecoder(exchange.max_bytes), response.content, False

    def take_at_once(data: bytes) -> bool:
        nonlocal has_ended
        has_ended = take(decoder.feed(data))
        return not has_ended and exchange.flush_at_once()

    data = start or await read_some(response)
    while data and not (has_ended := take(decoder.feed(data))) and not content.at_eof():
        await exchange.flush()
        await response.push_to(take_at_once)
        if has_ended:
            break
        await exchange.flush()
        data = await read_some(response)
    if not has_ended:
        return decoder.flush()
    if not content.is_eof():
        await exchange.flush()
        await read_end(response)
    return None


async def read_end(response: Response) -> None:
    """A body's end is a moment behind its last event, and only a connection that was read to its end is reused."""
    with suppress(TimeoutError, UpstreamError):
        async with asyncio.timeout(_BODY_END_SECONDS):
            await read_some(response)


def parse_json(data: bytes) -> Any:
    return loads_or_none(data, _MAX_DEPTH)


def parse_object(data: bytes) -> dict[str, Any]:
    value = parse_json(data)
    if type(value) is not dict:
        raise UpstreamError(Fault.BAD_REPLY, "sent something that is not a JSON object")
    return value


def retry_after_of(response: Response) -> float | None:
    value = response.headers.get("Retry-After")
    if value is None:
        return None
    try:
        seconds = float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0), 86400)


def proxy_for(url: URL) -> str | None:
    """The proxy that the environment names for an address."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if proxy is None:
        return None
    # The standard library knows no networks in NO_PROXY. This is imported late because it is slow to load.
    from requests.utils import should_bypass_proxies

    # With the port spelt out, an entry such as example.com:443 matches too.
    authority = f"[{url.raw_host}]:{url.port}" if ":" in (url.raw_host or "") else f"{url.raw_host}:{url.port}"
    if should_bypass_proxies(f"{url.scheme}://{authority}", None) or urllib.request.proxy_bypass(authority):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
