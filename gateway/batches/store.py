"""Batches in the log. One gateway at a time runs a batch, and only that one can add its results."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from gateway.audit.events import Author, add_event_now
from gateway.audit.file_lines import Line, read_lines, replace_lines
from gateway.audit.ownership import EVERYTHING, Owner, Scope
from gateway.audit.upkeep.batch_files import blank_data, expire_now
from gateway.batches.files import DAY, FILE_SECONDS, File, add_lines, announce_file, find_file, require_room, unix_time
from gateway.batches.upload import Outline, problem
from gateway.config.schema import Limits
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps
from gateway.core.usage import Usage
from gateway.db.connection import Connection

_MAX_RUNNING = 64  # at one gateway
_MAX_RUNNING_PER_OWNER = 8
_TOKENS = ("prompt", "cached", "completion", "reasoning")

_ANSWERED = "SELECT 1 FROM file_line AS result WHERE result.file = {} AND result.number = file_line.number"
_UNANSWERED = f"""
    file = :input_file AND custom_id IS NOT NULL
    AND NOT EXISTS ({_ANSWERED.format(":output_file")}) AND NOT EXISTS ({_ANSWERED.format(":error_file")})
"""
_COUNT = """
    UPDATE batch SET
        completed = completed + :completed, failed = failed + :failed,
        prompt_tokens = prompt_tokens + :prompt, cached_tokens = cached_tokens + :cached,
        completion_tokens = completion_tokens + :completion, reasoning_tokens = reasoning_tokens + :reasoning
    WHERE id = :id
"""
# Another batch of the same file still needs the line as it came, and masks it in its turn.
_STILL_NEEDED = f"""
    SELECT 1 FROM file_line JOIN batch ON input_file = file WHERE file = :file AND number = :number AND ended_at IS NULL
        AND NOT EXISTS ({_ANSWERED.format("output_file")}) AND NOT EXISTS ({_ANSWERED.format("error_file")})
"""


class Batch(NamedTuple):
    id: str
    key_name: str | None
    team: str | None
    end_user: str | None
    endpoint: str | None
    models: str
    may_go_outside: bool
    input_file: str
    output_file: str = ""
    error_file: str = ""
    output_seconds: int = FILE_SECONDS
    metadata: str | None = None
    errors: str | None = None
    status: str = "in_progress"
    started_at: str = ""
    expires_at: int = 0
    cancelling_at: int | None = None
    ended_at: int | None = None
    run: int | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def owner(self) -> Owner:
        return Owner.of(self.key_name, self.end_user)

    @property
    def is_replay(self) -> bool:
        return self.endpoint is None

    @property
    def cut_short(self) -> str | None:
        """The status that it will end with, where no more of its lines may run."""
        if self.cancelling_at:
            return "cancelled"
        return "expired" if time.time() >= self.expires_at else None


class Result(NamedTuple):
    line: Line  # of the output file or the error file
    usage: Usage | None = None
    masked_input: bytes | None = None  # to take the place of the line that it answers


class NotMine(Exception):
    """Another gateway has taken the batch on."""


def create_batch(db: Connection, owner: Owner, batch: Batch, limits: Limits, author: Author) -> Batch:
    """From an uploaded file. One with a bad line has failed at once."""
    with db.transaction("batches"):
        file = find_file(db, owner, batch.input_file)
        if file.outline is None:
            raise ApiError(400, "'input_file_id' names a file of results", param="input_file_id")
        require_room(db, owner, limits, more_files=2)
        outline = msgspec.json.decode(file.outline, type=Outline)
        batch = batch._replace(models=dumps(outline.models).decode())
        if problems := _problems(outline, batch.endpoint):
            batch = batch._replace(status="failed", errors=dumps(problems).decode(), ended_at=int(time.time()))
        else:
            batch = batch._replace(total=outline.requests)
        return add_batch(db, batch, author)


def add_batch(db: Connection, batch: Batch, author: Author) -> Batch:
    """Within a transaction."""
    purpose = "replay" if batch.is_replay else "batch_output"
    output, errors = (File.new(batch.key_name, batch.end_user, purpose, FILE_SECONDS) for _ in range(2))
    batch = batch._replace(
        output_file=output.id,
        error_file=errors.id,
        started_at=output.started_at,
        expires_at=unix_time(output.started_at) + DAY,
    )
    db.insert("batch", [batch])
    if not batch.ended_at:
        db.insert("batch_file", [output, errors])
    _add_event(db, batch, author)
    return batch


def find_batch(db: Connection, id: str, scope: Scope = EVERYTHING) -> Batch:
    where, values = scope.condition()
    if rows := db.rows(f"SELECT * FROM batch WHERE id = :id AND {where}", id=id, **values):
        return Batch(*rows[0])
    raise ApiError(404, "There is no batch with that id", "batch_not_found")


def list_batches(db: Connection, limit: int, after: str | None = None, scope: Scope = EVERYTHING) -> list[Batch]:
    """The newest first."""
    where, values = scope.condition()
    query = f"SELECT * FROM batch WHERE {where} {'AND id < :after' if after else ''} ORDER BY id DESC LIMIT :limit"
    return [Batch(*row) for row in db.rows(query, **values, after=after, limit=limit)]


def cancel_batch(db: Connection, id: str, scope: Scope = EVERYTHING) -> Batch:
    """The gateway that runs it sees this, and ends it."""
    with db.transaction("batches"):
        batch = find_batch(db, id, scope)
        if batch.cancelling_at:
            return batch
        if batch.ended_at:
            raise ApiError(409, f"The batch has already ended as {batch.status}", "batch_ended")
        batch = batch._replace(status="cancelling", cancelling_at=int(time.time()))
        db.execute(
            "UPDATE batch SET status = :status, cancelling_at = :cancelling_at WHERE id = :id", **batch._asdict()
        )
        return batch


def unfinished_batches(db: Connection) -> list[Batch]:
    return [Batch(*row) for row in db.rows("SELECT * FROM batch WHERE ended_at IS NULL ORDER BY id")]


def claimable(db: Connection, run: int, running: Collection[str]) -> list[Batch]:
    """The oldest that no living gateway runs, as many as this one has room for beside those that it is `running`."""
    unfinished, others = unfinished_batches(db), set(db.living_runs()) - {run}
    load = Counter(batch.owner for batch in unfinished if batch.id in running)
    found = []
    for batch in unfinished:
        # One that only has to be ended must not wait for those that may run all day.
        room = 2 if batch.cut_short else 1
        has_room = load[batch.owner] < room * _MAX_RUNNING_PER_OWNER and load.total() < room * _MAX_RUNNING
        if has_room and batch.id not in running and batch.run not in others:
            load[batch.owner] += 1
            found.append(batch._replace(run=run))
    return found


def claim(db: Connection, run: int, running: Collection[str]) -> list[Batch]:
    with db.transaction("batches"):
        found = claimable(db, run, running)
        for batch in found:
            db.execute("UPDATE batch SET run = :run WHERE id = :id", run=run, id=batch.id)
        return found


def unanswered_lines(db: Connection, batch: Batch, after: int, limit: int) -> list[tuple[int, int]]:
    """The number and the size of each."""
    query = f"""
        SELECT number, (
            SELECT coalesce(sum(length(data)), 0) FROM file_line AS parts
            WHERE file = :input_file AND number = file_line.number
        )
        FROM file_line WHERE {_UNANSWERED} AND number > :after ORDER BY number LIMIT :limit
    """
    with db.snapshot(by_index=True):
        return sorted(
            (number, size) for number, size in db.many_rows(2, query, **_files(batch), after=after, limit=limit)
        )


def erased_lines(db: Connection, batch: Batch, numbers: list[int]) -> dict[int, str]:
    """Those among these that have been erased or have expired, each with the `custom_id` that it was left."""
    query = """
        SELECT number, custom_id FROM file_line WHERE file = :file AND number IN :numbers AND part = 0 AND data IS NULL
    """
    return dict(db.rows(query, file=batch.input_file, numbers=numbers))


def add_results(db: Connection, batch: Batch, results: Sequence[Result], author: Author) -> None:
    """It is safe to repeat. Raises `NotMine`."""
    with db.transaction("batches"):
        _require_mine(db, batch)
        numbers = [result.line.number for result in results]
        query = f"SELECT number FROM file_line WHERE {_UNANSWERED} AND number IN :numbers"
        unanswered = set(db.numbers(query, **_files(batch), numbers=numbers))
        erased = _erased_meanwhile(db, batch, [result.line for result in results], author)
        lines: dict[str, list[Line]] = {batch.output_file: [], batch.error_file: []}
        counts: Counter[str] = Counter()
        new = [result for result in results if result.line.number in unanswered]
        for line, usage, _ in new:
            if line.number in erased:
                line = line._replace(data=None, end_user=None, custom_id=erased[line.number])
            lines[line.file].append(line.written_by(author))
            counts["completed" if line.file == batch.output_file else "failed"] += 1
            counts.update({name: getattr(usage, name) or 0 for name in _TOKENS} if usage else {})
        for file, some in lines.items():
            add_lines(db, file, some)
        db.execute(_COUNT, id=batch.id, **{name: counts[name] for name in ("completed", "failed", *_TOKENS)})
        for line, _, masked in new:
            if masked and line.number not in erased:
                _mask(db, batch.input_file, line.number, masked, author)


def end_batch(db: Connection, batch: Batch, output_seconds: int, has_expired_lines: bool, author: Author) -> bool:
    """False if a line lacks its result, as after the promotion of a replica that was behind. Raises `NotMine`."""
    now = int(time.time())
    query = """
        UPDATE batch SET ended_at = :now, status = CASE WHEN cancelling_at IS NULL THEN :status ELSE 'cancelled' END
        WHERE id = :id
    """
    publish = """
        UPDATE batch_file SET is_whole = true, filename = :filename, expires_at = :expires_at
        WHERE id = :id AND lines > 0 AND expires_at > 0
    """
    with db.transaction("batches"):
        _require_mine(db, batch)
        is_short = db.value("SELECT completed + failed < total FROM batch WHERE id = :id", id=batch.id)
        if is_short and unanswered_lines(db, batch, after=0, limit=1):
            return False
        db.execute(query, id=batch.id, now=now, status="expired" if has_expired_lines else "completed")
        for id, name in ((batch.output_file, "output"), (batch.error_file, "error")):
            if not db.execute(publish, id=id, filename=f"{batch.id}_{name}.jsonl", expires_at=now + output_seconds):
                expire_now(db, id)
            elif not batch.is_replay:
                announce_file(db, id, "results", author)
        _add_event(db, find_batch(db, batch.id), author)
    return True


def _add_event(db: Connection, batch: Batch, author: Author) -> None:
    """Events are never deleted, so it has no end user and none of the client's text."""
    names = ("team", "endpoint", "input_file", "status", "total", "completed", "failed")
    detail = {"batch": batch.id, "key": batch.key_name} | {name: getattr(batch, name) for name in names}
    add_event_now(db, *author, "batch", detail)


def _problems(outline: Outline, endpoint: str | None) -> list[Json]:
    if outline.problems:
        return outline.problems
    if not outline.requests:
        return [problem("empty_file", "The file has no lines")]
    if outline.endpoint != endpoint:
        message = f"has the 'url' {outline.endpoint}, which is not the batch's 'endpoint'"
        return [problem("invalid_url", message, "url", outline.first_line)]
    return []


def _erased_meanwhile(db: Connection, batch: Batch, results: list[Line], author: Author) -> dict[int, str]:
    """`erase --request` knows of no line until it has its result, so that line is blanked here."""
    ids = [line.request_id for line in results if line.request_id]
    erased = {
        id for (id,) in db.rows("SELECT id FROM request WHERE id IN :ids AND content_missing = 'erased'", ids=ids)
    }
    if numbers := [line.number for line in results if line.request_id in erased]:
        blank_data(db, batch.input_file, numbers, author)
    return erased_lines(db, batch, [line.number for line in results])


def _mask(db: Connection, file: str, number: int, data: bytes, author: Author) -> None:
    if db.rows(_STILL_NEEDED, file=file, number=number):
        return
    (line,) = read_lines(db, file, [number])
    masked = line._replace(data=data, is_masked=True)
    is_authentic = line == line.written_by(author)  # otherwise a new tag would hide from `verify` that it was changed
    replace_lines(db, file, [number], [masked.written_by(author) if is_authentic else masked])
    more = len(data) - len(line.data or b"")
    db.execute("UPDATE batch_file SET bytes = bytes + :more WHERE id = :file", file=file, more=more)


def _require_mine(db: Connection, batch: Batch) -> None:
    if not db.rows(
        "SELECT 1 FROM batch WHERE id = :id AND run = :run AND ended_at IS NULL", id=batch.id, run=batch.run
    ):
        raise NotMine


def _files(batch: Batch) -> Json:
    return {"input_file": batch.input_file, "output_file": batch.output_file, "error_file": batch.error_file}
