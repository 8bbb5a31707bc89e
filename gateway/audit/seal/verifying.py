"""Checks a whole log against its seal, as of one moment, a batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gateway.audit.seal.chain import Chain, Head
from gateway.audit.seal.files import announced_files, file_problem, stored_files
from gateway.audit.seal.format import SealKey
from gateway.audit.seal.judging import content_problem, judge, latest
from gateway.audit.seal.sealing import is_authentic
from gateway.audit.seal.tables import BEFORE_ALL, ContentReader, Entry, SealTables, Table

_BATCH_ROWS = 500
_BATCH_LINKS = 5000


@dataclass
class Tally:
    requests: int = 0  # that are sealed
    events: int = 0
    files: int = 0
    unsealed: int = 0  # rows that are authentic, and still running or waiting for their link
    earlier: int = 0  # requests from before the seal
    corrected: int = 0
    erased: int = 0
    pruned: int = 0
    deleted: int = 0  # of those that the chain still names


class Verification:
    """Use it within a snapshot."""

    def __init__(self, tables: SealTables, key: SealKey) -> None:
        self.chain = Chain.require(tables, key)
        self.tally = Tally()
        self._tables = tables
        self._key = key

    def size(self) -> int:
        """What the progress adds up to."""
        return self._tables.count("request") + self._tables.count("event")

    def problems(self, noted: Head | None, on_progress: Callable[[int], None]) -> Iterator[str]:
        """A sentence for each. They quote what the database holds, which may be any text."""
        yield from self._of_chain(noted)
        if self.chain.state.adoption:
            yield (
                "The rows from before the seal are not all sealed yet. A gateway with the key does that, once every"
                " gateway without it has stopped."
            )
            return
        yield from self._of_requests(on_progress)
        yield from self._of_events(on_progress)
        yield from self._of_files()

    def _of_chain(self, noted: Head | None) -> Iterator[str]:
        base, head = self.chain.base, self.chain.head
        previous, after, has_noted = base, BEFORE_ALL, noted == base
        while links := self._tables.links(after, _BATCH_LINKS):
            for link in links:
                if not base.number < link.number <= head.number:
                    yield f"Link {link.number} of the chain, for {link.entry.name}, was added."
                    continue
                if link.number > previous.number + 1:
                    yield _removed_links(previous.number + 1, link.number - 1)
                elif not previous.is_followed_by(link, self._key):
                    yield f"Link {link.number} of the chain, for {link.entry.name}, was changed or moved."
                previous = Head(link.number, link.mac)
                has_noted |= previous == noted
            after = links[-1].number
        if previous.number < head.number:
            yield _removed_links(previous.number + 1, head.number)
        elif previous != head:
            yield "The chain does not end where the seal says: it was replaced."
        if noted and noted.number < base.number:
            yield f"The head {noted} cannot be checked: retention has deleted the chain up to link {base.number}."
        elif noted and not has_noted:
            yield f"The head {noted} is not part of the chain: the end was cut off, or the log was sealed anew."

    def _of_requests(self, on_progress: Callable[[int], None]) -> Iterator[str]:
        reader = ContentReader(self._tables.db)
        for seqs in self._batches("request"):
            history = self._tables.history("request", seqs)
            requests, contents = self._tables.requests(seqs), reader.read(seqs)
            for request in requests:
                entries = history.pop(request.seq)
                verdict = judge(self._key, request, entries)
                if problem := verdict.problem or content_problem(request, verdict, contents[request.seq], entries):
                    yield f"The request {request.id} {problem}."
                else:
                    self._count_request(entries, verdict.is_waiting)
            for entries in filter(None, history.values()):
                if latest(entries, "deleted"):
                    self.tally.deleted += 1
                else:
                    yield f"The request {entries[0].name} was removed, or moved from its place."
            on_progress(len(requests))

    def _count_request(self, entries: list[Entry], is_waiting: bool) -> None:
        tally, kinds = self.tally, [entry.kind for entry in entries]
        if is_waiting:
            tally.unsealed += 1
        else:
            tally.requests += 1
        tally.earlier += any(entry.kind == "request" and entry.version == 0 for entry in entries)
        tally.corrected += kinds.count("request") > 1
        tally.erased += "erased" in kinds
        tally.pruned += "pruned" in kinds

    def _of_events(self, on_progress: Callable[[int], None]) -> Iterator[str]:
        for ids in self._batches("event"):
            history = self._tables.history("event", ids)
            events = self._tables.events(ids)
            for event in events:
                sealed = latest(history.pop(event.id), "event")
                if sealed and sealed.digest == event.row.digest:
                    self.tally.events += 1
                elif sealed:
                    yield f"The event {sealed.name} was changed, or moved from its place."
                elif is_authentic(self._tables, self._key, event):
                    self.tally.unsealed += 1
                else:
                    yield f"The event {event.row.name} was added without the key, or changed before it was sealed."
            for entries in filter(None, history.values()):
                yield f"The event {entries[-1].name} was removed, or moved from its place."
            on_progress(len(events))

    def _of_files(self) -> Iterator[str]:
        db = self._tables.db
        announced = announced_files(db)
        for id, stored in stored_files(db).items():
            if problem := file_problem(db, self._key, id, stored, announced.pop(id, None)):
                yield f"The file {id} {problem}."
            else:
                self.tally.files += 1
        for id in announced:
            yield f"The file {id} was removed."

    def _batches(self, table: Table) -> Iterator[list[int]]:
        """The numbers of the rows that are there, and of those that the chain says should be."""
        tables, after = self._tables, BEFORE_ALL
        yield [BEFORE_ALL]
        while numbers := {*tables.numbers(table, after, _BATCH_ROWS), *tables.targets(table, after, _BATCH_ROWS)}:
            batch = sorted(numbers)[:_BATCH_ROWS]
            yield batch
            after = batch[-1]


def _removed_links(first: int, last: int) -> str:
    if first == last:
        return f"Link {first} of the chain was removed."
    return f"Links {first} to {last} of the chain were removed."
