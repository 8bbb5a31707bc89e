"""A compressed body, read a bounded piece at a time."""

import zlib

from gateway.upstreams.transport.base import READ_BUFFER_BYTES, Content


class Inflating:
    def __init__(self, compressed: Content) -> None:
        self._compressed = compressed
        self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # takes the header of gzip or of deflate
        self._has_begun = False

    async def readany(self) -> bytes:
        while True:
            if self._inflater.eof:  # gzip allows one member after another
                data = self._inflater.unused_data or await self._compressed.readany()
                if not data:
                    return b""
                self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            else:
                data = self._inflater.unconsumed_tail
            # What was left inside the inflater comes out before more is waited for.
            if inflated := self._inflate(data):
                return inflated
            if self._inflater.eof:
                continue
            if not (data := await self._compressed.readany()):
                if self._has_begun:
                    raise ConnectionResetError
                return b""
            self._has_begun = True
            if inflated := self._inflate(data):
                return inflated

    def is_eof(self) -> bool:
        return self._compressed.is_eof()

    def at_eof(self) -> bool:
        return self._compressed.at_eof() and self._inflater.eof and not self._inflater.unused_data

    def _inflate(self, data: bytes) -> bytes:
        try:
            return self._inflater.decompress(data, READ_BUFFER_BYTES)
        except zlib.error:
            raise ConnectionResetError from None
