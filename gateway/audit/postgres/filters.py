"""Finds the requests that pass a set of filters."""

from typing import Any

from gateway.audit.postgres.session import Session
from gateway.audit.postgres.values import moment, storable
from gateway.audit.record import LABEL_LENGTH
from gateway.audit.search_clue import clue_of, like_pattern
from gateway.audit.store import ANY_FAILURE, FAILURES, Filters

_NAMED = {
    "key": "key_name",
    "team": "team",
    "model": "model",
    "upstream": "upstream",
    "user": "end_user",
    "conversation": "conversation_id",
}
_TESTS = {name: f"{column} = {{0}}" for name, column in _NAMED.items()} | {
    "outcome": f"(outcome = {{0}} OR {{0}} = '{ANY_FAILURE}' AND outcome IN {FAILURES})",
    "tried": "EXISTS (SELECT FROM attempt WHERE attempt.request = seq AND attempt.upstream = {0})",
    "guard": "seq IN (SELECT request FROM finding WHERE guard = {0})",
}
GROUPED_BY = _NAMED | {
    "month": "to_char(started_at AT TIME ZONE 'UTC', 'YYYY-MM')",
    "day": "to_char(started_at AT TIME ZONE 'UTC', 'YYYY-MM-DD')",
    "hour": "to_char(started_at AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:00')",
}
_LARGEST = 2**63 - 1
_FEW_PIECES = 200


class Parameters(list[Any]):
    def add(self, value: Any) -> str:
        """The placeholder for a value."""
        self.append(value)
        return f"${len(self)}"


async def matching(
    session: Session, filters: Filters, limit: int | None = None, before: int | None = None
) -> list[int]:
    """The `seq` of the newest requests that pass the filters, oldest first."""
    parameters = Parameters([_LARGEST if before is None else before, None if limit is None else min(limit, _LARGEST)])
    where = await condition(session, filters, parameters)
    query = f"SELECT ARRAY(SELECT seq FROM request WHERE seq < $1 AND {where} ORDER BY seq DESC LIMIT $2)"
    ((found,),) = await session.fetch(query, *parameters)
    return sorted(found)


async def condition(session: Session, filters: Filters, parameters: Parameters, is_for_few: bool = False) -> str:
    """SQL that holds for a `request` that passes the filters. `is_for_few` spares a search reading every piece."""
    wanted = filters._replace(user=filters.user and filters.user[:LABEL_LENGTH])._asdict()
    conditions = [test.format(parameters.add(storable(wanted[name]))) for name, test in _TESTS.items() if wanted[name]]
    conditions += [f"{_NAMED[name]} IS NULL" for name in filters.without]
    if filters.since:
        conditions.append(f"started_at >= {parameters.add(moment(filters.since))}")
    if filters.until:
        conditions.append(f"started_at < {parameters.add(moment(filters.until))}")
    if filters.text:
        conditions.append(await _has_text(session, filters.text, parameters, is_for_few))
    return " AND ".join(conditions) or "true"


async def _has_text(session: Session, text: str, parameters: Parameters, is_for_few: bool) -> str:
    """Whether the messages or the reply contain `text` in any letter case."""
    choices = "coalesce(without_nul(json::json) -> 'choices', without_nul(json::json))"
    in_reply = f"(SELECT {_mentions(choices, text, parameters)} FROM reply WHERE request = seq)"
    messages = "pieces[first_message:last_message]"
    pieces = None if is_for_few else await _few_pieces_with(session, text)
    if pieces is None:  # common text, which fills a page long before the log has been read
        in_piece = _mentions("without_nul(json::json)", text, parameters)
        in_messages = f"EXISTS (SELECT FROM piece WHERE piece.id = ANY ({messages}) AND {in_piece})"
    else:
        in_messages = f"{messages} && {parameters.add(pieces)}::bigint[]"
    return f"((SELECT {in_messages} FROM body WHERE request = seq) OR {in_reply})"


async def _few_pieces_with(session: Session, text: str) -> list[int] | None:
    """None where there are many."""
    parameters = Parameters()
    in_piece = _mentions("without_nul(json::json)", text, parameters)
    rows = await session.fetch(f"SELECT id FROM piece WHERE {in_piece} LIMIT {_FEW_PIECES}", *parameters)
    return [id for (id,) in rows] if len(rows) < _FEW_PIECES else None


def _mentions(document: str, text: str, parameters: Parameters) -> str:
    """ILIKE on the stored JSON is quick and rules out nearly everything; `mentions` decides about the rest."""
    clue = clue_of(text)
    has_clue = f'json COLLATE "C" ILIKE {parameters.add(like_pattern(clue))}'
    if not clue.isascii():
        has_clue += r" OR strpos(json, E'\\u') > 0"  # a reply, or JSON inside a message, may spell it so
    return f"CASE WHEN {has_clue} THEN mentions({document}, {parameters.add(storable(text).lower())}) END"
