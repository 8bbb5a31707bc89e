"""The files of batches. Sealed events say which there are and how many lines each has, and each line has a tag."""

import socket
from contextlib import suppress
from typing import NamedTuple

from gateway.audit.events import EVENT_ID, add_event_now
from gateway.audit.file_lines import Line, all_lines
from gateway.audit.seal.format import SealKey
from gateway.audit.seal.judging import MALFORMED
from gateway.core.jsonio import loads
from gateway.db.connection import Connection

_STORED = """
    SELECT id, key_name, (SELECT count(DISTINCT number) FROM file_line WHERE file = id AND number > 0)
    FROM batch_file WHERE is_whole AND purpose <> 'replay' ORDER BY id
"""
# An upload that is still arriving is left out: its writer tags it, and a line may lack its last parts.
_NEXT_TO_TAG = "SELECT min(id) FROM batch_file WHERE id > :after AND (is_whole OR purpose <> 'batch')"
_SET_TAG = "ON CONFLICT (file, number, part) DO UPDATE SET tag = excluded.tag"


class Summary(NamedTuple):
    key: str | None
    lines: int


def stored_files(db: Connection) -> dict[str, Summary]:
    return {id: Summary(key, lines) for id, key, lines in db.rows(_STORED)}


def announced_files(db: Connection) -> dict[str, Summary]:
    """Those that the events say are there."""
    files: dict[str, Summary] = {}
    for (text,) in db.rows(f"SELECT detail FROM event WHERE kind = 'file' ORDER BY {db.spell(EVENT_ID)}"):
        with suppress(*MALFORMED):  # `verify` names the event
            detail = loads(text)
            if detail["action"] == "delete":
                files.pop(detail["file"], None)
            else:
                files[detail["file"]] = Summary(detail["key"], detail["lines"])
    return files


def file_problem(db: Connection, key: SealKey, id: str, stored: Summary, announced: Summary | None) -> str | None:
    """The rest of a sentence about the file."""
    if announced is None:
        return "was added without the key"
    if stored.key != announced.key:
        return "was changed: it belongs to another key"
    if stored.lines != announced.lines:
        return f"was changed: its count of lines was {announced.lines}, and is {stored.lines}"
    changed = [line.number for lines in all_lines(db, id) for line in lines if not _is_authentic(line, key)]
    if changed:
        return f"was changed in line {changed[0]}" + (f" and {len(changed) - 1:,} more" if changed[1:] else "")
    return None


def next_file_to_tag(db: Connection, after: str) -> str | None:
    found: str | None = db.value(_NEXT_TO_TAG, after=after)
    return found


def tag_as_found(db: Connection, key: SealKey, lines: list[Line]) -> None:
    """Within the transaction that has read them."""
    db.insert("file_line", [line._replace(data=None, tag=line.tag_under(key)) for line in lines], _SET_TAG)


def announce_as_found(db: Connection) -> None:
    """Within a transaction. Events outlast a seal, so otherwise `reseal --force` could not accept a file's loss."""
    stored, announced = stored_files(db), announced_files(db)
    gone = [{"action": "delete", "file": id, "key": announced[id].key} for id in announced if id not in stored]
    found = [{"action": "found", "file": id} | it._asdict() for id, it in stored.items() if it != announced.get(id)]
    for detail in (*gone, *found):
        add_event_now(db, socket.gethostname(), None, "file", detail)  # it is adopted with the other events


def _is_authentic(line: Line, key: SealKey) -> bool:
    try:
        return line.is_signed_by(key)
    except MALFORMED:
        return False
