"""Applies the file's guards to a request."""

from collections.abc import Iterator, Sequence
from itertools import compress, count, repeat
from operator import is_
from typing import Any

from gateway.audit.body import Body, Digest
from gateway.audit.record import Finding
from gateway.audit.recorder import Recorder
from gateway.config.schema import Guard, Key
from gateway.core.call import Call
from gateway.core.encoded_messages import EncodedMessages, snapshots_of
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps
from gateway.core.pacing import Pacer, in_thread
from gateway.guards.fields import Fragment, fields_of, quick_digests
from gateway.guards.scanner import NOTHING, Hits, Scanner
from gateway.guards.verdict import Hit, guards_for, strictest

MAX_POSITIONS = 20  # for each guard and detector, so that no flood of one finding crowds out another


class Inspector:
    def __init__(self, guards: tuple[Guard, ...]) -> None:
        self.guards = guards
        self._scanner = Scanner(guards)

    async def apply(self, call: Call, key: Key | None, recorder: Recorder) -> None:
        """Note the findings, then mark the call as private or raise `ApiError`, where a guard says so."""
        guards = guards_for(self.guards, key.name if key else None, key.team if key else None)
        if not guards:
            return
        in_messages, elsewhere = await _Search(self._scanner, recorder.record.body or _digests_of(call)).through(call)
        if not elsewhere and not any(in_messages):
            return
        findings = list(_findings(guards, in_messages, elsewhere))
        recorder.note_findings(findings)
        names = {finding.guard for finding in findings}
        if guard := strictest([guard for guard in guards if guard.name in names]):
            if guard.action == "block":
                raise _refusal(guard, findings)
            call.kept_private_by = guard.name


def _digests_of(call: Call) -> Body:
    """For a record that keeps no content. As with one that does, the upstream's request reuses the encodings."""
    body, conversation = Body(None, ()), call.operation.conversation(call.body)
    encodings = list(map(dumps, conversation))
    body.messages = quick_digests(encodings)
    body.pieces = dict(zip(body.messages, encodings, strict=True))
    if len(conversation) > 1 and conversation is call.body.get("messages"):
        call.encoded_messages = EncodedMessages(snapshots_of(conversation), encodings)
    return body


class _Search:
    """One request's. The digests in `logged` are used, so that nothing is hashed twice."""

    def __init__(self, scanner: Scanner, logged: Body) -> None:
        self._scanner = scanner
        self._logged = logged
        self._pacer = Pacer()

    async def through(self, call: Call) -> tuple[list[Hits], Hits]:
        """What each message holds, and what all else does, both in the inner form and as it came."""
        conversation = call.operation.conversation(call.body)
        in_messages = await self._each(conversation, self._logged.messages)
        sent, headers = (call.original.body, call.original.headers) if call.original else ({}, {})
        translated = {name: value for name, value in call.body.items() if name not in sent or value is not sent[name]}
        elsewhere = await self._fields(sent, self._logged.fields, conversation)
        if translated:
            elsewhere |= await self._fields(translated, {}, conversation)
        if headers:
            elsewhere |= await self._one(Fragment.of(dict(headers)))
        if call.upload:
            elsewhere |= await self._one(Fragment(call.upload, None, None))
        return in_messages, elsewhere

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


def _findings(guards: list[Guard], in_messages: list[Hits], elsewhere: Hits) -> Iterator[Finding]:
    positions: dict[Hit, list[int]] = {hit: [] for hit in elsewhere}
    for position, hits in enumerate(in_messages):
        for hit in hits:
            positions.setdefault(hit, []).append(position)
    for guard in guards:
        for hit in sorted(hit for hit in positions if hit.guard == guard.name):
            # `elsewhere` includes the messages as they came, so it is news only where no message has the same.
            places: Sequence[int | None] = positions[hit][:MAX_POSITIONS] or (None,)
            yield from (Finding(guard.name, hit.detector, guard.action, place) for place in places)


def _refusal(guard: Guard, findings: list[Finding]) -> ApiError:
    """It quotes nothing of the request, since any part could be what the guard found."""
    first = next(finding for finding in findings if finding.guard == guard.name)
    where = "outside the messages" if first.position is None else f"in message {first.position}, counting from 0"
    message = f"The guard '{guard.name}' blocked this request: its `{first.detector}` detector matched {where}"
    return ApiError(403, message, "blocked_by_guard")
