"""Gives the requests from before `tool_calls` existed their rows, newest first, beside running gateways."""

import math
import time
from collections.abc import Sequence

from gateway.audit.reading.tools import backlog
from gateway.audit.seal.chain import Chain, chain_if_sealed
from gateway.audit.seal.format import Content, digest_of
from gateway.audit.seal.judging import content_problem, judge, stored_facts
from gateway.audit.seal.tables import ContentReader, Entry
from gateway.audit.tool_calls import ToolCall, calls_in
from gateway.core.jsonio import loads_or_none
from gateway.db.connection import Connection

_BATCH_ROWS = 500
_NEWEST = "SELECT request FROM reply WHERE request <= :last ORDER BY request DESC LIMIT :limit"
_LACKING = """
    FROM reply WHERE request IN :seqs AND NOT EXISTS (SELECT 1 FROM tool_call WHERE tool_call.request = reply.request)
"""
_MAY_HAVE_CALLS = """(strpos(json, '"tool_calls"') > 0 OR strpos(json, '"function_call"') > 0
    OR strpos(json, '"executed_tools"') > 0)"""


def catch_up(db: Connection, seal_key: str | None, seconds: float = math.inf) -> bool:
    """False where the time ran out first. Raises `UserError` where the log is sealed, and this is not its key."""
    deadline = time.monotonic() + seconds
    while (last := backlog(db)) is not None:
        if time.monotonic() > deadline:
            return False
        seqs = db.numbers(_NEWEST, last=last, limit=_BATCH_ROWS)
        add_rows(db, seal_key, seqs)
        with db.transaction("seal"):
            if len(seqs) == _BATCH_ROWS:
                db.execute("UPDATE tool_call_backlog SET seq = least(seq, :last)", last=seqs[0] - 1)
            else:
                db.execute("DELETE FROM tool_call_backlog")
    return True


def add_rows(db: Connection, seal_key: str | None, seqs: Sequence[int]) -> None:
    """Outside a transaction. Whoever deletes replies calls it first, so that the names stay."""
    last = backlog(db) or 0
    if not (seqs := [seq for seq in seqs if seq <= last]):
        return
    with db.snapshot(by_index=True):
        replies = db.rows(f"SELECT request, json {_LACKING} AND {_MAY_HAVE_CALLS}", seqs=seqs)
        found = {seq: calls for seq, text in replies if (calls := _calls_in_text(text))}
        contents = ContentReader(db).read(list(found)) if found and seal_key else {}
    if not found:
        return
    with db.transaction("seal"):
        chain = chain_if_sealed(db, seal_key)
        seqs = db.numbers(f"SELECT request {_LACKING}", seqs=list(found))  # another gateway may have been quicker
        authentic = _authentic(chain, seqs, contents) if chain else []
        db.insert("tool_call", [(seq, number, *call) for seq in seqs for number, call in enumerate(found[seq], 1)])
        if chain and authentic:
            chain.append(
                Entry("tool_calls", request.seq, request.id, 0, digest_of(stored_facts(request).tool_calls))
                for request in chain.tables.requests(authentic)
            )


def _calls_in_text(text: str) -> tuple[ToolCall, ...]:
    reply = loads_or_none(text)
    return calls_in(reply) if type(reply) is dict else ()


def _authentic(chain: Chain, seqs: list[int], contents: dict[int, Content]) -> list[int]:
    """The others get no link: one from before the seal is yet to be taken in as it is, and `verify` names the rest."""
    history, authentic = chain.tables.history("request", seqs), []
    for request in chain.tables.requests(seqs):
        verdict = judge(chain.key, request, history[request.seq])
        if not (verdict.problem or content_problem(request, verdict, contents[request.seq], history[request.seq])):
            authentic.append(request.seq)
    return authentic
