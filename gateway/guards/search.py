"""Searches a whole request, while other requests go on, and nothing that has been searched before."""

from collections.abc import Sequence
from itertools import compress, count, repeat
from operator import is_
from typing import Any

from gateway.audit.body import Body, Digest
from gateway.core.call import Call
from gateway.core.jsonio import Json, loads
from gateway.core.pacing import Pacer, in_thread
from gateway.guards.fields import Fragment, fields_of, quick_digests
from gateway.guards.scanner import NOTHING, Hits, Scanner


class Search:
    """One request's. The digests in `logged` are used, so that nothing is hashed twice."""

    def __init__(self, scanner: Scanner, logged: Body) -> None:
        self._scanner = scanner
        self._logged = logged
        self._pacer = Pacer()

    async def through(self, call: Call, is_logged_as_sent: bool) -> tuple[list[Hits], Hits]:
        """What each message holds, and what all else does, both in the inner form and as it came."""
        conversation = call.operation.conversation(call.body)
        in_messages = await self._each(conversation, self._logged.messages if is_logged_as_sent else ())
        sent, headers = (call.original.body, call.original.headers) if call.original else ({}, {})
        translated = {name: value for name, value in call.body.items() if name not in sent or value is not sent[name]}
        elsewhere = await self._fields(sent, self._logged.fields if is_logged_as_sent else {}, conversation)
        if translated:
            elsewhere |= await self._fields(translated, {}, conversation)
        if headers:
            elsewhere |= await self._one(Fragment.of(dict(headers)))
        if call.upload:
            elsewhere |= await self._one(Fragment(call.upload, None, None))
        return in_messages, elsewhere

    async def through_record(self) -> tuple[dict[Digest, Hits], Hits]:
        """What the pieces hold that hold anything, and what the rest does. The request need not be valid."""
        logged = self._logged
        digests = [*logged.pieces, *quick_digests([logged.rest])]
        found: list[Any] = self._scanner.recall_recent(digests)
        for place in list(compress(count(), map(is_, found, repeat(None)))):
            encoded = logged.pieces.get(digests[place], logged.rest)
            found[place] = await self._one(Fragment(loads(encoded), digests[place], len(encoded)))
        return dict(compress(zip(logged.pieces, found, strict=False), found)), found[-1]

    async def _fields(self, body: Json, digests: dict[str, Digest | list[Digest]], searched: list[Any]) -> Hits:
        found = NOTHING
        for name, fragments in fields_of(body):
            if fragments is not searched:
                known = digests.get(name, []) if name else []
                found = found.union(*await self._each(fragments, known if isinstance(known, list) else [known]))
        return found

    async def _each(self, values: list[Any], digests: Sequence[Digest]) -> list[Hits]:
        if len(digests) != len(values):
            return [await self._one(Fragment.of(value)) for value in values]
        found: list[Any] = self._scanner.recall_recent(digests)
        for place in list(compress(count(), map(is_, found, repeat(None)))):  # those that are not remembered
            found[place] = await self._one(self._fragment(values[place], digests[place]))
        return found

    def _fragment(self, value: object, digest: Digest) -> Fragment:
        return Fragment(value, digest, len(self._logged.pieces[digest]))

    async def _one(self, fragment: Fragment) -> Hits:
        scanner = self._scanner
        await self._pacer.yield_if_due()
        if fragment.size is not None and fragment.size <= scanner.quick_bytes:
            return scanner.scan(fragment)
        if (known := scanner.recall(fragment.digest)) is not None:
            return known
        # Step by step, so that large requests take turns, and one that is cancelled stops.
        found, steps = NOTHING, scanner.steps(fragment.value)
        while (hits := await in_thread(next, steps, None)) is not None:
            found |= hits
        return scanner.remember(fragment.digest, found)
