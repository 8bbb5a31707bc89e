"""What a record may not hold: the third parties' credentials in its request, and whatever its guards match."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from gateway.audit.body import Body
from gateway.audit.credentials import Credentials
from gateway.audit.record import Record
from gateway.core.jsonio import Json, dumps, loads_or_none
from gateway.core.pacing import in_thread_by_size

T = TypeVar("T")

_QUICKLY_REDACTED_BYTES = 2**16


class Masker(Protocol):
    """Keeps what a guard matches out of one request's record. What it has masked once, it masks wherever it is."""

    quick_bytes: int  # a value of up to this size takes only milliseconds

    async def mask_body(self, body: Body) -> Body:
        """The same object where there is nothing to mask."""

    def mask(self, value: T) -> T: ...


MaskerFor = Callable[[Record], Masker | None]


class Masks(Struct, frozen=True):
    credentials: Credentials | None = None
    masker: Masker | None = None

    def apply(self, value: T) -> T:
        """What the log may keep of a reply, an error, or a name that a client chose."""
        if value and self.credentials:
            value = self.credentials.remove_from(value)
        return self.masker.mask(value) if value and self.masker else value

    async def apply_to_json(self, encoded: bytes | bytearray) -> tuple[Any, bool]:
        """For JSON of any size, while other requests go on. It also says whether that changed anything."""
        return await in_thread_by_size(len(encoded), self._quick_bytes, self._apply_to_json, encoded)

    async def apply_to_reply(self, encoded: bytes, keep: Callable[[Json, bool], None]) -> None:
        """A cancellation waits until `keep` has the result, since the client may have got the reply as a stream."""
        if len(encoded) <= self._quick_bytes:
            keep(*self._apply_to_json(encoded))
            return
        masking = asyncio.create_task(self.apply_to_json(encoded))
        try:
            await asyncio.shield(masking)
        finally:
            while not masking.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([masking])
            keep(*masking.result())

    @property
    def _quick_bytes(self) -> int:
        return self.masker.quick_bytes if self.masker else _QUICKLY_REDACTED_BYTES

    def _apply_to_json(self, encoded: bytes | bytearray) -> tuple[Any, bool]:
        kept = self.apply(whole := loads_or_none(encoded))
        return kept, kept != whole


NO_MASKS = Masks()


async def mask_request(record: Record, masker: Masker, credentials: Credentials | None) -> None:
    mask_names(record, masker)
    if record.body and credentials:  # the body no longer shows that they are secrets
        await in_thread_by_size(len(dumps(credentials.fields)), masker.quick_bytes, masker.mask, credentials.fields)
    if record.body and (masked := await masker.mask_body(record.body)) is not record.body:
        record.body, record.request_masked = masked, True
    if record.request_masked:
        mask_names(record, masker)  # again, for what only the body gave away


def mask_names(record: Record, masker: Masker) -> None:
    """All of a client's words that have a column of their own, but for `end_user`, by which erasure finds them."""
    mask = masker.mask
    names = [record.model, record.user_agent, record.client_request_id, record.conversation_name]
    record.model, record.user_agent, record.client_request_id, conversation = mask(names)
    if conversation != record.conversation_name:  # masked, it would join conversations that are not one
        record.conversation_name = None
    record.tool_calls = tuple(
        call._replace(name=mask(call.name), call_id=call.call_id and mask(call.call_id)) for call in record.tool_calls
    )
