"""multipart/form-data, read from a body that is in memory already, and written for an upstream."""

import secrets
from collections.abc import Iterator
from email.message import Message
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any, NamedTuple

from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps

MAX_PARTS = 256
MAX_HEADER_BYTES = 2048  # of one part

_ESCAPES = str.maketrans({'"': "%22", "\\": "%5C", "\r": "%0D", "\n": "%0A", "\0": "%00"})


class FormPart(NamedTuple):
    name: str
    filename: str | None
    content_type: str
    data: memoryview


def read_form(data: bytes | bytearray, content_type: str) -> Iterator[FormPart]:
    """The parts are views of `data`, so that an upload is never copied."""
    delimiter = b"\r\n--" + _boundary_in(content_type)
    view = memoryview(data)
    # The first delimiter needs no line before it.
    end = -2 if data.startswith(delimiter[2:]) else data.find(delimiter)
    if end == -1:
        raise _malformed("its boundary is not in it")
    for _ in range(MAX_PARTS + 1):
        start = end + len(delimiter)
        if data.startswith(b"--", start):
            return
        end = data.find(delimiter, start)
        if end == -1:
            raise _malformed("it ends before its last boundary")
        headers_end = data.find(b"\r\n\r\n", start, min(end + 2, start + MAX_HEADER_BYTES))
        if headers_end == -1:
            raise _malformed(f"a part's headers do not end within {MAX_HEADER_BYTES:,} bytes")
        yield _part(data[start:headers_end].decode(errors="replace"), view[headers_end + 4 : end])
    raise ApiError(400, f"The form has more than {MAX_PARTS} parts", "too_many_fields")


def write_form(fields: Json, file: FormPart) -> tuple[bytes, str]:
    """The body and its Content-Type. A list is a field that repeats."""
    boundary = secrets.token_hex(16)
    pieces: list[bytes | memoryview] = []
    for name, given in fields.items():
        for value in given if type(given) is list else [given]:
            if value is not None:
                pieces += (_head(boundary, name), b"\r\n\r\n", _as_bytes(value), b"\r\n")
    about_file = f'; filename="{(file.filename or "audio").translate(_ESCAPES)}"\r\nContent-Type: {file.content_type}'
    pieces += (_head(boundary, file.name), about_file.encode(), b"\r\n\r\n", file.data)
    pieces.append(f"\r\n--{boundary}--\r\n".encode())
    return b"".join(pieces), f"multipart/form-data; boundary={boundary}"


def _head(boundary: str, name: str) -> bytes:
    return f'--{boundary}\r\nContent-Disposition: form-data; name="{name.translate(_ESCAPES)}"'.encode()


def _as_bytes(value: Any) -> bytes:
    return value.encode() if type(value) is str else dumps(value)


def _boundary_in(content_type: str) -> bytes:
    header = Message()
    header["Content-Type"] = content_type[:MAX_HEADER_BYTES] if content_type.isascii() else ""
    if header.get_content_type() != "multipart/form-data":
        raise ApiError(415, "This route takes multipart/form-data", "unsupported_media_type")
    boundary = _parameter(header, "content-type", "boundary")
    if not boundary:
        raise _malformed("its Content-Type names no boundary")
    return boundary.encode()


def _part(head: str, data: memoryview) -> FormPart:
    padding, _, lines = head.partition("\r\n")
    if padding.strip():
        raise _malformed("its boundary occurs inside a part")
    headers = HeaderParser().parsestr(lines)
    name = _parameter(headers, "content-disposition", "name")
    if not name:
        raise _malformed("a part has no name")
    filename = _parameter(headers, "content-disposition", "filename")
    return FormPart(name, filename, str(headers.get("content-type", "")), data)


def _parameter(headers: Message, header: str, name: str) -> str | None:
    try:
        value = headers.get_param(name, header=header)
        text = collapse_rfc2231_value(value) if isinstance(value, tuple) else value
        return text and text.encode(errors="replace").decode()
    except (TypeError, ValueError):  # the standard library's reading of RFC 2231 trusts its input
        raise _malformed("a header's parameters cannot be read") from None


def _malformed(cause: str) -> ApiError:
    return ApiError(400, f"The body is not a valid form: {cause}", "invalid_form")
