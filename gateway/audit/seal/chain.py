"""The chain of links, and the signed state that says where it begins and ends."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from gateway.audit.record import timestamp
from gateway.audit.seal import KeyNeeded, is_sealed
from gateway.audit.seal.format import EventRow, SealKey
from gateway.audit.seal.tables import BEFORE_ALL, Entry, Link, SealTables
from gateway.core.errors import UserError
from gateway.db.connection import Connection


class Head(NamedTuple):
    number: int
    mac: bytes

    def __str__(self) -> str:
        return f"{self.number}:{self.mac.hex()}"

    @classmethod
    def parse(cls, text: str) -> "Head":
        found = re.fullmatch(r"([0-9]{1,18}):([0-9a-fA-F]{64})", text.strip())
        if not found:
            raise UserError("A head is a number, a colon and 64 hexadecimal digits, as `gateway verify` prints it.")
        return cls(int(found[1]), bytes.fromhex(found[2]))

    def is_followed_by(self, link: Link, key: SealKey) -> bool:
        return link.number == self.number + 1 and key.has_signed(link.mac, "link", self.mac, link.number, *link.entry)


class Adoption(msgspec.Struct):
    """How far the rows from before the seal have been taken in."""

    runs: list[int]  # gateways without the key, which must stop first
    line: tuple[str, int] | None = ("", 0)  # a file's id, and a number in it. None after the last
    request: int = BEFORE_ALL
    event: int = BEFORE_ALL


class State(msgspec.Struct):
    began_at: str
    base: str  # the head that the first link follows
    head: str
    adoption: Adoption | None


class WrongKey(UserError):
    def __init__(self) -> None:
        super().__init__(
            "The log was sealed with another key, or its table `seal` was changed. This key can neither verify it nor"
            " write to it. `gateway reseal` changes the key."
        )


class Chain:
    """As of one transaction or snapshot. Changing it takes `SealTables.writing`."""

    def __init__(self, tables: SealTables, key: SealKey, state: State) -> None:
        self.state = state
        self.tables = tables
        self.key = key

    @classmethod
    def load(cls, tables: SealTables, key: SealKey) -> "Chain | None":
        """None where the log is not sealed."""
        stored = tables.state()
        if stored is None:
            return None
        state, mac = stored
        if not key.has_signed(mac, "state", state):
            raise WrongKey
        return cls(tables, key, msgspec.json.decode(state, type=State))

    @classmethod
    def require(cls, tables: SealTables, key: SealKey) -> "Chain":
        if chain := cls.load(tables, key):
            return chain
        raise UserError("The log has no seal. Either no gateway has started with `audit.seal_key`, or it was removed.")

    @classmethod
    def begin(cls, tables: SealTables, key: SealKey) -> "Chain":
        began_at = timestamp()
        base = str(Head(0, key.sign("base", began_at)))
        chain = cls(tables, key, State(began_at, base, base, Adoption(tables.db.living_runs())))
        chain.save()
        return chain

    @property
    def base(self) -> Head:
        return Head.parse(self.state.base)

    @property
    def head(self) -> Head:
        return Head.parse(self.state.head)

    def append(self, entries: Iterable[Entry]) -> None:
        number, mac = self.head
        links = []
        for entry in entries:
            number += 1
            mac = self.key.sign("link", mac, number, *entry)
            links.append(Link(number, entry, mac))
        self.tables.add_links(links)
        self.state.head = str(Head(number, mac))
        self.save()

    def append_event(self, id: int, event: EventRow) -> None:
        self.append([Entry("event", id, event.name, 0, event.digest)])

    def save(self) -> None:
        state = msgspec.json.encode(self.state).decode()
        self.tables.put_state(state, self.key.sign("state", state))


def chain_if_sealed(db: Connection, secret: str | None) -> Chain | None:
    """For whoever is about to write. Raises `UserError` where the log is sealed, and this is not its key."""
    if secret:
        return Chain.load(SealTables(db), SealKey(secret))
    if is_sealed(db):
        raise KeyNeeded
    return None
