"""What a gateway shares with the others on its database. On SQLite there are none, and all of it stays in memory."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Literal, Protocol

from gateway.audit.commit import Committer
from gateway.audit.ownership import Row
from gateway.config.postgres_url import PostgresUrl
from gateway.config.schema import Audit
from gateway.core.jsonio import Json
from gateway.limits.ledger import Ledger, OnThreshold
from gateway.upstreams.slots import Slots

_POSTGRES_PEERS = "gateway.cluster.peers:open_peers"  # named, since its driver is an extra


class SignIns(Protocol):
    """The dashboard's sessions: for each cookie, the digest of the key that it stands for. It raises `StoreError`."""

    async def add(self, cookie: str, digest: str, key_name: str, seconds: float) -> None: ...

    async def find(self, cookie: str) -> str | None: ...

    async def remove(self, cookie_digests: list[str]) -> None: ...

    async def keep_only(self, key_names: list[str]) -> None: ...


class Peers(Protocol):
    """Its methods that wait raise `StoreError`."""

    @property
    def sign_ins(self) -> SignIns: ...

    @property
    def is_cut_off(self) -> bool:
        """Whether limits or slots cannot be shared just now."""

    @property
    def run(self) -> int:
        """This gateway's, among the nodes."""

    def report(self, status: Callable[[], Json]) -> None:
        """Keep telling the others."""

    def open_ledger(self, on_threshold: OnThreshold) -> Ledger: ...

    def slots_of(self, upstream: str) -> Slots: ...

    def start(self, on_cancelled: Callable[[str], None]) -> None:
        """`on_cancelled` is given the id of each request that another gateway cancels here."""

    async def cancel(self, column: Literal["id", "endpoint"], value: str, is_allowed: Callable[[Row], bool]) -> bool:
        """Cancel other gateways' requests that have this value, where that is allowed. Says whether any ran."""

    async def close(self) -> None: ...


def open_peers(audit: Callable[[], Audit], committer: Committer) -> Peers | None:
    """`audit` gives the settings in force, so that a reload takes effect."""
    database = audit().database
    if not isinstance(database, PostgresUrl):
        return None
    peers: Peers = resolve_name(_POSTGRES_PEERS)(database, committer, lambda: audit().on_failure == "serve")
    return peers
