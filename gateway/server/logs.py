"""The process log: one line for each request, without any prompt or reply text."""

import asyncio
import functools
import logging
import sys
from contextlib import suppress
from operator import attrgetter, is_not

from gateway.audit.record import Record, timestamp
from gateway.core.jsonio import dumps

_BATCH_SECONDS = 0.1
_NAMES = (
    "id", "endpoint", "key", "model", "upstream", "status", "outcome", "attempts", "prompt_tokens", "completion_tokens",
    "duration_ms", "error", "team",
)  # fmt: skip
_values_before = attrgetter("id", "endpoint", "key_name", "model", "upstream", "status", "outcome")
_values_after = attrgetter("prompt_tokens", "completion_tokens", "duration_ms", "error", "team")
_is_known = functools.partial(is_not, None)


class ProcessLog(logging.Handler):
    """Requests bypass `logging`, which would cost more than their audit rows, and are written in batches."""

    def __init__(self, log_format: str) -> None:
        super().__init__()
        self.is_json = log_format == "json"
        self._lines: list[str | Record] = []

    def install(self) -> None:
        logging.basicConfig(handlers=[self], level=logging.WARNING, format="%(message)s", force=True)
        logging.getLogger("gateway").setLevel(logging.INFO)
        # aiohttp quotes the bytes of a malformed request, which can hold a key.
        logging.getLogger("aiohttp.server").addFilter(_is_not_about_bad_http)

    def emit(self, record: logging.LogRecord) -> None:
        at, level, message = timestamp(record.created), record.levelname.lower(), self.format(record)
        if self.is_json:
            message = message.encode(errors="replace").decode()
            self._lines.append(dumps({"at": at, "level": level, "message": message}).decode())
        else:
            self._lines.append(f"{at[:23]} {level} {message}")
        self.flush()

    def note_request(self, record: Record) -> None:
        if not self._lines:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.flush)
        self._lines.append(record)

    def flush(self) -> None:
        lines, self._lines = self._lines, []
        if lines:
            text = "\n".join([line if isinstance(line, str) else self._describe(line) for line in lines])
            with suppress(OSError, ValueError):  # a full disk or a closed pipe must not stop the gateway
                sys.stderr.write(text + "\n")
                sys.stderr.flush()

    def _describe(self, record: Record) -> str:
        values = (*_values_before(record), len(record.attempts), *_values_after(record))
        if not self.is_json:
            return _text_format(tuple(map(_is_known, values))).format(record.started_at, *values)
        fields = dict(zip(_NAMES, values, strict=True))
        if not record.team:
            del fields["team"]
        return dumps({"at": record.started_at, "level": "info", "message": "request"} | fields).decode()


@functools.cache
def _text_format(are_known: tuple[bool, ...]) -> str:
    """`!r` keeps a client's line breaks and escape sequences out of the log."""
    pairs = [f"{name}={{{place}!r}}" for place, name in enumerate(_NAMES, 1) if are_known[place - 1]]
    return " ".join(["{0:.23} info request", *pairs])


def _is_not_about_bad_http(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not type(error).__module__.startswith("aiohttp.http_exceptions")
