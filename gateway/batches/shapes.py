"""Files, batches and results in OpenAI's shapes."""

from gateway.audit.file_lines import Line
from gateway.batches.files import File, unix_time
from gateway.batches.store import Batch
from gateway.core.jsonio import Json, dumps, loads

NO_CONTENT = {"code": "content_removed", "message": "The line has been erased, or has expired"}
_LINE_BREAKS = "\x85\u2028\u2029"  # that JSON may leave as they are, but at which some clients split


def file_object(file: File) -> Json:
    shown = ("id", "bytes", "expires_at", "filename", "purpose")
    others = {"object": "file", "status": "processed", "created_at": unix_time(file.started_at)}
    return {name: getattr(file, name) for name in shown} | others


def batch_object(batch: Batch) -> Json:
    models, created_at = loads(batch.models), unix_time(batch.started_at)
    endings = ("completed", "failed", "expired", "cancelled")
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": models[0] if len(models) == 1 else None,
        "input_file_id": batch.input_file,
        "output_file_id": batch.output_file if batch.ended_at and batch.completed else None,
        "error_file_id": batch.error_file if batch.ended_at and batch.failed else None,
        "completion_window": "24h",
        "status": batch.status,
        "errors": batch.errors and {"object": "list", "data": loads(batch.errors)},
        "metadata": batch.metadata and loads(batch.metadata),
        "created_at": created_at,
        "in_progress_at": None if batch.status == "failed" else created_at,
        "expires_at": batch.expires_at,
        "cancelling_at": batch.cancelling_at,
        "finalizing_at": batch.ended_at if batch.status == "completed" else None,
        **{f"{status}_at": batch.ended_at if batch.status == status else None for status in endings},
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "usage": {
            "input_tokens": batch.prompt_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": batch.reasoning_tokens},
            "total_tokens": batch.prompt_tokens + batch.completion_tokens,
        },
    }


def list_object(items: list[Json], limit: int) -> Json:
    """`items` has one more than `limit` where the list goes on."""
    shown = items[:limit]
    first, last = (shown[0]["id"], shown[-1]["id"]) if shown else (None, None)
    return {"object": "list", "data": shown, "first_id": first, "last_id": last, "has_more": len(items) > limit}


def result_data(line: Line, response: Json | None = None, error: Json | None = None) -> bytes:
    id = f"batch_req_{line.file.removeprefix('file-')}_{line.number}"
    result = {"id": id, "custom_id": line.custom_id, "response": response, "error": error}
    return json_line(result | {"masked": True} if line.is_masked else result)


def json_line(value: Json) -> bytes:
    data = dumps(value).replace(b"\n", b"").replace(b"\r", b"")  # a verbatim part can have them between values
    for character in () if data.isascii() else _LINE_BREAKS:
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data + b"\n"


def downloaded(file: File, line: Line) -> bytes:
    """A result that was erased still says which line it stood for."""
    if line.data is None and file.purpose == "batch_output":
        return result_data(line._replace(is_masked=False), error=NO_CONTENT)
    return line.data or b""
