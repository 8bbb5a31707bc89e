"""Finds earlier responses in the log, for the clients that refer to them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

MAX_READS = 4  # at once; others wait their turn
READ_SECONDS = 10


class LoggedResponse(NamedTuple):
    """A request whose content the log has."""

    seq: int
    digest: bytes
    model: str
    outcome: str
    finish_reason: str | None
    error: str | None
    ended_at: float | None  # in seconds since 1970
    reply_bytes: int
    history_bytes: int  # 0 unless it was asked for

    @property
    def is_whole(self) -> bool:
        """A client that hangs up on the last event has had all of the answer."""
        return self.outcome == "ok" or (self.outcome == "cancelled" and self.finish_reason is not None)


class History(NamedTuple):
    """Of one request, as JSON."""

    instructions: str | None
    messages: list[str]  # none, if they have been deleted
    item_types: list[str]  # those that were asked for, and that its `input` had


class ResponseLog(Protocol):
    """Each read is one statement that leaves the event loop free. It may raise `StoreError`."""

    async def find(self, key_name: str | None, digests: list[bytes], measured: bytes | None) -> list[LoggedResponse]:
        """Those that this key made. `measured` is the one whose `history_bytes` are wanted."""

    async def replies(self, seqs: list[int]) -> dict[int, str]: ...

    async def history(self, seq: int, item_types: Sequence[str]) -> History: ...

    async def request_json(self, seq: int) -> str | None: ...

    def close(self) -> None: ...
