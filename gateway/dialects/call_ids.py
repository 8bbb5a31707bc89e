"""Tool call ids that every client accepts. Upstreams write anything, such as `functions.weather:0`."""

from gateway.core.call_ids import PACKED, pack, unpack


class ClientCallIds:
    """The ids for one answer's calls, each different from the others."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def give(self, upstream_id: str) -> str:
        call_id = pack(upstream_id)
        while call_id in self._given:
            call_id += f"_{len(self._given)}"
        self._given.add(call_id)
        return call_id


def upstream_call_id(client_id: str) -> str:
    """The id as the upstream wrote it, since some models read the function's name from it."""
    if not client_id.startswith(PACKED):
        return client_id
    original, signature = unpack(client_id)
    return client_id if signature or not original else original  # a signature is for the adapter to take out
