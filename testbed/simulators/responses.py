"""One OpenAI account's Responses API, built from its SDK and from reported refusals, and its chat route's refusals."""

import base64
import json
import re
import secrets
from dataclasses import dataclass, field

from aiohttp import web

from testbed.scripted import answer
from testbed.simulators.common import (
    ANSWER,
    SeenRequest,
    compact_json,
    drop_connection,
    open_event_stream,
    record_into,
    tokenize,
)

PLAIN, REASONER, PRO, OLD_PRO, CODEX = "gpt-4.1", "gpt-6-sol", "gpt-5-pro", "gpt-5.2-pro", "gpt-5.3-codex"
OLD_REASONER = "gpt-5.4"
NOT_ON_CHAT = {
    PRO: "This model is only supported in v1/responses and not in v1/chat/completions.",
    CODEX: "This model is not supported in the v1/chat/completions endpoint. Use the v1/responses endpoint instead.",
    OLD_PRO: "This is not a chat model and thus not supported in the v1/chat/completions endpoint. "
    "Did you mean to use v1/completions?",
}
THOUGHT = "They ask about a place."
EFFORTS = ("none", "low", "medium", "high", "xhigh")
FIELDS = {
    *("model", "input", "instructions", "stream", "stream_options", "store", "include", "metadata", "user"),
    *("tools", "tool_choice", "parallel_tool_calls", "max_tool_calls", "text", "reasoning", "max_output_tokens"),
    *("temperature", "top_p", "top_logprobs", "truncation", "safety_identifier", "prompt_cache_key", "service_tier"),
    *("conversation", "prompt", "moderation", "prompt_cache_options", "access_programs", "context_management"),
}
ID_PREFIXES = {"message": "msg", "function_call": "fc", "custom_tool_call": "ctc", "reasoning": "rs"}


class Refusal(Exception):
    def __init__(self, message, status=400, code=None, param=None):
        self.status = status
        self.error = {"message": message, "type": "invalid_request_error", "param": param, "code": code}


@dataclass
class ResponsesSimulator:
    """It answers `text`, or calls the first tool unless the last item is a result. `refusals` are used once each."""

    key: str = "sk-simulated"  # which is also the account
    text: str = ANSWER
    context: int = 1000
    compacts: bool = True  # or else it ignores the trigger
    extra_items: list = field(default_factory=list)
    extra_fields: dict = field(default_factory=dict)  # of the response
    refusals: list = field(default_factory=list)
    late_refusals: list = field(default_factory=list)  # these follow the 200
    breaks: list = field(default_factory=list)  # for each of the next streams: after how many events it is cut
    requests: list[SeenRequest] = field(default_factory=list)

    def app(self):
        app = web.Application(middlewares=[record_into(self.requests), self._guard])
        app.router.add_post("/v1/responses", self._responses)
        app.router.add_post("/v1/chat/completions", self._chat)
        return app

    def encrypt(self, item_id):
        return "gAAAA" + base64.urlsafe_b64encode(json.dumps([self.key, item_id]).encode()).decode()

    @web.middleware
    async def _guard(self, request, handler):
        try:
            if request.headers.get("Authorization") != f"Bearer {self.key}":
                raise Refusal("Incorrect API key provided", 401, "invalid_api_key")
            if self.refusals and request.method == "POST":
                raise self.refusals.pop(0)
            return await handler(request)
        except Refusal as refusal:
            return web.json_response({"error": refusal.error}, status=refusal.status)

    async def _chat(self, request):
        body = await request.json()
        if body["model"] in NOT_ON_CHAT:
            raise Refusal(NOT_ON_CHAT[body["model"]], 404, param="model")
        if body["model"] == REASONER and body.get("tools") and body.get("reasoning_effort") != "none":
            raise Refusal(
                f"Function tools with reasoning_effort are not supported for {REASONER} in /v1/chat/completions. "
                "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
                param="reasoning_effort",
            )
        if body["model"] == OLD_REASONER and body.get("tools") and body.get("reasoning_effort", "none") != "none":
            raise Refusal(
                f"Function tools with reasoning_effort are not supported for {OLD_REASONER} in /v1/chat/completions. "
                "Please use /v1/responses instead.",
                param="reasoning_effort",
            )
        return await answer(request, body)

    async def _responses(self, request):
        body = await request.json()
        check_settings(body)
        items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        check_items(items)
        for item in items:
            self._decrypt(item)
        response, late = self._response(body, items), self.late_refusals.pop(0) if self.late_refusals else None
        if response["usage"]["input_tokens"] > self.context:
            late = Refusal("Your input exceeds the context window of this model.", code="context_length_exceeded")
            if not body.get("stream"):
                raise late
        if late:
            failure = {name: late.error[name] for name in ("code", "message")}
            response |= {"status": "failed", "error": failure, "output": [], "usage": None}
        if not body.get("stream"):
            return web.json_response(response)
        count = self.breaks.pop(0) if self.breaks else None
        stream = await open_event_stream(request)
        for number, event in enumerate(list(events_of(response))[:count]):
            data = compact_json(event | {"sequence_number": number})
            await stream.write(f"event: {event['type']}\ndata: {data}\n\n".encode())
        if count is not None:
            await drop_connection(request)
        return stream

    def _decrypt(self, item):
        if not (encrypted := item.get("encrypted_content")):
            return
        try:
            account, item_id = json.loads(base64.urlsafe_b64decode(encrypted.removeprefix("gAAAA")))
        except ValueError:
            problem = "it could not be decrypted or parsed"
        else:
            problem = "item_id did not match the target item id" if item.get("id", item_id) != item_id else None
            problem = "organization_id did not match the target organization" if account != self.key else problem
        if problem:
            raise Refusal(f"The encrypted content could not be verified: {problem}.", code="invalid_encrypted_content")

    def _encrypted_item(self, kind, prefix):
        item_id = f"{prefix}_{secrets.token_hex(8)}"
        return {"id": item_id, "type": kind, "encrypted_content": self.encrypt(item_id)}

    def _response(self, body, items):
        output = self._output(body, items)
        thinking = 5 * sum(item["type"] == "reasoning" for item in output)
        tokens = tokenize(output[-1]["content"][0]["text"] if output[-1]["type"] == "message" else "call")
        is_cut = len(tokens) > body.get("max_output_tokens", len(tokens))
        if is_cut:
            tokens = tokens[: body["max_output_tokens"]]
            output[-1]["content"][0]["text"], output[-1]["status"] = "".join(tokens), "incomplete"
        read = len(tokenize(json.dumps([body.get("instructions"), items, body.get("tools")])))
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 2, "cache_write_tokens": 0},
            "output_tokens": len(tokens) + thinking,
            "output_tokens_details": {"reasoning_tokens": thinking},
            "total_tokens": read + len(tokens) + thinking,
        }
        return {
            "id": f"resp_{secrets.token_hex(8)}",
            "object": "response",
            "created_at": 1,
            "status": "incomplete" if is_cut else "completed",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "model": body["model"],
            "output": output,
            "usage": usage,
            "store": body.get("store", True),
            "tools": body.get("tools", []),
            "service_tier": body.get("service_tier", "default"),
        } | self.extra_fields

    def _output(self, body, items):
        if self.compacts and items[-1].get("type") == "compaction_trigger":
            return [self._encrypted_item("compaction", "cmp")]
        output, reasoning = [], body.get("reasoning", {})
        if body["model"] != PLAIN and reasoning.get("effort") != "none":
            summary = [{"type": "summary_text", "text": THOUGHT}] if reasoning.get("summary") else []
            output.append(self._encrypted_item("reasoning", "rs") | {"summary": summary})
        output += self.extra_items
        tools = [tool for tool in body.get("tools", ()) if tool["type"] in ("function", "custom")]
        choice, suffix = body.get("tool_choice"), secrets.token_hex(8)
        if tools and choice != "none" and not items[-1].get("type", "").endswith("_output"):
            call = {"status": "completed", "call_id": f"call_{suffix}", "name": tools[0]["name"]}
            if tools[0]["type"] == "custom":
                return [*output, call | {"id": f"ctc_{suffix}", "type": "custom_tool_call", "input": "Paris"}]
            return [*output, call | {"id": f"fc_{suffix}", "type": "function_call", "arguments": '{"city":"Paris"}'}]
        text = '{"city": "Paris"}' if "schema" in body.get("text", {}).get("format", {}) else self.text
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        message = {"id": f"msg_{suffix}", "type": "message", "role": "assistant", "status": "completed"}
        return [*output, message | {"phase": "final_answer", "content": [part]}]


def check_settings(body):
    if body["model"] not in (PLAIN, REASONER, OLD_REASONER, *NOT_ON_CHAT):
        raise Refusal(f"The model `{body['model']}` does not exist.", 404, "model_not_found")
    if "previous_response_id" in body:
        raise Refusal("Previous response not found.", code="previous_response_not_found")
    for name in body.keys() - FIELDS:
        raise Refusal(f"Unknown parameter: '{name}'.", code="unknown_parameter", param=name)
    if body.get("max_output_tokens", 16) < 16:
        raise Refusal("Invalid 'max_output_tokens': Expected a value >= 16.", param="max_output_tokens")
    effort = body.get("reasoning", {}).get("effort")
    if effort and body["model"] == PLAIN:
        message = "Unsupported parameter: 'reasoning.effort' is not supported with this model."
        raise Refusal(message, code="unsupported_parameter", param="reasoning.effort")
    if effort and effort not in EFFORTS:
        message = f"Unsupported value: '{effort}' is not supported with the '{body['model']}' model."
        listed = ", ".join(map(repr, EFFORTS))
        raise Refusal(f"{message} Supported values are: {listed}.", code="unsupported_value", param="reasoning.effort")
    for name in ("temperature", "top_p"):
        if name in body and body["model"] != PLAIN and effort != "none":
            raise Refusal(f"Unsupported parameter: '{name}' is not supported with this model.", param=name)
    for position, tool in enumerate(body.get("tools", ())):
        if tool["type"] in ("function", "custom") and not re.fullmatch(r"[\w-]{1,64}", tool.get("name", "")):
            raise Refusal(f"Invalid 'tools[{position}].name': string too long.", param=f"tools[{position}].name")
    wanted = body.get("text", {}).get("format", {})
    if wanted.get("type") == "json_schema" and not {"name", "schema"} <= wanted.keys():
        raise Refusal("Missing required parameter: 'text.format.name'.", param="text.format.name")


def check_items(items):
    calls = set()
    for position, item in enumerate(items):
        kind, where = item.get("type", "message" if "role" in item else "item_reference"), f"input[{position}]"
        if kind == "reasoning" and item.get("content"):
            message = f"Invalid '{where}.content': array too long. Expected an array with maximum length 0."
            raise Refusal(message, code="array_above_max_length")
        if kind == "item_reference" or (kind == "reasoning" and not item.get("encrypted_content")):
            raise Refusal(f"Item with id '{item.get('id')}' not found.", 404)
        if kind == "reasoning" and (position + 1 == len(items) or items[position + 1].get("role") == "user"):
            raise Refusal("Item of type 'reasoning' was provided without its required following item.")
        if "id" in item and not item["id"].startswith(prefix := ID_PREFIXES.get(kind, "")):
            raise Refusal(f"Invalid '{where}.id'. Expected an ID that begins with '{prefix}'.")
        if kind == "function_call" and "id" in item and items[position - 1].get("type") in (None, "message"):
            raise Refusal(f"Item '{item['id']}' was provided without its required 'reasoning' item.")
        if len(item.get("call_id", "")) > 64:
            raise Refusal(f"Invalid '{where}.call_id': string too long.")
        if kind.endswith("_call_output") and item["call_id"] not in calls:
            raise Refusal(f"No tool call found for function call output with call_id {item['call_id']}.")
        calls.add(item.get("call_id"))
        if kind == "message" and isinstance(item["content"], list):
            check_parts(item, where)


def check_parts(message, where):
    is_assistants = message["role"] == "assistant"
    for part in message["content"]:
        taken = ("output_text", "refusal") if is_assistants else ("input_text", "input_image", "input_file")
        if part["type"] not in taken or not isinstance(part.get("image_url", ""), str):
            raise Refusal(f"Invalid value: '{part['type']}'.", code="invalid_value", param=f"{where}.content")


def events_of(response):
    start = response | {"status": "in_progress", "output": [], "usage": None, "error": None, "service_tier": "auto"}
    yield {"type": "response.created", "response": start}
    yield {"type": "response.in_progress", "response": start}
    for index, item in enumerate(response["output"]):
        emptied, events = pieces_of(item)
        yield {"type": "response.output_item.added", "output_index": index, "item": item | emptied}
        for kind, fields in events:
            yield {"type": f"response.{kind}", "output_index": index, "item_id": item["id"], **fields}
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    if response["error"]:
        yield {"type": "error", "error": response["error"]}
    yield {"type": f"response.{response['status']}", "response": response}


def pieces_of(item):
    """The fields that an item's first event leaves empty, and the events that fill them."""
    if item["type"] == "message":
        (part,), place = item["content"], {"content_index": 0}
        return {"content": [], "status": "in_progress"}, [
            ("content_part.added", place | {"part": part | {"text": ""}}),
            *text_events("output_text", "text", part["text"], place | {"logprobs": []}),
            ("content_part.done", place | {"part": part}),
        ]
    if item["type"] == "reasoning":
        texts, place = (part["text"] for part in item["summary"]), {"summary_index": 0}
        events = [one for text in texts for one in text_events("reasoning_summary_text", "text", text, place)]
        return {"summary": [], "encrypted_content": item["encrypted_content"][:9]}, events
    if item["type"] == "function_call":
        return {"arguments": ""}, text_events("function_call_arguments", "arguments", item["arguments"], {})
    if item["type"] == "custom_tool_call":
        return {"input": ""}, text_events("custom_tool_call_input", "input", item["input"], {})
    if item["type"] == "image_generation_call":
        partial = {"partial_image_index": 0, "partial_image_b64": "cGFydGlhbA=="}
        return {"result": None}, [("image_generation_call.partial_image", partial)]
    return {}, [(f"{item['type']}.in_progress", {})] if item["type"].endswith("_call") else []


def text_events(stem, name, text, fields):
    deltas = [(f"{stem}.delta", fields | {"delta": token, "obfuscation": "xx"}) for token in tokenize(text)]
    return [*deltas, (f"{stem}.done", fields | {name: text})]
