"""Each request's figures with its cost worked out again. The log is not changed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from gateway.audit.reading.filters import Filters, matching
from gateway.audit.reading.usage import NO_TOTALS, columns_of, numbers_to, selection_of, tables_for, totals_for
from gateway.core.counts import Counts
from gateway.core.jsonio import Json
from gateway.db.connection import Connection, batches

_REQUESTS_AT_ONCE = 2000
_ATTEMPTS = """
    SELECT seq, model, attempt.upstream, attempt.upstream_model, attempt.started_at, attempt.cost, private, billed,
        attempt.prompt_tokens
    FROM attempt JOIN request ON seq = attempt.request WHERE seq IN :seqs AND request.outcome <> 'running'
    ORDER BY seq, number
"""
_decode = msgspec.json.Decoder(list[Counts]).decode


class Billed(NamedTuple):
    """One attempt."""

    model: str  # that the client asked for
    upstream: str
    upstream_model: str
    started_at: str
    cost: float | None  # as logged
    calls: list[Counts]
    has_all_counts: bool  # otherwise it is from before they were kept, and has only its totals of tokens


def repriced(
    db: Connection, filters: Filters, by: Sequence[str], price: Callable[[Billed], float | None]
) -> Iterator[Json]:
    """A row of totals for each request, and one with the cost of each of its attempts."""
    totals, groups = selection_of(totals_for(by)), numbers_to(len(by) + 1)
    query = f"SELECT seq, {columns_of(by)}, {totals} FROM {tables_for(by)} WHERE seq IN :seqs GROUP BY {groups}"
    for seqs in batches(matching(db, filters), _REQUESTS_AT_ONCE):
        attempts = defaultdict(list)
        for attempt in db.objects(_ATTEMPTS, seqs=seqs):
            attempts[attempt["seq"]].append(attempt)
        for row in db.objects(query, seqs=seqs):
            costs = [(each, price(each), is_private) for each, is_private in _billed(row, attempts[row["seq"]])]
            if costs:
                _, last_cost, is_private = costs[-1]
                row |= {"cost": None, "without_cost": int(last_cost is None and not is_private)}
            yield row
            for billed, cost, _ in costs:
                if cost is not None:
                    names = {"upstream": billed.upstream, "upstream_model": billed.upstream_model}
                    yield row | NO_TOTALS | names | {"cost": cost, "calls": 0}


def _billed(request: Json, attempts: list[Json]) -> Iterator[tuple[Billed, bool]]:
    """Those that used anything, and whether each was private."""
    for attempt in attempts:
        attempt["calls"] = attempt["billed"] and _decode(attempt["billed"])
    if attempts and not any(each["calls"] for each in attempts):
        _share_out(request, attempts)
    for each in attempts:
        if each["calls"]:
            facts = (each[name] for name in ("model", "upstream", "upstream_model", "started_at", "cost"))
            yield Billed._make((*facts, each["calls"], bool(each["billed"]))), each["private"]


def _share_out(request: Json, attempts: list[Json]) -> None:
    """An older request has the tokens of its last attempt that had any. Those before have only their prompts'."""
    used = [each for each in attempts if each["prompt_tokens"] is not None]
    if not used and (request["prompt_tokens"] or request["cost"]):  # the first release kept nothing for an attempt
        used = [attempts[-1]]
        used[0]["cost"] = request["cost"]
    for each in used[:-1]:
        each["calls"] = [Counts(each["prompt_tokens"])]
    if used:
        used[-1]["calls"] = [Counts(request["prompt_tokens"], request["completion_tokens"], request["cached_tokens"])]
