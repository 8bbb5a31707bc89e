"""The reading and writing of multipart forms."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.errors import ApiError
from gateway.core.forms import MAX_PARTS, FormPart, read_form, write_form

TYPE = "multipart/form-data; boundary=b"
PART = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n'
END = b"--b--\r\n"


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text(min_size=1), st.text(), st.text(), st.binary())
def test_no_name_or_text_can_add_a_part(name, value, filename, data):
    attempt = '"\r\n\r\nx\r\n--b\r\nContent-Disposition: form-data; name="model'
    file = FormPart("file", filename + attempt, "audio/wav", memoryview(data))
    field, upload = read_form(*write_form({f"x{name}{attempt}": value}, file))
    assert (bytes(field.data).decode(), upload.name, bytes(upload.data)) == (value, "file", data)


def test_what_clients_vary_is_read():
    body = b"preamble\r\n--b \r\ncontent-disposition: form-data; name=a; filename*=UTF-8''%C3%BC.wav\r\n\r\n\r\n--b--"
    (part,) = read_form(body, 'Multipart/Form-Data; charset=utf-8; boundary="b"')
    assert (part.name, part.filename, bytes(part.data)) == ("a", "ü.wav", b"")
    assert len(list(read_form(PART * MAX_PARTS + END, TYPE))) == MAX_PARTS


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        (b"{}", "application/json", "takes multipart/form-data"),
        (PART + END, "multipart/form-data", "names no boundary"),
        (b"", TYPE, "boundary is not in it"),
        (PART, TYPE, "ends before its last boundary"),
        (PART * (MAX_PARTS + 1) + END, TYPE, "more than 256 parts"),
        (b"--b\r\n" + b"x: y\r\n" * 1000 + b"\r\n\r\n" + END, TYPE, "do not end within"),
        (b"--b\r\nx: y\r\n\r\n\r\n" + END, TYPE, "has no name"),
        (PART.replace(b"--b", b"--bb") + END, TYPE, "occurs inside a part"),
    ],
    ids=range(8),
)
def test_a_broken_form_is_refused_with_its_cause(body, content_type, cause):
    with pytest.raises(ApiError, match=cause):
        list(read_form(body, content_type))
