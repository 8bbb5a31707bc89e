"""One try of one line: it takes the steps of a POST, and gives a result or a time after which to try again."""

from contextlib import suppress
from typing import Any, NamedTuple

from gateway.audit.credentials import REDACTED
from gateway.audit.file_lines import Line, read_lines
from gateway.audit.recorder import Recorder
from gateway.batches.shapes import json_line, result_data
from gateway.batches.store import Batch, Result
from gateway.batches.upload import body_of
from gateway.config.schema import Config, Key
from gateway.core.call import Call
from gateway.core.errors import ApiError, Fault
from gateway.core.huge_json import HUGE_BYTES, ThreadPacer, loads_in_slices
from gateway.core.jsonio import UNREADABLE, Json, dumps, loads_or_none, verbatim
from gateway.core.pacing import in_thread_if, in_thread_to_its_end
from gateway.db.connection import Connection
from gateway.dialects import dialect_at
from gateway.keys.keyring import Keyring, keeps_content
from gateway.keys.principal import ANONYMOUS, Principal
from gateway.pipeline.bounds import LARGE_BYTES
from gateway.pipeline.in_process import InProcessClient
from gateway.pipeline.parser import parser_for
from gateway.pipeline.request import CLIENT_LEFT, Request
from gateway.pipeline.state import Gateway
from gateway.pipeline.steps import ask_model, take_steps
from gateway.upstreams.exchange import Answer

MAX_PREEMPTIONS = 3
_MAX_UNAVAILABLE = 8  # the line itself may be why an upstream says so
_NOT_REACHED = (Fault.CONNECT, Fault.STALE)
_MASKED = {
    "code": "content_masked",
    "message": "The line was masked when an earlier batch ended it, and would not be sent as it came. Upload it again",
}


class Setbacks(NamedTuple):
    """What has happened to a line's earlier tries."""

    preemptions: int = 0
    unavailable: int = 0


class Retry(NamedTuple):
    seconds: float | None  # None where nothing says that the other lines should wait too
    setbacks: Setbacks


def require_bodies(key: Key | None, keyring: Keyring, config: Config) -> None:
    if not keeps_content(key.bodies if key else None, keyring.team_of(key) if key else None, config):
        message = "A batch keeps its prompts and replies in the log, which `bodies: false` forbids for this key"
        raise ApiError(403, message, "bodies_not_kept")


class LineClient(InProcessClient):
    """`body` is the request in the line, and is empty where that has been erased or has expired."""

    _request: Request | None = None
    _error: ApiError | None = None
    _was_withdrawn = False

    def __init__(self, gateway: Gateway, batch: Batch, line: Line, endpoint: str, body: bytes) -> None:
        super().__init__(gateway, ANONYMOUS, body, is_low=True)
        self.setbacks = Setbacks()
        self.line = line._replace(data=None)
        self._batch = batch
        self._endpoint = endpoint

    @classmethod
    def read(cls, db: Connection, gateway: Gateway, batch: Batch, numbers: list[int]) -> list["LineClient"]:
        assert batch.endpoint is not None
        pacer = ThreadPacer()
        return [
            cls(gateway, batch, line, batch.endpoint, body_of(line.data, pacer) if line.data else b"")
            for line in read_lines(db, batch.input_file, numbers)
        ]

    @property
    def is_at_upstream(self) -> bool:
        attempts = self._request.record.attempts if self._request else ()
        return any(attempt.outcome == "running" for attempt in attempts)

    @property
    def is_preemptible(self) -> bool:
        return self._preemptions() < MAX_PREEMPTIONS

    async def authenticate(self) -> Principal:
        gateway, batch = self._gateway, self._batch
        return gateway.keyring.resume(batch.key_name, batch.owner.person, batch.team)

    async def send_error(self, error: ApiError) -> None:
        self._error = error
        await super().send_error(error)

    def withdraw(self, reason: str) -> None:
        """Unless it has just ended, it goes back among the lines that wait."""
        self._was_withdrawn = True
        if self._request and self._request.record.outcome == "running":
            self._request.stop(ApiError(CLIENT_LEFT, reason, "request_cancelled", outcome="cancelled"))

    async def run(self, error: Json | None) -> Result | Retry:
        """With an `error`, the line ends with that and is not sent."""
        if not self._body:
            return Result(self._result_line(is_ok=False))
        if error or self.line.is_masked:
            line = self._result_line(is_ok=False)
            return Result(
                line._replace(data=result_data(line, error=error or _MASKED)), None, await self._masked_input()
            )
        if self._was_withdrawn:
            return Retry(None, self.setbacks)
        request = self._request = Request(self._gateway, self._endpoint, dialect_at(self._endpoint), self)
        request.recorder.note_batch(self._batch.id)
        try:
            await request.serve(self._call_model)
            return await self._outcome(request)
        finally:
            self._request = None  # it refers back to this, and a cycle would hold the body until the next collection

    async def _outcome(self, request: Request) -> Result | Retry:
        if retry := self._retry(request):
            return retry
        record = request.record
        end_user = record.end_user or self.line.end_user  # a refused key's request has none
        line = self._result_line(self.status == 200)._replace(request_id=record.id, end_user=end_user)
        usage = record.attempts[-1].usage if record.attempts and self.status == 200 else None
        return Result(await self._with_reply(line, request), usage, await self._masked_input())

    async def _call_model(self, request: Request) -> None:
        self._prepare(request)
        await take_steps(request, parser_for(request), self._ask_model)

    def _prepare(self, request: Request) -> None:
        require_bodies(request.principal.key, self._gateway.keyring, self._gateway.config)
        request.recorder.note_end_user(self._batch.end_user or self.line.end_user)

    async def _ask_model(self, request: Request, call: Call) -> Answer:
        if not request.record.request_masked:
            self._body = b""  # only masking would need this copy again
        return await ask_model(request, call)

    def _preemptions(self) -> int:
        attempts = self._request.record.attempts if self._request else ()
        return self.setbacks.preemptions + sum(attempt.error_code == Fault.PREEMPTED for attempt in attempts)

    def _retry(self, request: Request) -> Retry | None:
        error, attempts = self._error, request.record.attempts
        if error is None or error.is_final:
            return None
        setbacks = self.setbacks._replace(preemptions=self._preemptions())
        fault = attempts[-1].error_code if attempts and error.outcome == "failed" else None
        # After a change to its key, the next try finds out whether the key still stands.
        if error.outcome == "cancelled" and (self._was_withdrawn or error.status == 401):
            return Retry(None, setbacks)
        if error.status in (429, 503) or fault in _NOT_REACHED:
            return Retry(error.retry_after or 0, setbacks)
        if fault == Fault.UNAVAILABLE and setbacks.unavailable < _MAX_UNAVAILABLE:
            return Retry(0, setbacks._replace(unavailable=setbacks.unavailable + 1))
        return None

    def _result_line(self, is_ok: bool) -> Line:
        file = self._batch.output_file if is_ok else self._batch.error_file
        return self.line._replace(file=file, request_id=None, is_masked=False)

    async def _with_reply(self, line: Line, request: Request) -> Line:
        record = request.record
        body: Any = verbatim(self.reply)  # parsing a line's embeddings again would hold up other requests
        if self.status != 200 or record.request_masked or record.reply_masked:  # some replies repeat their request
            body, is_masked = await request.recorder.masks.apply_to_json(self.reply)
            line = line._replace(is_masked=is_masked)
        response = {"status_code": self.status, "request_id": record.id, "body": body}
        return line._replace(data=result_data(line, response))

    async def _masked_input(self) -> bytes | None:
        """The line as the log would keep its request, where that is not as it came."""
        gateway, batch = self._gateway, self._batch
        if self.line.is_masked or not self._body:
            return None
        sent = await _parsed(self._body)
        masked = dumps(REDACTED)  # what cannot be read cannot be searched
        if sent is not None:
            recorder = Recorder(gateway.writer, self._endpoint, False, gateway.features.masker_for)  # never saved
            if batch.key_name:
                team = (self._request and self._request.record.team) or batch.team  # the key may be gone
                recorder.note_key(batch.key_name, team, batch.owner)
            recorder.note_sender({}, keeps_content=True)
            if len(self._body) > HUGE_BYTES:
                await in_thread_to_its_end(recorder.note_body, sent, (), True)
            else:
                recorder.note_body(sent, ())
            await recorder.mask_request()
            if not (recorder.record.request_masked and recorder.record.body):
                return None
            masked = recorder.record.body.rest
        envelope = {"custom_id": self.line.custom_id, "method": "POST", "url": self._endpoint}
        return json_line(envelope | {"body": verbatim(masked), "masked": True})


async def _parsed(data: bytes) -> Any:
    """None where it cannot be read."""
    if len(data) > HUGE_BYTES:
        with suppress(*UNREADABLE):
            return await in_thread_to_its_end(loads_in_slices, data)
        return None
    return await in_thread_if(len(data) > LARGE_BYTES, loads_or_none, data)
