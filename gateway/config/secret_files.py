"""What `${file:PATH}` stands for."""

import json
import stat
from pathlib import Path

_MAX_BYTES = 2**20


def read_value(path: Path) -> str:
    """The file's text, without what editors add. Raises `ValueError` with the end of a sentence about the file."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe could make a reload wait for ever
            raise ValueError("is not a regular file")
        if status.st_size > _MAX_BYTES:
            raise ValueError("is larger than 1 MB")
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data)).rstrip("\r\n")
    except FileNotFoundError:
        raise ValueError("does not exist") from None
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 or UTF-16 text") from None
    if not text:
        raise ValueError("is empty")
    return text
