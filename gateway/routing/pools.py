"""Chooses among the members of a pool: the one that holds the conversation's prompt cache, else the least busy."""

from typing import Any

from gateway.core.call import Call, text_of
from gateway.routing.backend import Member

_MAX_CONVERSATIONS = 20_000
_TURNS_LOOKED_BACK = 3


class Pools:
    """A conversation is recognised by an earlier request that it continues, so sharing a preamble is not enough."""

    def __init__(self) -> None:
        self._homes: dict[int, str] = {}

    def choose(self, members: list[Member], call: Call, client: str) -> Member:
        home = self._home_of(call, client)
        for member in members:
            if member.backend.upstream.name == home:
                return member
        loads = [backend.slots.active / backend.upstream.weight for _, backend in members]
        lightest = min(loads)
        tied = [member for member, load in zip(members, loads, strict=True) if load == lightest]
        # Smooth weighted round robin, which is what spreads requests that never overlap.
        for _, backend in tied:
            backend.credit += backend.upstream.weight
        chosen = max(tied, key=lambda member: member.backend.credit)
        chosen.backend.credit -= sum(backend.upstream.weight for _, backend in tied)
        return chosen

    def remember(self, call: Call, client: str, upstream: str) -> None:
        if messages := call.body.get("messages"):
            if len(self._homes) >= _MAX_CONVERSATIONS:
                self._homes = dict(list(self._homes.items())[_MAX_CONVERSATIONS // 2 :])
            self._homes[_fingerprint(call.model, client, messages, len(messages))] = upstream

    def _home_of(self, call: Call, client: str) -> str | None:
        messages = call.body.get("messages") or []
        turns = 0
        for length in range(len(messages) - 1, 0, -1):
            if messages[length]["role"] == "assistant":
                home = self._homes.get(_fingerprint(call.model, client, messages, length))
                turns += 1
                if home or turns == _TURNS_LOOKED_BACK:
                    return home
        return None


def _fingerprint(model: str, client: str, messages: list[Any], length: int) -> int:
    """Of the first `length` messages: all of them, since chats can share their opening and their "Go on"."""
    return hash((model, client, *map(text_of, messages[:length])))
