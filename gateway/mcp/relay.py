"""Relays one message of a client's. A call takes the pipeline's steps; what only sets a connection up gets no row."""

import logging
from typing import Any

from gateway.audit.tool_calls import mcp_call
from gateway.core.call import Call
from gateway.core.chunks import VerbatimEvent
from gateway.core.errors import ApiError, Fault, UpstreamError, VerbatimError
from gateway.core.jsonio import Json, dumps
from gateway.core.sse import encode_event
from gateway.mcp import permissions
from gateway.mcp.dialect import (
    CALL,
    HEADER_MISMATCH,
    INVALID_PARAMS,
    INVALID_REQUEST,
    LIST,
    PROTOCOL_META,
    STREAM,
    UNKNOWN_METHOD,
    McpDialect,
)
from gateway.mcp.server import Server
from gateway.mcp.transport import SESSION, Reply, Transport
from gateway.pipeline.parser import Parser
from gateway.pipeline.request import Request
from gateway.pipeline.steps import take_steps
from gateway.upstreams.exchange import Answer

log = logging.getLogger(__name__)

_GREETINGS = ("initialize", "server/discover")
# By name, since resources, prompts, completions and tasks would reach data without a row.
_METHODS = (
    *_GREETINGS, LIST, "ping", "logging/setLevel", "notifications/initialized", "notifications/cancelled",
    "notifications/progress", "notifications/roots/list_changed",
)  # fmt: skip
_HEADERS = ("mcp-protocol-version", "mcp-method", SESSION)
_HEADERS_OF_CALL = ("mcp-name", "mcp-param-")
_MAX_PAGES = 100
_MAX_NAME_LENGTH = 256
_MAX_MESSAGES = 10_000  # before a result, apart from progress without words
_FIGURES = {"progressToken", "progress", "total"}
_NEVER_LEFT = (Fault.CONNECT, Fault.OVERLOADED, Fault.UNAUTHORIZED, Fault.FORBIDDEN, Fault.RATE_LIMITED)


class Relay:
    def __init__(self, request: Request, server: Server) -> None:
        assert isinstance(request.dialect, McpDialect)
        self._request = request
        self._server = server
        self._dialect = request.dialect
        self._dialect.server = server.name
        self._transport = Transport(server, request.gateway.config.limits)
        self._heard: list[Json] = []

    async def post(self) -> None:
        request, dialect = self._request, self._dialect
        with _MessageParser(request) as parser:
            dialect.take(await parser.read_ahead(), request.client.headers)
            if dialect.method not in (CALL, None):
                return await self.pass_on()
            if type(thread := dialect.meta.get("threadId")) is str:  # Codex's name for its conversation
                request.recorder.note_conversation(thread)
            if dialect.tool is not None:
                request.recorder.note_tool_call(mcp_call(self._server.name, dialect.tool, dialect.call_id))
            elif (question := self._question(dialect.message)) in self._server.open_questions:
                self._server.open_questions.remove(question)  # its call has passed the limits, and waits for this
                return await take_steps(request, parser, self._call, is_limited=False)
            return await take_steps(request, parser, self._call)

    async def pass_on(self) -> None:
        """Anything but a call or an answer. Without a message, it ends the session."""
        request, dialect = self._request, self._dialect
        request.recorder.exempt()
        self._require_permission()
        try:
            reply = await self._ask(await self._headers())
        except UpstreamError as error:
            log.warning("The MCP server '%s' %s", self._server.name, error.message)
            raise self._failure(error) from None
        if reply.session:
            owner = request.principal.owner
            request.client.reply_headers[SESSION] = await self._server.session_for(owner, reply.session)
        await request.client.send_whole(dialect.reply(self._in_its_form(reply)))

    def _in_its_form(self, reply: Reply) -> Json:
        """The client is answered in the way that the server answered."""
        self._dialect.status = reply.status
        if reply.is_streamed and self._dialect.takes_stream:
            self._dialect.reply_type = STREAM
        return reply.message

    async def _ask(self, headers: dict[str, str]) -> Reply:
        dialect = self._dialect
        if dialect.method and dialect.method not in _METHODS:
            if "id" not in dialect.message:
                return Reply(202, {})  # as a server takes a notification that it does not know
            message = "Method not found: the gateway passes on only tools"
            raise dialect.protocol_error(404 if dialect.is_modern else 200, UNKNOWN_METHOD, message)
        if dialect.method == LIST:
            if dialect.params.get("cursor") is not None:
                raise dialect.protocol_error(200, INVALID_PARAMS, "The list has only one page, and takes no cursor")
            return await self._list_tools(dialect.params, headers)
        reply = await self._send(dialect.message, headers)
        if dialect.method in _GREETINGS:
            return reply._replace(message=dialect.response(await self._greeting(reply.message["result"])))
        return reply

    async def _greeting(self, result: Json) -> Json:
        """It offers only what the gateway passes on."""
        offered = result["capabilities"] if type(result.get("capabilities")) is dict else {}
        result["capabilities"] = {name: {} for name in ("tools", "logging") if name in offered}
        told = await self._server.approved_instructions(result.pop("instructions", None), self._dialect.version)
        return _private(result if told is None else result | {"instructions": told})

    async def _list_tools(self, params: Json, headers: dict[str, str]) -> Reply:
        """All pages as one, so that a server's first list is pinned whole."""
        tools: dict[str, Json] = {}
        for page in range(_MAX_PAGES):
            message = {"jsonrpc": "2.0", "id": f"{self._request.record.id}.{page}", "method": LIST, "params": params}
            reply = await self._send(message, headers)
            result = reply.message["result"]
            if type(result.get("tools")) is not list or not all(map(_is_tool, result["tools"])):
                raise UpstreamError(Fault.BAD_REPLY, "sent a malformed list of tools")
            tools |= {tool["name"]: tool for tool in result["tools"]}
            if len(tools) > self._request.gateway.config.limits.max_tools:
                raise UpstreamError(Fault.BAD_REPLY, "has more tools than limits.max_tools")
            if (cursor := result.pop("nextCursor", None)) is None:
                approved = await self._server.approved_tools(tools, self._dialect.version)
                result["tools"] = [tool for tool in approved if not self._refusal(tool["name"])]
                return reply._replace(message=self._dialect.response(_private(result)))
            params = params | {"cursor": cursor}
        raise UpstreamError(Fault.BAD_REPLY, f"has more than {_MAX_PAGES} pages of tools")

    async def _call(self, request: Request, call: Call) -> Answer:
        """The pipeline's last step, for a call that has passed every rule."""
        dialect, server = self._dialect, self._server
        self._require_permission(dialect.tool)
        if call.kept_private_by and not server.config.private:
            message = f"The guard '{call.kept_private_by}' keeps this call private, and the MCP server is not"
            raise ApiError(403, message, "blocked_by_guard")
        if "task" in dialect.params:
            raise ApiError(400, "The gateway does not pass on tasks, whose results it could not record")
        await request.meter.take_deferred()
        headers = await self._headers()
        try:
            if dialect.tool is not None:
                await self._require_pinned(dialect.tool, headers)
            reply = await self._attempt(headers)
        except UpstreamError as error:
            raise self._failure(error) from None
        return Answer(self._in_its_form(reply), [])

    async def _require_pinned(self, tool: str, headers: dict[str, str]) -> None:
        server, dialect = self._server, self._dialect
        if server.is_list_old or (is_callable := await server.is_callable(tool)) is None:  # a client need not list
            meta = {name: value for name, value in dialect.meta.items() if name.startswith(PROTOCOL_META)}
            own = {name: value for name, value in headers.items() if name in _HEADERS} | {"mcp-method": LIST}
            await self._list_tools({"_meta": meta} if meta else {}, own)
            is_callable = await server.is_callable(tool)
        if is_callable is None:
            raise ApiError(404, f"The MCP server '{server.name}' has no tool '{tool}'", "tool_not_found")
        if not is_callable:
            approval = f"an operator runs `gateway mcp approve {server.name}`"
            raise ApiError(403, f"The tool '{tool}' is new or has changed, and is withheld until {approval}")

    async def _attempt(self, headers: dict[str, str]) -> Reply:
        """There is only ever one, since it may have had its effect."""
        request, dialect, server = self._request, self._dialect, self._server
        recorder, reply = request.recorder, Reply(0, {})
        transport = Transport(server, request.gateway.config.limits)  # a list has taken none of its room
        attempt = recorder.begin_attempt(server.name, dialect.tool or "", server.config.private)
        await recorder.commit()  # no record, no call
        request.client.set_origin(server.name, [])
        if dialect.takes_stream:
            request.client.start_keepalives(server.timeouts.keepalive)
        dialect.may_have_run = True
        try:
            reply = await transport.send(dialect.message, headers, self._hear)
            if reply.status >= 400:  # any other error is the call's outcome, and is recorded as a result is
                dialect.may_have_run = False
                raise self._refusal_by_server(reply, headers)
        except UpstreamError as error:
            dialect.may_have_run &= error.fault not in _NEVER_LEFT
            attempt.end("failed", transport.status, error=error)
            raise
        except BaseException:
            attempt.end("running", transport.status)
            raise
        finally:
            request.client.stop_keepalives()
            server.open_questions.difference_update(self._question(each) for each in self._heard if "id" in each)
            if reply.message or self._heard:
                recorder.note_reply(dialect.logged_reply(reply.message, self._heard))
        attempt.end("ok", transport.status)
        return reply

    async def _hear(self, message: Json) -> None:
        match message:
            case {"method": "notifications/progress", "params": dict(params)} if params.keys() <= _FIGURES:
                pass
            case _ if len(self._heard) == _MAX_MESSAGES:
                raise UpstreamError(Fault.BAD_REPLY, f"sent more than {_MAX_MESSAGES:,} messages before its result")
            case _:
                self._heard.append(message)
                if "id" in message:
                    self._server.open_questions.add(self._question(message))
        if self._dialect.takes_stream:
            await self._request.client.send([VerbatimEvent(message, encode_event(message, "message"))])

    def _question(self, message: Json) -> bytes:
        """It is the same for a server's question and for its answer."""
        request = self._request
        return dumps([request.principal.owner, ascii(request.client.headers.get(SESSION)), message["id"]])

    async def _headers(self) -> dict[str, str]:
        """Those that the server is sent. They are copied by name, so that no credential of the client's is."""
        request = self._request
        headers: dict[str, str] = {}
        for name, value in request.client.headers.items():
            name = name.lower()
            if name in _HEADERS or (self._dialect.tool and name.startswith(_HEADERS_OF_CALL)):
                if not (value.isascii() and value.replace("\t", " ").isprintable()):
                    raise self._dialect.protocol_error(400, HEADER_MISMATCH, "An MCP header is not plain ASCII")
                headers.setdefault(name, value)
        if session := headers.pop(SESSION, None):
            # Another's session looks the same as one that has ended.
            if servers_id := await self._server.servers_session(request.principal.owner, session):
                headers[SESSION] = servers_id
            elif not self._dialect.is_modern:
                raise self._dialect.protocol_error(404, INVALID_REQUEST, "Session not found")
        return headers

    async def _send(self, message: Json, headers: dict[str, str]) -> Reply:
        reply = await self._transport.send(message, headers)
        if reply.status >= 400 or "error" in reply.message:
            raise self._refusal_by_server(reply, headers)
        return reply

    def _refusal_by_server(self, reply: Reply, headers: dict[str, str]) -> Exception:
        """As the client needs it to choose an era, or to begin another session."""
        dialect, endpoint = self._dialect, self._server.endpoint
        problem = f"The MCP server '{self._server.name}' answered {reply.status}"
        if error := reply.message.get("error"):
            verbatim = VerbatimError(reply.status, reply.message | {"id": dialect.message.get("id")})
            problem, detail = f"{problem} with the error {error['code']}", endpoint.redact(error["message"])
            return ApiError(reply.status, problem, detail=detail, outcome="failed", verbatim=verbatim)
        if dialect.tool is None or (reply.status == 404 and SESSION in headers):
            return dialect.protocol_error(reply.status, INVALID_REQUEST, problem)
        return endpoint.error(reply.status, None)

    def _refusal(self, tool: str | None) -> str | None:
        rules = self._request.gateway.router.rules_of(self._request.principal.key)
        return permissions.refusal(self._server.config, rules, tool)

    def _require_permission(self, tool: str | None = None) -> None:
        if problem := self._refusal(tool):
            raise ApiError(403, problem, "tool_not_allowed")

    def _failure(self, error: UpstreamError) -> ApiError:
        status, message = 504 if error.fault is Fault.TIMEOUT else 502, f"The MCP server '{self._server.name}'"
        return ApiError(status, f"{message} {error.message}", detail=error.detail, outcome="failed")


class _MessageParser(Parser):
    """Only the body says whether a message is a call, so it is read before the steps begin."""

    is_body_here = True

    async def read_ahead(self) -> Any:
        self._sent = await super()._read()
        return self._sent

    async def _read(self) -> Any:
        return self._sent

    def release(self) -> None:
        """Leaving its `with` does."""

    def __enter__(self) -> "_MessageParser":
        return self

    def __exit__(self, *_: object) -> None:
        super().release()


def _is_tool(tool: Any) -> bool:
    name = tool.get("name") if type(tool) is dict else None
    return type(name) is str and 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()


def _private(result: Json) -> Json:
    """It differs from key to key, and with each approval, so no cache may share it or keep it."""
    return result | {"cacheScope": "private", "ttlMs": 0} if "cacheScope" in result or "ttlMs" in result else result
