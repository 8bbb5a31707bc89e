"""The machine's own identity at a cloud, in place of a key. The vendor's library finds it, keeps it and renews it."""

import asyncio
import functools
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, distribution
from pkgutil import resolve_name

from yarl import URL

from gateway.config.schema import Problems, Upstream
from gateway.core.errors import Fault, UpstreamError

# From a request's method, address and body to the headers that authorize it. It blocks.
Signer = Callable[[str, URL, bytes], dict[str, str]]

LOOKUP_SECONDS = 10  # for each of a library's own calls
_WAIT_SECONDS = 20
_LIBRARIES = {"aws": "botocore", "azure": "azure-identity", "google": "google-auth"}


def credentials_problems(upstream: Upstream) -> Problems:
    cloud = str(upstream.credentials)
    if upstream.url is None:  # a provider's default address is no cloud's, and must not get a cloud's token
        yield ("credentials",), "needs `url`, the cloud's address"
    if upstream.api_key:
        yield ("credentials",), "replaces `api_key`, so give only one of them"
    try:
        distribution(_LIBRARIES[cloud])
    except PackageNotFoundError:
        yield ("credentials",), f"needs the `{cloud}` extra: pip install 'llm-audit-gateway[{cloud}]'"


class Identity:
    """The library is loaded and called on one thread, so requests that come together cause one renewal."""

    def __init__(self, cloud: str) -> None:
        self._cloud = cloud
        self._thread = ThreadPoolExecutor(1, f"{cloud}-identity")
        self._signer: Signer | None = None
        self.tokens: deque[str] = deque(maxlen=2)  # the latest, to redact: AWS quotes one when it refuses a signature

    async def headers_for(self, method: str, url: URL, body: bytes) -> dict[str, str]:
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                headers = await asyncio.wrap_future(self._thread.submit(self._sign, method, url, body))
        except Exception as error:  # each source of credentials fails in a way of its own
            cause = str(error) or "they did not come in time"
            raise UpstreamError(Fault.UNAUTHORIZED, f"has no {self._cloud} credentials", cause) from None
        token = headers.get("X-Amz-Security-Token") or headers["Authorization"].partition("Bearer ")[2]
        if token and token not in self.tokens:
            self.tokens.append(token)
        return headers

    def _sign(self, method: str, url: URL, body: bytes) -> dict[str, str]:
        if self._signer is None:
            self._signer = resolve_name(f"{__name__}.{self._cloud}:find_signer")()
        return self._signer(method, url, body)


# One for each cloud, whichever upstreams use it and however often the file is reloaded.
identity_at = functools.cache(Identity)
