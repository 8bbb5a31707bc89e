"""Deletes the files of batches, whether or not a gateway has loaded that feature.

A line that an unfinished batch still has to answer keeps its row, and loses only its data.
"""

import time
from collections import defaultdict
from collections.abc import Iterable

from gateway.audit.events import Author, add_event_now
from gateway.audit.file_lines import SIZES, Line, in_portions, next_portion, replace_lines
from gateway.audit.record import timestamp
from gateway.db.connection import Connection

_IN_USE = "SELECT id FROM batch WHERE ended_at IS NULL AND :file IN (input_file, output_file, error_file)"
_RECOUNT = """
    UPDATE batch_file SET bytes = (SELECT coalesce(sum(length(data)), 0) FROM file_line WHERE file = :file)
    WHERE id = :file
"""
_BEGIN_DELETING = "UPDATE batch_file SET is_whole = false WHERE id = :file AND is_whole RETURNING key_name, purpose"
_DELETE_LAST_PARTS = """
    DELETE FROM file_line WHERE file = :file AND number IN :numbers
        AND part = (SELECT max(part) FROM file_line WHERE file = :file AND number IN :numbers)
"""
_OF_REQUESTS = "request_id IN (SELECT id FROM request WHERE seq IN :seqs)"
_LINES_OF_REQUESTS = f"""
    SELECT file, number FROM file_line WHERE data IS NOT NULL AND {_OF_REQUESTS}
    UNION SELECT input_file, number FROM batch JOIN file_line ON file IN (output_file, error_file) WHERE {_OF_REQUESTS}
"""
_NEVER = timestamp(0)
_COLUMNS = {"key": "key_name", "user": "end_user"}


def batch_using(db: Connection, file: str) -> str | None:
    found: str | None = db.value(_IN_USE, file=file)
    return found


def expire_now(db: Connection, file: str) -> None:
    """Within a transaction. From then on no client sees it, and any gateway deletes it."""
    db.execute("UPDATE batch_file SET expires_at = 0, filename = '' WHERE id = :file", file=file)


def delete_file(db: Connection, file: str, author: Author) -> None:
    """It expires first, so that a gateway finishes a deletion that was interrupted."""
    with db.transaction("batches"):
        expire_now(db, file)
        is_in_use = batch_using(db, file) is not None
    if is_in_use:
        _blank(db, file, db.many_rows(2, f"{SIZES} AND data IS NOT NULL", file=file), author)
    else:
        while delete_portion(db, file, author):
            pass


def delete_portion(db: Connection, file: str, author: Author) -> bool:
    """Of a file that has expired, and is not in use. Says whether any of it is left."""
    with db.transaction("batches"):
        for key, purpose in db.rows(_BEGIN_DELETING, file=file):  # so the seal never misses a line without an event
            if purpose != "replay":
                add_event_now(db, *author, "file", {"action": "delete", "file": file, "key": key})
        if numbers := next_portion(db, file):
            db.execute(_DELETE_LAST_PARTS, file=file, numbers=numbers)
        else:
            db.execute("DELETE FROM batch_file WHERE id = :file", file=file)
    return bool(numbers)


def delete_expired_files(db: Connection, author: Author, made_before: str = _NEVER) -> int:
    query = "SELECT id FROM batch_file WHERE expires_at <= :now OR started_at < :made_before"
    expired = db.rows(query, now=int(time.time()), made_before=made_before)
    for (file,) in expired:
        delete_file(db, file, author)
    return len(expired)


def prune_batches(db: Connection, author: Author, content_before: str, rows_before: str) -> int:
    """Returns how many files and batches lost anything."""
    count = delete_expired_files(db, author, content_before)
    if db.rows("SELECT 1 FROM batch LIMIT 1"):
        with db.transaction("batches"):
            with_content = "metadata IS NOT NULL AND started_at < :cutoff"
            count += db.execute(f"UPDATE batch SET metadata = NULL WHERE {with_content}", cutoff=content_before)
            ended = "ended_at IS NOT NULL AND started_at < :cutoff"
            count += db.execute(f"DELETE FROM batch WHERE {ended}", cutoff=rows_before)
    return count


def has_files(db: Connection, kind: str, name: str) -> bool:
    tables = {"key": ("batch_file", "batch"), "user": ("batch_file", "batch", "file_line")}.get(kind, ())
    return any(db.rows(f"SELECT 1 FROM {table} WHERE {_COLUMNS[kind]} = :name LIMIT 1", name=name) for table in tables)


def count_lines_of(db: Connection, end_user: str) -> int:
    return int(db.value("SELECT count(*) FROM file_line WHERE end_user = :name AND part = 0", name=end_user))


def erase_files(db: Connection, author: Author, kind: str, name: str, seqs: list[int]) -> bool:
    """All that a key or a user sent, whether it has run or not, and the lines and results of these requests.

    Says whether there was any.
    """
    had_files = has_files(db, kind, name)
    if had_files:
        theirs = f"WHERE {_COLUMNS[kind]} = :name"
        for (file,) in db.rows(
            f"SELECT id FROM batch_file {theirs} UNION SELECT input_file FROM batch {theirs}", name=name
        ):
            delete_file(db, file, author)
        with db.transaction("batches"):
            db.execute(f"UPDATE batch_file SET end_user = NULL {theirs}", name=name)
            db.execute(f"UPDATE batch SET end_user = NULL, metadata = NULL {theirs}", name=name)
    of_requests = db.many_rows(2, _LINES_OF_REQUESTS, seqs=seqs)
    _blank_lines(db, of_requests, author)
    # A result that arrives while this runs is found in the next round. Once its line is blank, none is stored.
    of_user = "SELECT file, number FROM file_line WHERE end_user = :name"
    while kind == "user" and (lines := db.many_rows(2, of_user, name=name)):
        _blank_lines(db, lines, author)
    return had_files or bool(of_requests)


def blank_data(db: Connection, file: str, numbers: list[int], author: Author) -> None:
    """Within a transaction. A client knows a result by its `custom_id`, so that stays unless it names the user."""
    query = """
        SELECT number, CASE WHEN strpos(custom_id, end_user) > 0 THEN 'removed-' || number ELSE custom_id END,
            request_id, is_masked
        FROM file_line WHERE file = :file AND number IN :numbers AND part = 0
    """
    blanks = [
        Line(file, number, custom_id, None, request_id, is_masked=bool(is_masked), data=None).written_by(author)
        for number, custom_id, request_id, is_masked in db.rows(query, file=file, numbers=numbers)
    ]
    replace_lines(db, file, numbers, blanks)


def _blank_lines(db: Connection, lines: Iterable[Iterable[object]], author: Author) -> None:
    by_file = defaultdict(list)
    for file, number in lines:
        by_file[str(file)].append(number)
    for file, numbers in by_file.items():
        _blank(db, file, db.many_rows(2, f"{SIZES} AND number IN :numbers", file=file, numbers=numbers), author)


def _blank(db: Connection, file: str, sizes: Iterable[Iterable[int]], author: Author) -> None:
    for numbers in in_portions(sizes):
        with db.transaction("batches"):
            blank_data(db, file, numbers, author)
    with db.transaction("batches"):
        db.execute(_RECOUNT, file=file)
