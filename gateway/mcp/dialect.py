"""A client's JSON-RPC message, and the forms that its answer takes for the client and for the log."""

import base64
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from gateway.core.call import Call
from gateway.core.errors import ApiError, VerbatimError
from gateway.core.fields import with_field
from gateway.core.jsonio import Json, dumps
from gateway.core.sse import encode_event
from gateway.dialects.base import Dialect

CALL, LIST = "tools/call", "tools/list"
STREAM = "text/event-stream"
PROTOCOL_META = "io.modelcontextprotocol/"
INVALID_REQUEST, UNKNOWN_METHOD, INVALID_PARAMS, HEADER_MISMATCH = -32600, -32601, -32602, -32020
_NOT_JSON, _INTERNAL_ERROR = -32700, -32603
_CAPABILITIES, _TASKS = f"{PROTOCOL_META}clientCapabilities", f"{PROTOCOL_META}tasks"
_FIRST_MODERN_VERSION = "2026-07-28"
_LEGACY_VERSIONS = ("2025-03-26", "2025-06-18", "2025-11-25")
_MEMBERS = ("jsonrpc", "id", "method", "params", "result", "error")
_MODELS_CALL_ID = ("claudecode/toolUseId", "callId")  # in `_meta`, from Claude Code and from Codex


class McpDialect(Dialect):
    header_prefix = "mcp-param-"  # these repeat arguments

    def __init__(self, request_id: str) -> None:
        super().__init__(request_id)
        self.server = ""
        self.message: Json = {}  # the server is sent this, encoded afresh, so that both read the same
        self.method: str | None = None  # None in a response
        self.params: Json = {}
        self.meta: Json = {}
        self.tool: str | None = None  # only in a call
        self.call_id: str | None = None  # the model's
        self.is_modern = False
        self.version = _LEGACY_VERSIONS[0]  # which had no header for it
        self.status = 200  # of a reply without a body
        self.takes_stream = self.may_have_run = False

    def take(self, sent: Json, headers: Mapping[str, str]) -> None:
        """Raises `ApiError` unless it is one well-formed message."""
        method, params = sent.get("method"), sent.get("params")
        has_id = type(sent.get("id")) in (str, int)
        needs_id = type(method) is str and not method.startswith("notifications/")
        if "method" in sent:
            is_valid = type(method) is str and (has_id if needs_id else "id" not in sent)
            members = _MEMBERS[:4]
        else:
            is_valid, members = has_id and ("result" in sent) != ("error" in sent), (*_MEMBERS[:2], *_MEMBERS[4:])
        if not is_valid or sent.get("jsonrpc") != "2.0" or not (params is None or type(params) is dict):
            raise ApiError(400, "The body must be one JSON-RPC 2.0 request, notification or response")
        self.message = {name: sent[name] for name in members if name in sent}
        self.method, self.params = method, self.message.get("params") or {}
        self.meta = self.params["_meta"] if type(self.params.get("_meta")) is dict else {}
        self.takes_stream = needs_id and STREAM in headers.get("Accept", "")
        version = headers.get("MCP-Protocol-Version") or self.version
        self.is_modern = version >= _FIRST_MODERN_VERSION or f"{PROTOCOL_META}protocolVersion" in self.meta
        self.version = _FIRST_MODERN_VERSION if self.is_modern else version if version in _LEGACY_VERSIONS else ""
        if method == CALL:
            self._take_call()
        # Whatever stands before the server may go by these, and the gateway goes by the body.
        for header, value in (("Mcp-Method", method), ("Mcp-Name", self.tool)):
            if value is not None and _decoded(headers.get(header, "")) not in ("", value):
                raise self.protocol_error(400, HEADER_MISMATCH, f"The header {header} differs from the body")

    def _take_call(self) -> None:
        if type(self.params.get("name")) is not str:
            raise self.protocol_error(400, INVALID_PARAMS, "'params.name' must be the name of a tool")
        self.tool = self.params["name"]
        self.call_id = next((id for id in map(self.meta.get, _MODELS_CALL_ID) if type(id) is str), None)
        match self.meta.get(_CAPABILITIES):
            case {"extensions": dict(extensions)} if _TASKS in extensions:  # a task's result would come without a row
                self.message = with_field(self.message, ("params", "_meta", _CAPABILITIES, "extensions", _TASKS), None)

    def parse(self, body: Json, callable_models: Callable[[], list[str]]) -> Call:
        """In the form of a chat, which everything that reads the log knows."""
        if self.tool is None:
            answer = {"role": "user", "content": dumps(body.get("result", body.get("error"))).decode()}
            return Call("tool_use", {"model": self.server, "messages": [answer]})
        function = {"name": self.tool, "arguments": dumps(self.params.get("arguments") or {}).decode()}
        asked = {"role": "assistant", "tool_calls": [{"id": self.call_id, "type": "function", "function": function}]}
        return Call("tool_use", {"model": f"{self.server}/{self.tool}", "messages": [asked]})

    def logged_reply(self, response: Json, earlier: list[Json]) -> Json:
        """`earlier` is what the server said or asked before its response."""
        result = {"isError": True, "error": response["error"]} if "error" in response else response.get("result", {})
        said = {name: value for name, value in result.items() if (name, value) != ("resultType", "complete")}
        match said.get("content"):
            case [{"type": "text", "text": str(text), **others}] if not others:
                said["content"] = text
        is_unfinished = result.get("resultType") == "input_required"
        reason = "tool_error" if result.get("isError") else "input_required" if is_unfinished else "stop"
        message = said | {"role": "tool", "tool_call_id": self.call_id}
        choice = {"index": 0, "message": message, "finish_reason": reason if response else None}
        return {"object": "tool_result", "choices": [choice]} | ({"server_messages": earlier} if earlier else {})

    def reply(self, reply: Json) -> bytes:
        return b"" if not reply else self.stream_end(reply) if self.reply_type == STREAM else dumps(reply)

    def stream_end(self, reply: Json) -> bytes:
        return encode_event(reply, "message")

    def stream_error(self, error: ApiError) -> bytes:
        return self.stream_end(self.refusal(error).body)

    def refusal(self, error: ApiError) -> VerbatimError:
        """That of a call is a tool's result, since only that reaches the model as it was worded."""
        if error.verbatim:
            return error.verbatim
        if self.tool is None:
            code = _NOT_JSON if error.code == "invalid_json" else INVALID_REQUEST
            return VerbatimError(
                error.status, self._error(_INTERNAL_ERROR if error.status >= 500 else code, str(error))
            )
        # Codex shows its model no flag, so the words must say it.
        fate = "The tool did not run"
        if self.may_have_run:
            fate = "The tool may have run, so check before you call it again"
        wait = (
            f" Try again in {max(round(error.retry_after), 1)} s."
            if error.retry_after and not self.may_have_run
            else ""
        )
        result = {"content": [{"type": "text", "text": f"{fate}. {error}.{wait}"}], "isError": True}
        return VerbatimError(200, self.response(result | ({"resultType": "complete"} if self.is_modern else {})))

    def response(self, result: Json) -> Json:
        return {"jsonrpc": "2.0", "id": self.message.get("id"), "result": result}

    def protocol_error(self, status: int, code: int, message: str) -> ApiError:
        """One that the client's program acts on, and so gets as it is, even for a call."""
        return ApiError(status, message, verbatim=VerbatimError(status, self._error(code, message)))

    def _error(self, code: int, message: str) -> Json:
        id: Any = self.message.get("id") if self.method else None
        return {"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}}


def _decoded(header: str) -> str:
    with suppress(ValueError):
        if header.startswith("=?base64?") and header.endswith("?="):
            return base64.b64decode(header[9:-2], validate=True).decode()
    return header.strip()
