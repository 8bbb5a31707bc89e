"""A line in which clients take turns, and within each client's turns its users. A batch job cannot starve a person."""

from collections.abc import Callable, Iterable
from itertools import chain, zip_longest
from typing import Generic, Protocol, TypeVar


class Waiting(Protocol):
    client: str
    user: str | None


W = TypeVar("W", bound=Waiting)
K = TypeVar("K")
V = TypeVar("V")


class Line(Generic[W]):
    def __init__(self) -> None:
        # Clients and users are in the order of their turns, and each user's waiters oldest first.
        self._clients: dict[str, dict[str | None, dict[W, None]]] = {}
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def count(self, client: str) -> int:
        return sum(map(len, self._clients.get(client, {}).values()))

    def add(self, waiter: W) -> None:
        self._clients.setdefault(waiter.client, {}).setdefault(waiter.user, {})[waiter] = None
        self._length += 1

    def remove(self, waiter: W, was_served: bool) -> None:
        users = self._clients[waiter.client]
        own = users[waiter.user]
        # Each keeps its place while its first request waits, even if a later one, for another model, is served.
        ends_users_turn = was_served and _first(own) is waiter
        ends_clients_turn = ends_users_turn and _first(users) == waiter.user
        del own[waiter]
        self._length -= 1
        _move_back_or_drop(users, waiter.user, ends_users_turn)
        _move_back_or_drop(self._clients, waiter.client, ends_clients_turn)

    def first(self) -> W | None:
        return _first(_first(_first(self._clients.values()).values())) if self._length else None

    def in_turn(self) -> list[W]:
        return _interleaved(_interleaved(users.values()) for users in self._clients.values())

    def put_first(self, is_favoured: Callable[[W], bool]) -> None:
        """Move these waiters ahead of their users' other ones, and those users and clients to the front."""
        waiters = sorted(self.in_turn(), key=is_favoured, reverse=True)
        self._clients, self._length = {}, 0
        for waiter in waiters:
            self.add(waiter)

    def least_entitled(self, newcomer: W) -> W:
        """Who leaves a line that the newcomer has made too long: the newest of whoever has the most places."""
        counts = {client: self.count(client) for client in self._clients}
        client = _yielding(counts, newcomer.client)
        users = self._clients[client]
        lengths = {user: len(waiters) for user, waiters in users.items()}
        user = _yielding(lengths, newcomer.user) if client == newcomer.client else max(lengths, key=lengths.__getitem__)
        return next(reversed(users[user]))


def _yielding(places: dict[K, int], newcomer: K) -> K:
    greediest = max(places, key=places.__getitem__)
    holds_every_other_place = len(places) == 2 and places[newcomer] == 1
    return greediest if places[greediest] > places[newcomer] or holds_every_other_place else newcomer


def _first(items: Iterable[V]) -> V:
    return next(iter(items))


def _move_back_or_drop(turns: dict[K, V], name: K, ends_turn: bool) -> None:
    if not turns[name]:
        del turns[name]
    elif ends_turn:
        turns[name] = turns.pop(name)


def _interleaved(lines: Iterable[Iterable[W]]) -> list[W]:
    return list(filter(None, chain.from_iterable(zip_longest(*lines))))
