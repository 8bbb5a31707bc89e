"""Files in the log: a row for each, and one for each of its lines."""

import secrets
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from gateway.audit.events import Author, add_event_now
from gateway.audit.file_lines import Line, in_portions, next_portion, read_lines
from gateway.audit.ownership import Owner
from gateway.audit.record import timestamp
from gateway.audit.upkeep.batch_files import batch_using, expire_now
from gateway.config.schema import Audit, Limits
from gateway.core.errors import ApiError
from gateway.db.connection import AMPLE_BYTES, Connection

DAY = 86400
FILE_SECONDS = 30 * DAY
MAX_FILES = 10_000  # of one owner
_MIN_LINE_BYTES = 64  # what a line counts for, since its row takes as much. No request is shorter
_PART_BYTES = 2**20  # so that a long line is stored and deleted in short transactions

_VISIBLE = "is_whole AND expires_at > :now AND purpose <> 'replay'"
_STORED = f"""
    SELECT count(*) FILTER (WHERE is_own), coalesce(sum(size) FILTER (WHERE is_own), 0), coalesce(sum(size), 0) FROM (
        SELECT {{}} AS is_own, greatest(bytes, {_MIN_LINE_BYTES} * lines) AS size
        FROM batch_file WHERE expires_at > :now
    ) AS kept
"""


class File(NamedTuple):
    id: str
    key_name: str | None
    end_user: str | None
    purpose: str
    filename: str
    started_at: str
    expires_at: int
    is_whole: bool = False
    bytes: int = 0
    lines: int = 0
    outline: str | None = None

    @classmethod
    def new(cls, key_name: str | None, end_user: str | None, purpose: str, seconds: float) -> "File":
        now = time.time()
        return cls(new_id("file-"), key_name, end_user, purpose, "", timestamp(now), int(now + seconds) + 1)


def new_id(prefix: str) -> str:
    """Ordered by time, so that a list can go on after one that has been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(8)}"


def unix_time(moment: str) -> int:
    return int(datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp())


def lifetime(audit: Audit, wanted: int) -> int:
    """How many seconds a file lasts."""
    return int(min(wanted, audit.content_days * DAY))


def require_room(db: Connection, owner: Owner, limits: Limits, more_bytes: int = 0, more_files: int = 0) -> None:
    owned, values = owner.condition()
    ((count, size, total),) = db.rows(_STORED.format(owned), **values, now=int(time.time()))
    if size + more_bytes > limits.max_stored_mb * 2**20:
        message = f"Your files would pass the limit of {limits.max_stored_mb:g} MB (limits.max_stored_mb). Delete some"
        raise ApiError(413, message, "storage_limit_exceeded")
    if more_files and count + more_files > MAX_FILES:
        raise ApiError(413, f"You may keep {MAX_FILES:,} files. Delete some", "storage_limit_exceeded")
    if total + more_bytes > limits.max_total_stored_mb * 2**20:
        message = f"All files together would pass {limits.max_total_stored_mb:g} MB (limits.max_total_stored_mb)"
        raise ApiError(507, message, "insufficient_storage")
    if db.free_bytes - more_bytes < AMPLE_BYTES:  # the rest is for the records of requests
        raise ApiError(507, "The log's disk has too little room for files", "insufficient_storage")


def begin_upload(db: Connection, owner: Owner, file: File, limits: Limits, expected_bytes: int) -> None:
    with db.transaction("batches"):
        require_room(db, owner, limits, expected_bytes, more_files=1)
        db.insert("batch_file", [file])


def append_upload(
    db: Connection, owner: Owner, file: File, lines: Sequence[Line], limits: Limits, author: Author
) -> None:
    parts = [part for line in lines for part in _parts_of(line.written_by(author))]
    for places in in_portions(enumerate(len(part.data or b"") for part in parts)):
        with db.transaction("batches"):
            _require_alive(db, file)
            add_lines(db, file.id, [parts[place] for place in places])
            require_room(db, owner, limits)


def end_upload(db: Connection, file: File, author: Author) -> None:
    query = """
        UPDATE batch_file SET is_whole = true, filename = :filename, expires_at = :expires_at, outline = :outline
        WHERE id = :id
    """
    with db.transaction("batches"):
        _require_alive(db, file)
        db.execute(query, **file._asdict())
        announce_file(db, file.id, "upload", author)


def announce_file(db: Connection, id: str, action: str, author: Author) -> None:
    """In the transaction that makes it whole. The event has no hash of it, which would outlast an erasure."""
    (figures,) = db.objects("SELECT key_name AS key, bytes, lines FROM batch_file WHERE id = :id", id=id)
    add_event_now(db, *author, "file", {"action": action, "file": id} | figures)


def abandon_upload(db: Connection, file: File) -> None:
    with db.transaction("batches"):
        expire_now(db, file.id)


def add_lines(db: Connection, file: str, lines: Sequence[Line]) -> None:
    """Within a transaction."""
    db.insert("file_line", lines)
    query = "UPDATE batch_file SET bytes = bytes + :bytes, lines = lines + :lines WHERE id = :file"
    size, count = sum(len(line.data or b"") for line in lines), sum(line.part == 0 for line in lines)
    db.execute(query, file=file, bytes=size, lines=count)


def find_file(db: Connection, owner: Owner, id: str) -> File:
    owned, values = owner.condition()
    query = f"SELECT * FROM batch_file WHERE id = :id AND {owned} AND {_VISIBLE}"
    if rows := db.rows(query, id=id, **values, now=int(time.time())):
        return File(*rows[0])
    raise ApiError(404, "You have no file with that id. It may have expired", "file_not_found")


def list_files(
    db: Connection, owner: Owner, limit: int, after: str | None, purpose: str | None, is_ascending: bool
) -> list[File]:
    owned, values = owner.condition()
    tests = [owned, _VISIBLE]
    if after:
        tests.append("id > :after" if is_ascending else "id < :after")
    if purpose:
        tests.append("purpose = :purpose")
    query = f"SELECT * FROM batch_file WHERE {' AND '.join(tests)} ORDER BY id {'' if is_ascending else 'DESC'}"
    values |= {"now": int(time.time()), "after": after, "purpose": purpose, "limit": limit}
    return [File(*row) for row in db.rows(f"{query} LIMIT :limit", **values)]


def expire_file(db: Connection, owner: Owner, id: str) -> None:
    with db.transaction("batches"):
        if batch := batch_using(db, find_file(db, owner, id).id):
            raise ApiError(409, f"The batch {batch} still needs this file. Cancel it first", "file_in_use")
        expire_now(db, id)


def read_on(db: Connection, owner: Owner, file: str, after: int) -> list[Line]:
    """The next portion of a download, which fails if the file has gone meanwhile."""
    with db.snapshot(by_index=True):
        return read_lines(db, find_file(db, owner, file).id, next_portion(db, file, after))


def _parts_of(line: Line) -> Iterator[Line]:
    data = line.data or b""
    for part, start in enumerate(range(0, len(data), _PART_BYTES)):
        head = line._replace(custom_id=None, tag=None) if part else line
        yield head._replace(data=data[start : start + _PART_BYTES], part=part)


def _require_alive(db: Connection, file: File) -> None:
    if not db.value("SELECT expires_at FROM batch_file WHERE id = :id", id=file.id):
        raise ApiError(409, "The file was erased or pruned while it arrived", "file_not_found")
