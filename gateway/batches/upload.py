"""Cuts an upload into lines as it arrives, and notes what would keep it from being a batch."""

import codecs
import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from gateway.audit.end_users import end_user_in
from gateway.audit.file_lines import Line
from gateway.audit.masks import Masker
from gateway.batches.files import File
from gateway.config.schema import Limits
from gateway.core.errors import ApiError
from gateway.core.huge_json import ThreadPacer
from gateway.core.jsonio import UNREADABLE, Json, loads_or_none
from gateway.pipeline.bounds import too_large

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")
MAX_LINES = 50_000
_MAX_CUSTOM_ID = 512
_MAX_PROBLEMS = 100
_MAX_MODELS = 16  # that are noted. They only decide how many lines run at once
_MAX_NAME_BYTES = 2**16
_SLICE_BYTES = 2**18
_NULL = Raw(b"null")

# With the blank lines and byte order marks before it, so that the lines add up to the file as it came.
_LINE = re.compile(rb"(?:\s++|\xef\xbb\xbf)*+([^\n]*+)\n?")


class Outline(Struct):
    requests: int = 0
    endpoint: str | None = None
    first_line: int = 0  # that names the endpoint
    models: list[str] = []
    problems: list[Json] = []  # as OpenAI's `errors.data`


# Only these few fields are parsed, since a large line can take thirty times its size.
class _Envelope(Struct):
    custom_id: Raw = _NULL
    method: Raw = _NULL
    url: Raw = _NULL
    body: Raw = _NULL


class _Body(Struct):
    model: Raw = _NULL
    stream: Raw = _NULL
    user: Raw = _NULL
    safety_identifier: Raw = _NULL
    metadata: Raw = _NULL


class _Metadata(Struct):
    user_id: Raw = _NULL


class _BadLine(Exception):
    """Its arguments are the code, the message and the field. None of them quotes the line."""


def problem(code: str, message: str, param: str | None = None, line: int | None = None) -> Json:
    return {"code": code, "message": f"Line {line} {message}" if line else message, "param": param, "line": line}


def body_of(data: bytes, pacer: ThreadPacer) -> bytes:
    """The request in a line that was found to be valid."""
    text = memoryview(data)[data.index(b"{") :]
    pacer.sleep_if_due()
    try:
        body = msgspec.json.decode(text, type=_Envelope).body
    except RecursionError:  # the stack had more room at the upload. As a request, the line is refused for its depth
        return bytes(text)
    pacer.sleep_if_due()
    return bytes(body)


class Splitter:
    def __init__(self, file: File, limits: Limits, masker: Masker | None) -> None:
        self.outline = Outline()
        self._file = file
        self._limits = limits
        self._masker = masker
        self._rest = bytearray()
        self._ended_lines = 0
        self._lines_by_custom_id: dict[str, int] = {}

    def split(self, data: bytes | bytearray, is_last: bool) -> list[Line]:
        """The lines that `data` completes. Raises `ApiError` for what no file may hold."""
        self._rest += data
        if not self._ended_lines and self._rest.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ApiError(400, "The file is in UTF-16. Save it as UTF-8", "invalid_file_format", param="file")
        end = len(self._rest) if is_last else self._rest.rfind(b"\n", len(self._rest) - len(data)) + 1
        pacer = ThreadPacer()
        lines = [
            self._line(found, pacer) for found in _LINE.finditer(self._rest, 0, end) if found.end() > found.start()
        ]
        del self._rest[:end]
        self._require_small(len(self._rest), self._ended_lines + 1)
        return lines

    def _line(self, found: re.Match[bytes], pacer: ThreadPacer) -> Line:
        pacer.sleep_if_due()
        data, (start, end) = found[0], found.span(1)
        pacer.sleep_if_due()
        self._ended_lines += data.count(b"\n")
        number = self._ended_lines + (not data.endswith(b"\n"))
        self._require_small(end - start, number)
        custom_id, end_user = None, self._file.end_user
        if end > start:
            self.outline.requests += 1
            if self.outline.requests > MAX_LINES:
                raise ApiError(413, f"The file has more than {MAX_LINES:,} lines", "too_many_lines", param="file")
            try:
                text = memoryview(data)[start - found.start() : end - found.start()]
                envelope, body = _parse(text, pacer)
                if self._masker:
                    _require_no_secret_beside(envelope.body, text, self._masker, number)
                end_user = end_user or _end_user(body)
                custom_id = self._check(envelope, body, number)
            except _BadLine as bad:
                if len(self.outline.problems) < _MAX_PROBLEMS:
                    code, message, param = bad.args
                    self.outline.problems.append(problem(code, message, param, number))
        return Line(self._file.id, number, custom_id, end_user, None, False, data)

    def _require_small(self, size: int, number: int) -> None:
        if size > self._limits.max_body_bytes:
            raise too_large(self._limits, f"Line {number}")

    def _check(self, envelope: _Envelope, body: _Body, number: int) -> str:
        """Returns the line's `custom_id`."""
        outline = self.outline
        custom_id, url, model = _value(envelope.custom_id), _value(envelope.url), _value(body.model)
        if type(custom_id) is not str or not 0 < len(custom_id) <= _MAX_CUSTOM_ID or "\0" in custom_id:
            message = f"needs a 'custom_id': a text of 1 to {_MAX_CUSTOM_ID} characters"
            raise _BadLine("missing_required_parameter", message, "custom_id")
        if (first := self._lines_by_custom_id.setdefault(custom_id, number)) != number:
            raise _BadLine("duplicate_custom_id", f"has the 'custom_id' of line {first}", "custom_id")
        if _value(envelope.method) != "POST":
            raise _BadLine("missing_required_parameter", "needs the 'method' POST", "method")
        if url not in ENDPOINTS:
            raise _BadLine("invalid_url", f"needs one of these as its 'url': {', '.join(ENDPOINTS)}", "url")
        if outline.endpoint is None:
            outline.endpoint, outline.first_line = url, number
        if url != outline.endpoint:
            raise _BadLine("invalid_url", f"has another 'url' than line {outline.first_line}", "url")
        if type(model) is not str or not model:
            raise _BadLine("invalid_request", "needs a 'model' in its 'body'", "body.model")
        if _value(body.stream) is True:
            raise _BadLine("streaming_unsupported", "asks for a stream, which a batch cannot give", "body.stream")
        if model not in outline.models and len(outline.models) < _MAX_MODELS and len(model) <= _MAX_CUSTOM_ID:
            outline.models.append(model)
        return custom_id


def _parse(text: memoryview, pacer: ThreadPacer) -> tuple[_Envelope, _Body]:
    slices = (text[start : start + _SLICE_BYTES] for start in range(0, len(text), _SLICE_BYTES))
    try:
        for _ in codecs.iterdecode(map(bytes, slices), "utf-8"):
            pacer.sleep_if_due()
        envelope = msgspec.json.decode(text, type=_Envelope)
    except UnicodeDecodeError:
        raise _BadLine("invalid_json_line", "is not in UTF-8", None) from None
    except msgspec.ValidationError:
        raise _BadLine("invalid_json_line", "is not a JSON object. Each line must be one request", None) from None
    except UNREADABLE as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        raise _BadLine("invalid_json_line", f"is not valid JSON: {cause}", None) from None
    pacer.sleep_if_due()
    try:
        return envelope, msgspec.json.decode(envelope.body, type=_Body)
    except UNREADABLE:
        raise _BadLine("missing_required_parameter", "needs a JSON object as its 'body'", "body") from None


def _require_no_secret_beside(body: Raw, text: memoryview, masker: Masker, number: int) -> None:
    """Only the body is masked later. A client could not find its result by a `custom_id` that was."""
    if len(text) - len(body) > _MAX_NAME_BYTES:
        fault = f"more than {_MAX_NAME_BYTES:,} bytes outside its 'body', which is more than the guards search"
    else:
        fields = msgspec.json.decode(text, type=dict[str, Raw])
        others = {name: _value(field) for name, field in fields.items() if name not in _Envelope.__struct_fields__}
        beside = [_value(fields.get("custom_id", _NULL)), others]
        if masker.mask(beside) == beside:
            return
        fault = "text that a guard keeps out of the log in its 'custom_id', or elsewhere outside its 'body'"
    raise ApiError(403, f"Line {number} has {fault}", "blocked_by_guard", param="file")


def _end_user(body: _Body) -> str | None:
    sent = {"user": _value(body.user), "safety_identifier": _value(body.safety_identifier)}
    if bytes(memoryview(body.metadata)[:1]) == b"{":
        sent["metadata"] = {"user_id": _value(msgspec.json.decode(body.metadata, type=_Metadata).user_id)}
    return end_user_in(sent)


def _value(field: Raw) -> Any:
    return loads_or_none(bytes(field)) if len(field) <= _MAX_NAME_BYTES else None
