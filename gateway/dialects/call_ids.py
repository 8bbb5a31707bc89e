"""Tool call ids that every client accepts. Upstreams write anything, such as `functions.weather:0`."""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode

_ACCEPTED = re.compile(r"[a-zA-Z0-9_-]+")  # Anthropic's pattern
_ENCODED = "b64_"


class ClientCallIds:
    """The ids for one answer's calls, each different from the others."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, upstream_id: str) -> str:
        call_id = _encode(upstream_id)
        while call_id in self._given:
            call_id += f"_{len(self._given)}"
        self._given.add(call_id)
        return call_id


def upstream_call_id(client_id: str) -> str:
    """The id as the upstream wrote it, since some models read the function's name from it."""
    if not client_id.startswith(_ENCODED):
        return client_id
    try:
        decoded = urlsafe_b64decode(client_id.removeprefix(_ENCODED) + "==").decode()
    except ValueError:
        return client_id
    return decoded if decoded and _encode(decoded) == client_id else client_id


def _encode(upstream_id: str) -> str:
    if _ACCEPTED.fullmatch(upstream_id):
        return upstream_id
    return _ENCODED + urlsafe_b64encode(upstream_id.encode()).decode().rstrip("=")
