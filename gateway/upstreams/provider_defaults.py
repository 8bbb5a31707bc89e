"""A provider's own address and key variable, which let a file name no more than the type."""

import os
import re
from typing import NamedTuple

from msgspec.structs import replace
from yarl import URL

from gateway.config.addresses import is_loopback_url
from gateway.config.schema import Problems, Upstream

_CREDENTIAL_HEADERS = frozenset(("authorization", "api-key", "x-api-key"))


class ProviderDefaults(NamedTuple):
    url: str | None = None  # None where each customer or region has its own
    key_variable: str | None = None
    hosts: str | None = None  # a pattern for the provider's HTTPS hosts, where there are several

    def problems(self, config: Upstream) -> Problems:
        url = config.url or self.url
        if url is None:
            yield (), "needs `url`"
        elif self._reads_variable(config):
            key = self.complete(config).api_key
            if key is None and not is_loopback_url(url):
                yield (), f"needs a key: set `api_key`, or {self.key_variable} in the environment"
            elif key and not key.isprintable():
                yield (), f"{self.key_variable} holds a control character"

    def complete(self, config: Upstream) -> Upstream:
        """The settings with the default address and key. No provider is private unless the file says so."""
        key = config.api_key
        if self.key_variable and self._reads_variable(config):
            key = os.environ.get(self.key_variable, "").strip() or None
        return replace(config, url=config.url or self.url, api_key=key, private=bool(config.private))

    def _reads_variable(self, config: Upstream) -> bool:
        has_header = not _CREDENTIAL_HEADERS.isdisjoint(map(str.lower, config.headers))
        has_key = config.api_key is not None or config.credentials or has_header
        return bool(self.key_variable) and not has_key and (config.url is None or self._is_own(config.url))

    def _is_own(self, address: str) -> bool:
        try:
            url = URL(address)
        except ValueError:
            return False
        if self.hosts:
            return (url.scheme, url.port) == ("https", 443) and bool(re.fullmatch(self.hosts, url.host or ""))
        own = URL(self.url or "")
        is_same_host = url.host == own.host or (is_loopback_url(self.url) and url.host in ("127.0.0.1", "::1"))
        return is_same_host and (url.scheme, url.port) == (own.scheme, own.port)
