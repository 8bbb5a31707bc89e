"""What kind of address a setting holds."""

import ipaddress
from urllib.parse import urlsplit

from yarl import URL


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        host = (URL(url).raw_host or "").encode("idna")  # as the resolver will, which refuses an empty or long label
        is_whole = parts.scheme in ("http", "https") and bool(host) and parts.port != 0
    except ValueError:
        return False
    return is_whole and url.isprintable() and " " not in url


def is_secure_url(url: str) -> bool:
    return is_http_url(url) and (urlsplit(url).scheme == "https" or is_loopback_url(url))


def is_loopback_url(url: str | None) -> bool:
    return is_loopback(urlsplit(url or "").hostname)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
