"""Shares out `limits.max_buffered_mb`: the room for all the request bodies that are held at once."""

import asyncio
from dataclasses import dataclass, field

from gateway.core.errors import ApiError

MAX_WAITING_PER_CLIENT = 1000
# Low requests hold their room through long waits, so they are one client, which never gets more than half.
LOW_REQUESTS = "\0"
# A body below this share of the room never waits: 64 KB by default, which its connection would buffer in any case.
_SMALL_SHARE = 1 / 4096


@dataclass(slots=True, eq=False)
class _Account:
    """One client's large bodies."""

    client: str
    allocations: int = 0
    held: int = 0
    arriving: int = 0  # the part of `held` that is announced but not read yet
    waiting: "dict[Allocation, asyncio.Future[None]]" = field(default_factory=dict)


class Allocation:
    """One body's room, from before it is read until its request ends."""

    __slots__ = ("account", "arriving", "held", "wanted")

    def __init__(self, wanted: int) -> None:
        self.wanted = wanted
        self.held = self.arriving = 0
        self.account: _Account | None = None


class Buffers:
    def __init__(self, max_bytes: int) -> None:
        self._held = 0
        self._accounts: dict[str, _Account] = {}
        self.configure(max_bytes)

    def configure(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._hand_out()

    def is_small(self, allocation: Allocation) -> bool:
        return allocation.wanted <= self._max_bytes * _SMALL_SHARE

    def take_if_small(self, allocation: Allocation) -> bool:
        if not self.is_small(allocation):
            return False
        allocation.held = allocation.wanted
        self._held += allocation.held
        return True

    async def wait_for_room(self, allocation: Allocation, client: str, seconds: float) -> None:
        """However this ends, the caller releases the allocation."""
        account = allocation.account = self._accounts.setdefault(client, _Account(client))
        account.allocations += 1
        if len(account.waiting) >= MAX_WAITING_PER_CLIENT:
            raise ApiError(429, "Too many requests are waiting for room for their bodies", "queue_full", retry_after=1)
        granted = account.waiting[allocation] = asyncio.get_running_loop().create_future()
        self._hand_out()
        if not granted.done():
            await asyncio.wait([granted], timeout=seconds)
        if not granted.done():
            message = "There was no room for the body in time (limits.max_buffered_mb)"
            raise ApiError(429, message, "queue_timeout", retry_after=1)

    def note_arrived(self, allocation: Allocation, size: int) -> None:
        """The body has been read, and may have turned out smaller than its allocation."""
        if allocation.account:
            self._resize(allocation, allocation.account, held=size, arriving=0)
            self._hand_out()

    def release(self, allocation: Allocation) -> None:
        if account := allocation.account:
            account.waiting.pop(allocation, None)
            self._resize(allocation, account, held=0, arriving=0)
            account.allocations -= 1
            if not account.allocations:
                del self._accounts[account.client]
        else:
            self._held -= allocation.held
        if self._accounts:
            self._hand_out()

    def _hand_out(self) -> None:
        """The client that holds least goes first, and keeps its place until there is room for its body."""
        while waiting := [account for account in self._accounts.values() if account.waiting]:
            entitled = [account for account in waiting if self._is_within_share(account, len(waiting) > 1)]
            if not entitled:
                return
            account = min(entitled, key=lambda each: each.held)
            allocation = next(iter(account.waiting))
            if self._held + allocation.wanted > self._max_bytes:
                return
            self._resize(allocation, account, held=allocation.wanted, arriving=allocation.wanted)
            account.waiting.pop(allocation).set_result(None)

    def _is_within_share(self, account: _Account, do_others_wait: bool) -> bool:
        # Announcing a body costs nothing, so unfinished uploads never get more than half.
        counted = account.held if do_others_wait or account.client == LOW_REQUESTS else account.arriving
        return not counted or counted + next(iter(account.waiting)).wanted <= self._max_bytes / 2

    def _resize(self, allocation: Allocation, account: _Account, held: int, arriving: int) -> None:
        self._held += held - allocation.held
        account.held += held - allocation.held
        account.arriving += arriving - allocation.arriving
        allocation.held, allocation.arriving = held, arriving
