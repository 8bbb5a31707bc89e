"""The lines of `gateway export --files` and `gateway export --batches`."""

from collections.abc import Iterator

from gateway.audit.end_users import as_end_user
from gateway.audit.file_lines import Line, all_lines
from gateway.audit.reading.export import iso_time
from gateway.audit.reading.filters import Filters, condition
from gateway.batches.files import File
from gateway.batches.shapes import batch_object
from gateway.batches.store import Batch
from gateway.core.jsonio import Json
from gateway.db.connection import Connection


def exported_files(db: Connection, filters: Filters, is_unmasked: bool = False) -> Iterator[list[Json]]:
    """A file can hold the lines of many users, so `user` picks lines, and the other filters pick files."""
    where, values = condition(db, filters._replace(user=None))
    user = filters.user and as_end_user(filters.user)
    for row in db.rows(f"SELECT * FROM batch_file WHERE purpose <> 'replay' AND {where} ORDER BY id", **values):
        file = File(*row)
        has_text = is_unmasked or file.purpose != "batch"  # an upload is stored as it came, secrets and all
        for lines in all_lines(db, file.id):
            yield [_described(file, line, has_text) for line in lines if not user or line.end_user == user]


def exported_batches(db: Connection, filters: Filters) -> Iterator[list[Json]]:
    where, values = condition(db, filters._replace(user=None))
    if filters.user:
        where, values = f"{where} AND end_user = :user", values | {"user": as_end_user(filters.user)}
    for row in db.rows(f"SELECT * FROM batch WHERE {where} ORDER BY id", **values):
        batch = Batch(*row)
        yield [batch_object(batch) | {"key_name": batch.key_name, "team": batch.team, "end_user": batch.end_user}]


def _described(file: File, line: Line, has_text: bool) -> Json:
    described: Json = {
        "file": file.id,
        "filename": file.filename,
        "purpose": file.purpose,
        "key_name": file.key_name,
        "started_at": iso_time(file.started_at),
        "number": line.number,
        "custom_id": line.custom_id,
        "end_user": line.end_user,
        "request_id": line.request_id,
        "masked": line.is_masked,
    }
    if has_text:
        described["text"] = None if line.data is None else line.data.decode(errors="backslashreplace")
    return described
