"""Whose requests a limit counts together."""

import hashlib
from typing import Literal, NamedTuple


class Account(NamedTuple):
    owner: Literal["key", "team"]
    name: str
    # Empty for all of the owner's requests. Otherwise one person's, as `user_digest` gives it.
    user: str = ""

    def __str__(self) -> str:
        owner = "this key" if self.owner == "key" else f"the team '{self.name}'"
        return f"this user of {owner}" if self.user else owner


def user_digest(end_user: str | None) -> str:
    """Short whatever the name's length, and no name in itself. Requests that name nobody count as one user."""
    return hashlib.sha256((end_user or "").encode()).hexdigest()[:24]
