"""Applies the file's guards to a request."""

from collections.abc import Iterator, Sequence

from gateway.audit.body import Body
from gateway.audit.record import Finding
from gateway.audit.recorder import Recorder
from gateway.config.schema import Guard, Key
from gateway.core.call import Call
from gateway.core.encoded_messages import EncodedMessages, snapshots_of
from gateway.core.errors import ApiError
from gateway.core.jsonio import dumps
from gateway.guards.fields import quick_digests
from gateway.guards.masking import GuardMasker
from gateway.guards.scanner import Hits, Scanner
from gateway.guards.search import Search
from gateway.guards.verdict import Hit, guards_for, masked_by, strictest

MAX_POSITIONS = 20  # for each guard and detector, so that no flood of one finding crowds out another


class Inspector:
    def __init__(self, guards: tuple[Guard, ...]) -> None:
        self.guards = guards
        self._scanner = Scanner(guards)

    def masker_for(self, key: str | None, team: str | None) -> GuardMasker | None:
        hits = frozenset().union(*map(masked_by, guards_for(self.guards, key, team)))
        return GuardMasker(self._scanner, hits) if hits else None

    async def apply(self, call: Call, key: Key | None, recorder: Recorder) -> None:
        """Note the findings, then mark the call as private or raise `ApiError`, where a guard says so."""
        guards = guards_for(self.guards, key.name if key else None, key.team if key else None)
        if not guards:
            return
        record = recorder.record
        search = Search(self._scanner, record.body or _digests_of(call))
        in_messages, elsewhere = await search.through(call, is_logged_as_sent=not record.request_masked)
        inherited = record.findings  # from the stored responses that the request goes on from
        elsewhere |= {Hit(finding.guard, finding.detector) for finding in inherited}
        if not elsewhere and not any(in_messages):
            return
        findings = list(_findings(guards, in_messages, elsewhere))
        renewed = {finding._replace(position=None) for finding in findings}
        recorder.note_findings([*findings, *(finding for finding in inherited if finding not in renewed)])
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
