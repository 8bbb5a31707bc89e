"""Applies the file's guards to a request."""

from gateway.audit.recorder import Recorder
from gateway.config.schema import Key
from gateway.core.call import Call


class Inspector:
    async def apply(self, call: Call, key: Key | None, recorder: Recorder) -> None:
        raise NotImplementedError
