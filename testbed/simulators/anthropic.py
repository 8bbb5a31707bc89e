"""Anthropic's Messages API, built from its documentation. It refuses what that says the service refuses."""

import asyncio
import copy
import hashlib
import json
import re
from dataclasses import dataclass, field

from aiohttp import web

from testbed.simulators.anthropic_limits import MODELS, faults_in_settings, faults_in_tools_and_format
from testbed.simulators.common import (
    ANSWER,
    SeenRequest,
    compact_json,
    drop_connection,
    open_event_stream,
    record_into,
    tokenize,
)

KEY = "sk-ant-simulated"
OLD, NEW = "claude-haiku-4-5", "claude-opus-4-7"
ALIASES = {"claude-haiku-latest": OLD}  # which the list leaves out
THOUGHT = "They ask about a place."
SAMPLING = ("temperature", "top_p", "top_k")
COUNTED = {"model", "messages", "system", "tools", "tool_choice", "thinking", "output_config", "cache_control"}
FIELDS = COUNTED | {"max_tokens", "stream", "stop_sequences", "metadata", "speed", "inference_geo", *SAMPLING}
BLOCKS = {"text", "image", "document", "tool_use", "tool_result", "thinking", "redacted_thinking"}
BETA = "context-management-2025-06-27"


class Refusal(Exception):
    def __init__(self, message, status=400, kind="invalid_request_error", headers=None, **fields):
        self.status, self.headers = status, headers
        self.body = {"type": "error", "error": {"type": kind, "message": message, **fields}, "request_id": "req_sim"}


def signature(thinking):
    return hashlib.sha256(thinking.encode()).hexdigest()


def binding(body):
    """What the newest models add to a signature."""
    return (
        "." + signature(json.dumps([body.get("system"), body.get("tools")])) if MODELS[body["model"]].is_newest else ""
    )


@dataclass
class AnthropicSimulator:
    """It answers `text`, or calls the first tool unless the last turn has a result. `refusals` are used once each."""

    text: str = ANSWER
    context: int = 1000
    max_bytes: int = 2**19  # the service's limit is 128 MB
    stop_reason: str | None = None
    cache: dict = field(default_factory=dict)  # further counts of the usage
    extra_blocks: list = field(default_factory=list)
    refusals: list = field(default_factory=list)
    # For each of the next streams: after how many events it breaks, and with which error event, if any.
    breaks: list = field(default_factory=list)
    pings: int = 0  # a tenth of a second apart, at the start of a stream's thinking
    requests: list[SeenRequest] = field(default_factory=list)

    def app(self):
        app = web.Application(middlewares=[record_into(self.requests), self._guard])
        app.router.add_post("/v1/messages", self._messages)
        app.router.add_post("/v1/messages/count_tokens", self._count)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name}", self._model)
        return app

    @web.middleware
    async def _guard(self, request, handler):
        try:
            if KEY not in (request.headers.get("x-api-key"), request.headers.get("Authorization", "")[7:]):
                raise Refusal("invalid x-api-key", 401, "authentication_error")
            if "Origin" in request.headers:
                raise Refusal("CORS requests are not allowed for this Organization", 401, "authentication_error")
            if "anthropic-version" not in request.headers:
                raise Refusal("anthropic-version: header is required")
            if (request.content_length or 0) > self.max_bytes:
                raise Refusal("Request exceeds the maximum allowed number of bytes.", 413, "request_too_large")
            if self.refusals and request.method == "POST":
                raise self.refusals.pop(0)
            return await handler(request)
        except Refusal as refusal:
            return web.json_response(refusal.body, status=refusal.status, headers=refusal.headers)

    async def _models(self, request):
        models = [
            {"id": name, "type": "model", "display_name": name, "max_input_tokens": self.context} for name in MODELS
        ]
        return web.json_response({"data": models, "has_more": False, "last_id": models[-1]["id"]})

    async def _model(self, request):
        name = request.match_info["name"]
        if name not in MODELS and name not in ALIASES:
            raise Refusal(f"model: {name}", 404, "not_found_error")
        return web.json_response({"id": ALIASES.get(name, name), "type": "model", "display_name": name})

    async def _count(self, request):
        body = await request.json()
        check_request(body, COUNTED, request.headers)
        return web.json_response({"input_tokens": count_tokens(body)})

    async def _messages(self, request):
        body = await request.json()
        check_request(body, FIELDS, request.headers)
        check_generation(body, request.headers["anthropic-version"])
        if count_tokens(body) > self.context:
            raise Refusal(f"prompt is too long: {count_tokens(body)} tokens > {self.context} maximum")
        message = self._message(body)
        if not body.get("stream"):
            return web.json_response(message)
        count, error = self.breaks.pop(0) if self.breaks else (None, None)
        response = await open_event_stream(request)
        for event in [*list(events_of(message))[:count], *([error] if error else [])]:
            await response.write(f"event: {event['type']}\ndata: {compact_json(event)}\n\n".encode())
            for _ in range(self.pings if event.get("content_block", {}).get("type") == "thinking" else 0):
                await asyncio.sleep(0.1)
                await response.write(b'event: ping\ndata: {"type":"ping"}\n\n')
        if count is not None and not error:
            await drop_connection(request)
        return response

    def _message(self, body):
        last = body["messages"][-1]
        content, reason, sequence = copy.deepcopy(self.extra_blocks), "end_turn", None
        if thinks(body):
            default = "omitted" if MODELS[body["model"]].is_new else "summarized"
            shown = "" if body.get("thinking", {}).get("display", default) == "omitted" else THOUGHT
            content.append({"type": "thinking", "thinking": shown, "signature": signature(shown) + binding(body)})
        has_result = any(block["type"] == "tool_result" for block in blocks_of(last))
        if body.get("tools") and body.get("tool_choice") != {"type": "none"} and not has_result:
            name = body.get("tool_choice", {}).get("name") or body["tools"][0]["name"]
            content.append({"type": "tool_use", "id": "toolu_01", "name": name, "input": {"city": "Paris"}})
            reason = "tool_use"
        else:
            text = '{"city": "Paris"}' if "format" in body.get("output_config", {}) else self.text
            if last["role"] == "assistant":
                text = text.removeprefix("".join(block["text"] for block in blocks_of(last)))
            if sequence := next((stop for stop in body.get("stop_sequences", ()) if stop in text), None):
                text, reason = text.partition(sequence)[0], "stop_sequence"
            if len(tokenize(text)) > body["max_tokens"]:
                text, reason, sequence = "".join(tokenize(text)[: body["max_tokens"]]), "max_tokens", None
            content.append({"type": "text", "text": text})
        written = sum(len(tokenize(block.get("text", "call"))) for block in content)
        return {
            "id": "msg_01Simulated",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": self.stop_reason or reason,
            "stop_sequence": sequence,
            "usage": {"input_tokens": count_tokens(body), "output_tokens": written, **self.cache},
        }


def blocks_of(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def thinks(body):
    if "thinking" not in body:
        return MODELS[body["model"]].thinks_unasked
    return body["thinking"].get("type") in ("enabled", "adaptive")


def count_tokens(body):
    return len(tokenize(json.dumps([body.get("system"), body["messages"], body.get("tools")])))


def check_request(body, fields, headers):
    allowed = fields | ({"context_management"} if BETA in headers.get("anthropic-beta", "").split(",") else set())
    for name in body.keys() - allowed:
        raise Refusal(f"{name}: Extra inputs are not permitted")
    if body["model"] not in MODELS:
        raise Refusal(f"model: {body['model']}", 404, "not_found_error")
    unanswered = []
    ids = [block["id"] for message in body["messages"] for block in blocks_of(message) if block["type"] == "tool_use"]
    if len(ids) > len(set(ids)):
        raise Refusal("messages: `tool_use` ids must be unique")
    for number, message in enumerate(body["messages"]):
        where, blocks = f"messages.{number}", blocks_of(message)
        if message.keys() != {"role", "content"} or message["role"] not in ("user", "assistant") or not blocks:
            raise Refusal(f"{where}: needs a role of user or assistant, non-empty content and nothing else")
        for block in blocks:
            check_block(block, where, binding(body))
        if sorted(block.get("tool_use_id", "") for block in blocks[: len(unanswered)]) != sorted(unanswered):
            raise Refusal(f"{where}: `tool_use` ids were found without `tool_result` blocks immediately after")
        unanswered = [block["id"] for block in blocks if block["type"] == "tool_use"]
    for tool in body.get("tools", ()):
        if "type" not in tool and tool["input_schema"].get("type") != "object":
            raise Refusal("tools.0.custom.input_schema.type: Field required")
    for fault in faults_in_tools_and_format(body):
        raise Refusal(fault)
    if (marks := json.dumps(body).count('"cache_control": {')) > 4:
        raise Refusal(f"A maximum of 4 blocks with cache_control may be provided. Found {marks}.")


def check_block(block, where, bound_to):
    kind = block["type"]
    if kind not in BLOCKS:
        raise Refusal(f"{where}: Input tag '{kind}' found using 'type' does not match any of the expected tags")
    if kind == "text" and not block["text"].strip():
        raise Refusal("messages: text content blocks must contain non-whitespace text")
    if kind == "thinking" and not block.get("signature", "").startswith(signature(block["thinking"])):
        raise Refusal(f"{where}.content.0: Invalid `signature` in `thinking` block")
    if kind == "thinking" and "." in block["signature"] and not block["signature"].endswith(bound_to):
        raise Refusal(f"{where}.content.0: The `thinking` block is bound to a different conversation.")
    if kind == "image" and not re.fullmatch(
        "image/(jpeg|png|gif|webp)", block["source"].get("media_type", "image/png")
    ):
        raise Refusal(f"{where}.content.0.image.source.base64.media_type: Input should be 'image/jpeg' or another")
    if kind == "tool_use" and not (re.fullmatch(r"[a-zA-Z0-9_-]+", block["id"]) and isinstance(block["input"], dict)):
        raise Refusal(f"{where}.content.0.tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'")


def check_generation(body, version):
    model, last, thinking = MODELS[body["model"]], body["messages"][-1], body.get("thinking", {})
    if "max_tokens" not in body:
        raise Refusal("max_tokens: Field required")
    if body["max_tokens"] > model.max_output:
        raise Refusal(f"max_tokens: {body['max_tokens']} > {model.max_output}, which is the maximum allowed")
    for fault in faults_in_settings(body, version):
        raise Refusal(fault)
    temperature = body.get("temperature", 1)
    if not 0 <= temperature <= 1 or body.keys() >= {"temperature", "top_p"} or (temperature != 1 and thinks(body)):
        raise Refusal("`temperature` has the range 0..1, and cannot be given with `top_p` or thinking")
    if "top_k" in body and thinks(body):
        raise Refusal("`top_k` must be unset when thinking is enabled.")
    if thinking.get("type") == "enabled":
        check_budgeted_thinking(body)
    if last["role"] == "assistant" and (not model.prefills or thinks(body)):
        raise Refusal("This model does not support assistant message prefill.")
    if last["role"] == "assistant" and blocks_of(last)[-1]["text"][-1].isspace():
        raise Refusal("messages: final assistant content cannot end with trailing whitespace")


def check_budgeted_thinking(body):
    if not 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"]:
        raise Refusal("`max_tokens` must be greater than `thinking.budget_tokens`, which is at least 1024")
    if body.get("tool_choice", {}).get("type") in ("any", "tool"):
        raise Refusal("Thinking may not be enabled when tool_choice forces tool use.")
    kinds = [block["type"] for message in body["messages"][-2:-1] for block in blocks_of(message)]
    if "tool_use" in kinds and "thinking" not in kinds[0]:
        raise Refusal(f"messages.1.content.0.type: Expected `thinking` or `redacted_thinking`, but found `{kinds[0]}`.")


def events_of(message):
    start = {
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": message["usage"] | {"output_tokens": 1},
    }
    yield {"type": "message_start", "message": message | start}
    yield {"type": "ping"}
    for index, block in enumerate(message["content"]):
        emptied, deltas = pieces_of(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | emptied}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = {name: message[name] for name in ("stop_reason", "stop_sequence")}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": message["usage"]["output_tokens"]}}
    yield {"type": "message_stop"}


def pieces_of(block):
    """The fields that a block's first event leaves empty, and the deltas that fill them."""
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": token} for token in tokenize(block["text"])]
    if block["type"] == "thinking":
        deltas = [{"type": "thinking_delta", "thinking": token} for token in tokenize(block["thinking"])]
        return {"thinking": "", "signature": ""}, [
            *deltas,
            {"type": "signature_delta", "signature": block["signature"]},
        ]
    if "input" in block:
        pieces = ["", *tokenize(json.dumps(block["input"]))]
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    return {}, []
