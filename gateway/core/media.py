"""Audio and images. The log keeps only a description of each: its type, its size and its hash."""

import binascii
import re
from hashlib import sha256

from gateway.core.chunks import Chunk
from gateway.core.jsonio import Json

UNKNOWN_TYPE = "application/octet-stream"

_MEDIA_TYPE = re.compile(r"[\w.+-]{1,60}/[\w.+-]{1,60}", re.ASCII)
_SLICE_CHARACTERS = 2**20  # decoding holds the interpreter's lock, so other threads get their turn between slices


class MediaBytes(Chunk):
    """A piece of an answer that is not JSON. Only a dialect that `streams_bytes` is ever given one."""

    __slots__ = ("_data", "content_type")

    def __init__(self, data: bytes, content_type: str) -> None:
        self._data = data
        self.content_type = content_type

    def encode(self) -> bytes:
        return self._data


class MediaDigest:
    """Describes bytes that come in pieces."""

    def __init__(self, content_type: str) -> None:
        self.size = 0
        self._media_type = media_type_in(content_type)
        self._hash = sha256()

    def add(self, data: bytes | memoryview) -> None:
        self.size += len(data)
        self._hash.update(data)

    def description(self) -> Json:
        return {"media_type": self._media_type, "size": self.size, "sha256": self._hash.hexdigest()}


def media_type_in(content_type: str) -> str:
    found = _MEDIA_TYPE.match(content_type.lstrip())
    return found[0].lower() if found else UNKNOWN_TYPE


def describe(data: bytes | memoryview, content_type: str) -> Json:
    digest = MediaDigest(content_type)
    digest.add(data)
    return digest.description()


def describe_inline(text: str, content_type: str = UNKNOWN_TYPE) -> Json:
    """For base64, bare or in a `data:` address. What cannot be decoded is described as it stands."""
    start = 0
    if text.startswith("data:"):
        content_type, start = text[5:130], text.find(",", 0, 1000) + 1
    digest = MediaDigest(content_type)
    try:
        for position in range(start, len(text), _SLICE_CHARACTERS):
            digest.add(binascii.a2b_base64(text[position : position + _SLICE_CHARACTERS]))
    except ValueError:
        return describe(text.encode(), content_type)
    return digest.description()


def as_part(kind: str, description: Json) -> Json:
    """As a part of a logged message. `kind` is audio or image."""
    return {"type": kind, kind: description}
