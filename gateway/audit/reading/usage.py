"""Totals of requests, tokens and cost."""

from gateway.audit.reading.filters import FAILURES, GROUPS, PERIODS, Filters, condition
from gateway.core.jsonio import Json
from gateway.db.connection import Connection

TOTALS = {
    "requests": "count(*)",
    "ok": "count(*) FILTER (WHERE outcome = 'ok')",
    # Testing for 'ok' first spares nearly every row the longer test.
    "rejected": "count(*) FILTER (WHERE outcome <> 'ok' AND outcome = 'rejected')",
    "failed": f"count(*) FILTER (WHERE outcome <> 'ok' AND outcome IN {FAILURES})",
    "prompt_tokens": "coalesce(sum(prompt_tokens), 0)",
    "completion_tokens": "coalesce(sum(completion_tokens), 0)",
    "cached_tokens": "coalesce(sum(cached_tokens), 0)",
    "cost": "sum(cost)",
    "without_cost": "count(*) - count(cost)",
}
SELECT_TOTALS = ", ".join(f"{sql} AS {name}" for name, sql in TOTALS.items())


def totals(db: Connection, filters: Filters, *by: str) -> list[Json]:
    """TOTALS for each combination of values of `by`, which are among GROUPS, under those names.

    Rows are in the order of their values, but the last of `by` goes costliest first unless it is a period.
    """
    columns = ", ".join(f'{GROUPS[name]} AS "{name}"' for name in by)
    numbers = ", ".join(str(number) for number in range(1, len(by) + 1))
    with db.snapshot():
        where, values = condition(db, filters)
        groups = db.objects(
            f"SELECT {columns}, {SELECT_TOTALS} FROM request WHERE {where} GROUP BY {numbers}", **values
        )

    def order(group: Json) -> list[object]:
        *outer, last = ((group[name] is not None, group[name]) for name in by)
        costliest = (group["cost"] is None, -(group["cost"] or 0), -group["requests"])
        return [*outer, last] if by[-1] in PERIODS else [*outer, costliest, last]

    return sorted(map(with_rounded_cost, groups), key=order)


def with_rounded_cost(totals: Json) -> Json:
    """The last digits of a sum depend on its order."""
    return totals | {"cost": totals["cost"] and round(totals["cost"], 12)}
