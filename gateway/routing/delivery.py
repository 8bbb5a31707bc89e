"""Passes an attempt's chunks to the client. The first are the commit point: no other answer can take their place."""

from collections.abc import Awaitable
from typing import Protocol

from gateway.audit.recorder import Recorder
from gateway.core.chunks import Chunk
from gateway.core.jsonio import Json
from gateway.routing.lease import Lease
from gateway.routing.resuming.joint import Joint


class Client(Protocol):
    """Where an answer goes."""

    def set_origin(self, upstream: str, dropped: list[str], is_resumed: bool = False) -> None: ...

    async def send(self, chunks: list[Chunk]) -> None: ...

    def send_at_once(self, chunks: list[Chunk]) -> bool: ...

    def forget_unshown(self, said: Json) -> Json | None: ...


class Delivery:
    __slots__ = ("_client", "_dropped", "_joint", "_lease", "_recorder", "is_committed")

    def __init__(
        self, client: Client, lease: Lease, joint: Joint | None, recorder: Recorder, dropped: list[str]
    ) -> None:
        self.is_committed = False
        self._client = client
        self._lease = lease
        self._joint = joint
        self._recorder = recorder
        self._dropped = dropped

    def send(self, chunks: list[Chunk]) -> Awaitable[None]:
        if self._joint:
            chunks = self._joint.join(chunks)
        if chunks and not self.is_committed:
            self.commit()
        return self._client.send(chunks)

    def send_at_once(self, chunks: list[Chunk]) -> bool:
        return self.is_committed and self._joint is None and self._client.send_at_once(chunks)

    def commit(self) -> None:
        if self.is_committed:
            return
        self.is_committed = True
        self._client.set_origin(self._lease.candidate.upstream.name, self._dropped, is_resumed=bool(self._joint))
        self._lease.note_answer(is_whole=False)
        if not self._joint:
            self._recorder.note_first_token()

    def name_origin(self) -> None:
        """For a reply that is not a stream, or an error: say which upstream was asked, and what it was not sent."""
        if not (self.is_committed or self._joint):
            self._client.set_origin(self._lease.candidate.upstream.name, self._dropped)
