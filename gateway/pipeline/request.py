"""One request, from its arrival to the end of its record. However it ends, it gets exactly one row."""

import asyncio
import logging
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from gateway.audit.recorder import Recorder
from gateway.config.schema import Limits
from gateway.core.call import Priority
from gateway.core.errors import ApiError, forget_frames
from gateway.core.jsonio import Json
from gateway.core.shortage import shortage_behind
from gateway.dialects.base import Dialect
from gateway.keys.keyring import keeps_content
from gateway.keys.principal import ANONYMOUS, Principal
from gateway.limits.meter import Meter
from gateway.pipeline.access import user_in_header
from gateway.routing.attempt import AnswerSink
from gateway.routing.policy import priority_of

if TYPE_CHECKING:
    from gateway.pipeline.state import Gateway

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it
PRIORITY_HEADER = "x-gateway-priority"


class Client(AnswerSink):
    """Sends a request and takes its answer: an HTTP connection, or code in this process."""

    dialect: Dialect  # the request sets it
    address: str | None = None
    headers: Mapping[str, str]
    reply_headers: dict[str, str]
    has_ended = False  # the last byte is written, though a slow client may not have it yet

    @property
    @abstractmethod
    def has_begun(self) -> bool:
        """Whether a stream has begun, with status 200."""

    @property
    def is_body_here(self) -> bool:
        return True

    @abstractmethod
    def authenticate(self) -> Awaitable[Principal]: ...

    @abstractmethod
    def body_size(self, limits: Limits) -> int:
        """The most that the body can come to."""

    @abstractmethod
    def read_body(self, limits: Limits, seconds: float) -> Awaitable[bytes | bytearray]: ...

    @abstractmethod
    async def send_whole(self, body: bytes) -> None: ...

    @abstractmethod
    async def end_stream(self, data: bytes) -> None: ...

    @abstractmethod
    async def send_error(self, error: ApiError) -> None: ...

    def forget_unshown(self, said: Json) -> Json | None:
        return self.dialect.forget_unshown(said)

    def start_keepalives(self, seconds: float) -> None:
        """This and the next two are for a client that has a connection."""

    def stop_keepalives(self) -> None:
        pass

    def abort(self) -> None:
        pass


class Request:
    meter: Meter  # of a request that calls a model
    priority = Priority.NORMAL

    def __init__(self, gateway: "Gateway", endpoint: str, dialect: type[Dialect], client: Client) -> None:
        self.gateway = gateway
        self.client = client
        self.principal = ANONYMOUS  # until it is authenticated
        is_required = gateway.config.audit.on_failure == "refuse"
        self.recorder = Recorder(gateway.writer, endpoint, is_required, gateway.features.masker_for)
        self.record = self.recorder.record
        self.recorder.note_connection(client.address, client.headers)
        self.dialect = client.dialect = dialect(self.record.id)
        self.dialect.max_bytes = gateway.config.limits.max_body_bytes
        client.reply_headers["x-request-id"] = self.record.id
        self._stopped_by: ApiError | None = None

    async def serve(self, work: Callable[["Request"], Awaitable[None]]) -> None:
        """Do `work` for an authenticated client, and finish the record however that ends."""
        gateway, client, record = self.gateway, self.client, self.record
        task = asyncio.current_task()
        assert task is not None
        self.task = task
        gateway.running[record.id] = self
        try:
            await self._authenticate()
            await work(self)
        except ApiError as raised:
            error = forget_frames(raised)
        except (asyncio.CancelledError, ConnectionError) as raised:
            is_cancellation = isinstance(raised, asyncio.CancelledError)
            if self._stopped_by is None or not is_cancellation or client.has_ended or task.uncancel() > 0:
                self._finish_with(self._stopped_by or ApiError(CLIENT_LEFT, "The client left", outcome="cancelled"))
                if client.has_ended:
                    client.abort()  # closing would wait for a client that may never read
                raise asyncio.CancelledError from None
            error = self._stopped_by
        except Exception as raised:
            error = _internal_error(raised, record.id)
        else:
            if record.outcome == "running":
                self.recorder.finish(200)
            gateway.note_finished(record)
            return
        finally:
            del gateway.running[record.id], self.task  # a cancelled task holds this frame, which would be a cycle
            client.stop_keepalives()
        self._finish_with(error)
        await self.recorder.commit_end()
        with suppress(ConnectionError):
            await client.send_error(error)

    def stop(self, reason: ApiError) -> None:
        """End it while it runs. The client is told the reason."""
        if self._stopped_by is None:
            self._stopped_by = reason
            self.task.cancel()

    def set_priority(self) -> None:
        """Its key's or team's, which the client may lower."""
        if (key := self.principal.key) and (key.priority or key.team):
            self.priority = priority_of(self.gateway.router.rules_of(key))
        if asked := self.client.headers.get(PRIORITY_HEADER):
            if asked.upper() not in Priority.__members__:
                raise ApiError(400, f"The header {PRIORITY_HEADER} must be high, normal or low", "invalid_priority")
            self.priority = max(self.priority, Priority[asked.upper()])

    async def _authenticate(self) -> None:
        gateway, recorder, headers = self.gateway, self.recorder, self.client.headers
        try:
            self.principal = await self.client.authenticate()
        except ApiError as error:
            gateway.access.note_refusal(recorder, error)
            raise
        if (key := self.principal.key) is None:
            recorder.note_sender(headers, gateway.config.audit.bodies)
            return
        team = gateway.keyring.team_of(key)
        recorder.note_key(key.name, key.team, self.principal.owner)
        recorder.note_sender(headers, keeps_content(key.bodies, team, gateway.config))
        if user_header := gateway.access.user_header(key):
            recorder.note_end_user(user_in_header(headers, user_header))

    def _finish_with(self, error: ApiError) -> None:
        status = error.verbatim.status if error.verbatim else error.status
        self.recorder.finish(200 if self.client.has_begun else status, error)
        self.gateway.note_finished(self.record)


def _internal_error(error: Exception, request_id: str) -> ApiError:
    if shortage := shortage_behind(error):
        return ApiError(503, f"The gateway is overloaded ({shortage})", "overloaded", retry_after=1, outcome="failed")
    log.error("Request %s failed inside the gateway", request_id, exc_info=error)
    return ApiError(500, "The gateway failed; its log has the cause", "internal_error", outcome="failed")
