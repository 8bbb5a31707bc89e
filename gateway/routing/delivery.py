"""Passes an attempt's chunks to the client. The first are the commit point: no other upstream can take over then."""

from collections.abc import Awaitable
from typing import Protocol

from gateway.audit.recorder import Recorder
from gateway.core.chunks import Chunk
from gateway.routing.lease import Lease


class Client(Protocol):
    """Where an answer goes."""

    def set_origin(self, upstream: str, dropped: list[str]) -> None: ...

    async def send(self, chunks: list[Chunk]) -> None: ...


class Delivery:
    __slots__ = ("_client", "_dropped", "_lease", "_recorder", "is_committed")

    def __init__(self, client: Client, lease: Lease, recorder: Recorder, dropped: list[str]) -> None:
        self.is_committed = False
        self._client = client
        self._lease = lease
        self._recorder = recorder
        self._dropped = dropped

    def send(self, chunks: list[Chunk]) -> Awaitable[None]:
        if not self.is_committed:
            self.name_origin()
            self.commit()
        return self._client.send(chunks)

    def name_origin(self) -> None:
        """Tell the client which upstream was asked and what it was not sent, unless that has been said."""
        if not self.is_committed:
            self._client.set_origin(self._lease.candidate.upstream.name, self._dropped)

    def commit(self) -> None:
        if not self.is_committed:
            self.is_committed = True
            self._recorder.note_first_token()
            self._lease.note_answer(is_whole=False)
