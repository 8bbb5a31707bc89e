"""The proxy that the environment names for an address."""

import urllib.request

from yarl import URL


def proxy_for(url: URL) -> str | None:
    proxy = urllib.request.getproxies().get(url.scheme)
    if proxy is None:
        return None
    # The standard library knows no networks in NO_PROXY. This is imported late because it is slow to load.
    from requests.utils import should_bypass_proxies

    # With the port spelt out, an entry such as example.com:443 matches too.
    authority = f"[{url.raw_host}]:{url.port}" if ":" in (url.raw_host or "") else f"{url.raw_host}:{url.port}"
    if should_bypass_proxies(f"{url.scheme}://{authority}", None) or urllib.request.proxy_bypass(authority):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
