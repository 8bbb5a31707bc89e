"""What the readers of every store share."""

from gateway.audit.store import Detail, InvalidCursor
from gateway.core.jsonio import Json, loads_or_none


def seq_of(cursor: str) -> int:
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        raise InvalidCursor("a whole number")
    return int(cursor)


def parsed_detail(request: Json, messages: list[Json], attempts: list[Json], findings: list[Json]) -> Detail:
    for message in messages:
        message["json"] = loads_or_none(message["json"])
    return Detail(request, messages, loads_or_none(request["response_json"] or "null"), attempts, findings)
