"""Switching the seal on: the rows that are there already are taken as they are found, once."""

import logging
import os

from gateway.audit.file_lines import next_portion, read_lines
from gateway.audit.seal.chain import Adoption, Chain
from gateway.audit.seal.files import announce_as_found, next_file_to_tag, tag_as_found
from gateway.audit.seal.format import SALT_BYTES, Content, Proof, SealKey, commit_to_content, commit_to_sender
from gateway.audit.seal.judging import MALFORMED, stored_facts
from gateway.audit.seal.tables import BEFORE_ALL, ContentReader, SealTables, StoredRequest
from gateway.core.errors import UserError
from gateway.db.connection import Connection

log = logging.getLogger(__name__)

_BATCH_ROWS = 500


def begin_if_unsealed(db: Connection, secret: str) -> None:
    """For a gateway that starts, before it has a run. Raises `UserError` where the key is not the log's."""
    tables, key = SealTables(db), SealKey(secret)
    if Chain.load(tables, key):
        return
    with tables.writing():
        if Chain.load(tables, key):
            return
        if tables.links(BEFORE_ALL, 1):
            raise UserError(
                "The log has a chain, but its table `seal` was emptied. docs/reference/seal.md says how to go on."
            )
        tables.remove_seal()
        chain = Chain.begin(tables, key)
    log.warning("The log had no seal. A new one begins at %s, and takes earlier rows as they are", chain.head)


class Adopter:
    def __init__(self, tables: SealTables, key: SealKey) -> None:
        self._tables = tables
        self._key = key
        self._contents = ContentReader(tables.db)

    def step(self, adoption: Adoption) -> bool:
        """Tag some more rows. False while a gateway without the key may still be writing."""
        if set(adoption.runs) & set(self._tables.db.living_runs()):
            return False
        if adoption.line:
            self._adopt_lines(adoption.line)
        elif seqs := self._tables.numbers("request", adoption.request, _BATCH_ROWS):
            self._adopt_requests(seqs)
        else:
            self._adopt_events()
        return True

    def _adopt_requests(self, seqs: list[int]) -> None:
        """Content can be large, so it is read before the lock is taken."""
        tables = self._tables
        requests = self._without_proof(seqs)
        contents = self._contents.read([request.seq for request in requests])
        proofs = {request.seq: self._proof(request, contents[request.seq]) for request in requests}
        with tables.writing():
            chain = Chain.require(tables, self._key)
            if chain.state.adoption and self._without_proof(seqs) == requests:  # otherwise the next step reads again
                tables.put_proofs({seq: proof for seq, proof in proofs.items() if proof})
                chain.state.adoption.request = max(chain.state.adoption.request, seqs[-1])
                chain.save()

    def _adopt_lines(self, place: tuple[str, int]) -> None:
        """Lines change under a lock of their own, so the progress is saved afterwards."""
        tables, db = self._tables, self._tables.db
        file, after = place
        following: tuple[str, int] | None = None
        with db.transaction("batches"):
            if not self._chain_at(place):
                return
            if numbers := next_portion(db, file, after):
                tag_as_found(db, self._key, read_lines(db, file, numbers))
                following = file, numbers[-1]
            elif next_file := next_file_to_tag(db, file):
                following = next_file, 0
            else:
                announce_as_found(db)
        with tables.writing():
            if (chain := self._chain_at(place)) and chain.state.adoption:
                chain.state.adoption.line = following
                chain.save()

    def _chain_at(self, place: tuple[str, int]) -> Chain | None:
        """None where another gateway has gone on from there."""
        chain = Chain.require(self._tables, self._key)
        return chain if chain.state.adoption and chain.state.adoption.line == place else None

    def _adopt_events(self) -> None:
        tables = self._tables
        with tables.writing():
            chain = Chain.require(tables, self._key)
            if chain.state.adoption is None:
                return
            ids = tables.numbers("event", chain.state.adoption.event, _BATCH_ROWS)
            history = tables.history("event", ids)
            events = [event for event in tables.events(ids) if event.tag is None and not history[event.id]]
            tables.add_event_tags({id: self._key.sign("earlier event", id, row.digest) for id, row, _ in events})
            if len(ids) == _BATCH_ROWS:
                chain.state.adoption.event = ids[-1]
            else:
                chain.state.adoption = None
            chain.save()

    def _without_proof(self, seqs: list[int]) -> list[StoredRequest]:
        return [request for request in self._tables.requests(seqs) if request.proof is None]

    def _proof(self, request: StoredRequest, content: Content) -> Proof | None:
        sender_salt, content_salt = os.urandom(SALT_BYTES), os.urandom(SALT_BYTES)
        try:
            sender = commit_to_sender(sender_salt, request.sender, request.provider_ids)
            committed = commit_to_content(content_salt, request.content_missing, content, request.attempts)
            digest = stored_facts(request).digest(sender, committed)
        except MALFORMED:
            return None  # `verify` names it
        return Proof(sender_salt, content_salt, sender, committed, 0, self._key.sign("request", 0, digest))
