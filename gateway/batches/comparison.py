"""Compares a replay's answers with their originals'."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any, NamedTuple

from gateway.batches.store import Batch
from gateway.core.call import text_of
from gateway.core.jsonio import Json, loads_or_none
from gateway.db.connection import Connection, batches

_PAIRS_PER_READ = 50
_ANSWERED = """
    SELECT custom_id, request_id FROM file_line WHERE file IN (:output, :errors) AND request_id IS NOT NULL
    ORDER BY number
"""
_SIDES = """
    SELECT seq, id, key_name, team, end_user, started_at, model, outcome, error, prompt_tokens, completion_tokens, cost,
        (SELECT attempt.duration_ms FROM attempt WHERE attempt.request = seq ORDER BY number DESC LIMIT 1) AS ms,
        (SELECT json FROM reply WHERE reply.request = seq) AS reply,
        (SELECT strpos(rest, '"json_object"') + strpos(rest, '"json_schema"') FROM body WHERE body.request = seq)
            AS asks_for_json
    FROM request WHERE id IN :ids
"""
# Words, and for scripts without spaces each character.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+")


class ToolCall(NamedTuple):
    name: str
    arguments: Any  # parsed, where they are JSON


class Side(NamedTuple):
    row: Json  # its figures. `ms` is the time at the upstream that answered, and so leaves out the queue
    text: str | None  # None without a reply in the log
    calls: list[ToolCall]

    @property
    def is_ok(self) -> bool:
        return bool(self.row["outcome"] == "ok")


class Verdict(NamedTuple):
    """Each is None where the question does not arise, as when a side has no answer."""

    valid_json: tuple[bool, bool] | None  # where JSON was asked for, or the original gave it
    same_tools: bool | None  # where either called one
    same_arguments: bool | None
    shared_words: float | None  # from 0 to 1
    difference: float  # for ordering


class Pair(NamedTuple):
    original: Side
    replay: Side
    verdict: Verdict

    def without_content(self) -> "Pair":
        return Pair(Side(self.original.row, None, []), Side(self.replay.row, None, []), self.verdict)


class Totals(NamedTuple):
    """Of one side. Time, tokens and cost are of the pairs in which both sides answered, so that they compare."""

    errors: int
    median_ms: float | None
    p95_ms: float | None
    prompt_tokens: int
    completion_tokens: int
    cost: float | None
    valid_json: int


class Summary(NamedTuple):
    pairs: int
    both_answered: int
    original: Totals
    replay: Totals
    with_json: int
    with_tools: int
    same_tools: int
    same_arguments: int


def pair_ids(db: Connection, batch: Batch) -> list[tuple[str, str]]:
    """Each original's id and its replay's."""
    return [(first, second) for first, second in db.rows(_ANSWERED, output=batch.output_file, errors=batch.error_file)]


def read_pairs(db: Connection, ids: Sequence[tuple[str, str]]) -> Iterator[Pair]:
    """Without those of which retention has deleted a side."""
    for some in batches(ids, _PAIRS_PER_READ):
        with db.snapshot(by_index=True):
            sides = {row["id"]: _side(row) for row in db.objects(_SIDES, ids=[id for pair in some for id in pair])}
        for original, replay in some:
            if original in sides and replay in sides:
                yield Pair(sides[original], sides[replay], _judge(sides[original], sides[replay]))


def summarise(pairs: Sequence[Pair]) -> Summary:
    answered = [pair for pair in pairs if pair.original.is_ok and pair.replay.is_ok]
    verdicts = [pair.verdict for pair in pairs]
    with_json = [verdict.valid_json for verdict in verdicts if verdict.valid_json]

    def totals(place: int) -> Totals:
        rows = [(pair.original, pair.replay)[place].row for pair in answered]
        times = sorted(row["ms"] for row in rows if row["ms"] is not None)
        costs = [row["cost"] for row in rows if row["cost"] is not None]
        return Totals(
            errors=sum(not (pair.original, pair.replay)[place].is_ok for pair in pairs),
            median_ms=median(times) if times else None,
            p95_ms=times[len(times) * 95 // 100] if times else None,
            prompt_tokens=sum(row["prompt_tokens"] or 0 for row in rows),
            completion_tokens=sum(row["completion_tokens"] or 0 for row in rows),
            cost=sum(costs) if costs else None,
            valid_json=sum(valid[place] for valid in with_json),
        )

    return Summary(
        len(pairs),
        len(answered),
        totals(0),
        totals(1),
        len(with_json),
        with_tools=sum(verdict.same_tools is not None for verdict in verdicts),
        same_tools=sum(bool(verdict.same_tools) for verdict in verdicts),
        same_arguments=sum(bool(verdict.same_arguments) for verdict in verdicts),
    )


def _side(row: Json) -> Side:
    reply = loads_or_none(row.pop("reply") or "null")
    choices = reply.get("choices") if type(reply) is dict else None
    if not (type(choices) is list and choices and type(choices[0]) is dict):
        return Side(row, None, [])
    message = choices[0].get("message") or {"content": choices[0].get("text")}
    called = [call.get("function") or call.get("custom") or {} for call in message.get("tool_calls") or ()]
    if message.get("function_call"):
        called.append(message["function_call"])
    calls = [ToolCall(str(each.get("name")), _arguments(each.get("arguments", each.get("input")))) for each in called]
    return Side(row, text_of(message) or message.get("refusal") or "", calls)


def _arguments(given: Any) -> Any:
    parsed = loads_or_none(given or "{}") if type(given) is str else None
    return given if parsed is None else parsed


def _judge(original: Side, replay: Side) -> Verdict:
    """An error on one side counts for most, then another tool, other arguments, broken JSON, and other words."""
    if not (original.is_ok and replay.is_ok) or original.text is None or replay.text is None:
        return Verdict(None, None, None, None, 16 if original.is_ok != replay.is_ok else 0)
    valid_json = same_tools = same_arguments = None
    if original.calls or replay.calls:  # their order does not count
        same_tools = sorted(call.name for call in original.calls) == sorted(call.name for call in replay.calls)
        same_arguments = same_tools and all(
            original.calls.count(call) == replay.calls.count(call) for call in original.calls
        )
    elif original.row["asks_for_json"] or _is_json(original.text):
        valid_json = _is_json(original.text), _is_json(replay.text)
    shared = _shared_words(original.text, replay.text)
    difference = 8 * (same_tools is False) + 4 * (same_arguments is False) + 1 - (1 if shared is None else shared)
    return Verdict(valid_json, same_tools, same_arguments, shared, difference + 2 * (len(set(valid_json or ())) > 1))


def _is_json(text: str) -> bool:
    return type(loads_or_none(text)) in (dict, list)


def _shared_words(first: str, second: str) -> float | None:
    one, other = (Counter(_WORD.findall(text.casefold())) for text in (first, second))
    total = one.total() + other.total()
    return 2 * (one & other).total() / total if total else None
