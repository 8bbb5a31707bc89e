"""The providers of OpenAI's format, each with its own refusals and its own way of answering.

It calls the first tool until a result comes, and otherwise says `ANSWER`. The model `thinker` reasons first.
"""

import base64
from dataclasses import dataclass, field

from aiohttp import web

from testbed.simulators import providers_rules as rules
from testbed.simulators.common import ANSWER, SeenRequest, compact_json, open_event_stream, record_into, tokenize
from testbed.simulators.providers_rules import PLAIN_MODEL, REASONING_MODEL, SIGNATURE, Refusal

KEY = "sk-simulated"
CONTEXT = 4096
SPEECH = b"ID3 spoken words"
THOUGHT = "France has one capital."
BASE_PATHS = {
    **dict.fromkeys(("vllm", "sglang", "lmstudio", "openai", "mistral", "xai"), "/v1"),
    **dict.fromkeys(("azure", "groq", "bedrock"), "/openai/v1"),
    "openrouter": "/api/v1",
    "gemini": "/v1beta/openai",
    "deepseek": "",
}
LENGTH_FIELDS = {
    "vllm": "max_model_len",
    "sglang": "max_model_len",
    "openrouter": "context_length",
    "groq": "context_window",
    "mistral": "max_context_length",
}
_MODELS = (REASONING_MODEL, PLAIN_MODEL)
_REASONING_FIELDS = {
    **dict.fromkeys(("vllm", "groq", "openrouter"), "reasoning"),
    **dict.fromkeys(("sglang", "lmstudio", "deepseek", "xai"), "reasoning_content"),
}
_CALL_IDS = {"mistral": "D681PevKs", "vllm": "chatcmpl-tool-" + "0123456789abcdef" * 2, "sglang": "functions.weather:0"}
_ENVELOPE = {"id": "chatcmpl-simulated", "created": 1, "model": "simulated"}


@dataclass
class ProviderSimulator:
    name: str
    requests: list[SeenRequest] = field(default_factory=list)

    def app(self):
        app = web.Application(middlewares=[record_into(self.requests), self._guard])
        app.router.add_post(f"{BASE_PATHS[self.name]}/chat/completions", self._chat)
        app.router.add_get(f"{BASE_PATHS[self.name]}/models", self._models)
        if self.name == "deepseek":
            app.router.add_post("/beta/chat/completions", self._chat)
        if self.name == "mistral":
            app.router.add_post("/v1/embeddings", self._embeddings)
            app.router.add_post("/v1/audio/speech", self._speech)
        if self.name == "lmstudio":
            app.router.add_get("/api/v1/models", self._loaded_models)
        return app

    @web.middleware
    async def _guard(self, request, handler):
        try:
            if request.headers.get("Authorization") != f"Bearer {KEY}":
                raise rules.BAD_KEY.get(self.name, rules.nested(401, "Invalid API Key", code="invalid_api_key"))
            return await handler(request)
        except Refusal as refusal:
            return web.json_response(refusal.body, status=refusal.status)

    async def _models(self, request):
        prefix = "models/" if self.name == "gemini" else ""
        length = {LENGTH_FIELDS[self.name]: CONTEXT} if self.name in LENGTH_FIELDS else {}
        entries = [{"id": prefix + name, "object": "model"} | length for name in _MODELS]
        return web.json_response({"object": "list", "data": entries})

    async def _loaded_models(self, request):
        instance = {"id": REASONING_MODEL, "config": {"context_length": CONTEXT}}
        model = {"key": REASONING_MODEL, "max_context_length": 131072, "loaded_instances": [instance]}
        return web.json_response({"models": [model]})

    async def _embeddings(self, request):
        body = await request.json()
        rules.check_mistral_fields(body, "output_dimension", "encoding_format")
        vector = [0.5] * body.get("output_dimension", 8)
        return web.json_response({"data": [{"embedding": vector}], "usage": {"prompt_tokens": 1}})

    async def _speech(self, request):
        rules.check_mistral_fields(await request.json(), "voice_id", "response_format")
        return web.json_response({"audio_data": base64.b64encode(SPEECH).decode()})

    async def _chat(self, request):
        body = await request.json()
        if body["model"] not in _MODELS:
            raise rules.UNKNOWN_MODEL.get(self.name, rules.nested(404, "It does not exist.", code="model_not_found"))
        rules.check_tool_names(self.name, body)
        try:
            if check := rules.CHECKS.get(self.name):
                check(body)
        except Refusal as refusal:
            if self.name != "sglang" or not body.get("stream"):
                raise
            response = await open_event_stream(request)  # its template's error comes after the 200
            await response.write_eof(f"data: {compact_json(refusal.body)}\n\n".encode())
            return response
        if self.name == "deepseek" and body["messages"][-1].get("prefix") and not request.path.startswith("/beta"):
            raise rules.nested(400, "prefix is only available when using beta api")
        if len(tokenize(compact_json(body["messages"]))) <= CONTEXT:
            deltas, usage = self._deltas(body), self._usage()
        elif self.name == "lmstudio":
            deltas, usage = [{"content": ""}], {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
        elif self.name == "openrouter" and {"id": "context-compression", "enabled": False} not in body.get(
            "plugins", ()
        ):
            deltas, usage = [{"content": "An answer to half of the prompt."}], self._usage()
        else:
            raise rules.OVERFLOW.get(self.name, rules.nested(400, "Too long.", code="context_length_exceeded"))
        reason = "tool_calls" if "tool_calls" in deltas[-1] else "stop"
        if body.get("stream"):
            return await self._stream(request, deltas, "stop" if self.name == "gemini" else reason, usage)
        choice = {"index": 0, "message": _joined(deltas), "finish_reason": reason}
        return web.json_response(_ENVELOPE | {"object": "chat.completion", "choices": [choice], "usage": usage})

    def _deltas(self, body):
        last = body["messages"][-1]
        if last["role"] == "assistant" and self._continues(body):
            said = ANSWER if self.name == "mistral" else ANSWER.removeprefix(last["content"])
            return [{"content": token} for token in tokenize(said)]
        deltas = self._thoughts() if body["model"] == REASONING_MODEL else []
        if not body.get("tools") or any(message["role"] == "tool" for message in body["messages"]):
            return deltas + [{"content": token} for token in tokenize(ANSWER)]
        function = {"name": body["tools"][0]["function"]["name"], "arguments": '{"city":"Paris"}'}
        call = {"index": 0, "id": _CALL_IDS.get(self.name, "call_1"), "type": "function", "function": function}
        if self.name == "gemini":
            call["extra_content"] = {"google": {"thought_signature": SIGNATURE}}
        return [*deltas, {"tool_calls": [call]}]

    def _continues(self, body):
        if self.name in ("vllm", "sglang"):
            return body.get("continue_final_message")
        if self.name in ("mistral", "deepseek"):
            return body["messages"][-1].get("prefix")
        return self.name in ("groq", "openrouter")

    def _thoughts(self):
        tokens = tokenize(THOUGHT)
        if self.name == "mistral":
            return [{"content": [{"type": "thinking", "thinking": [{"type": "text", "text": one}]}]} for one in tokens]
        if self.name == "bedrock":
            return [{"content": f"<reasoning>{token}</reasoning>"} for token in tokens]
        return [{_REASONING_FIELDS[self.name]: token} for token in tokens] if self.name in _REASONING_FIELDS else []

    def _usage(self):
        """100 tokens in and 30 out, of which 20 are reasoning, as each provider counts them."""
        usage = {"prompt_tokens": 100, "completion_tokens": 30, "total_tokens": 130}
        reasoning = {"completion_tokens_details": {"reasoning_tokens": 20}}
        own = {
            "deepseek": {"prompt_cache_hit_tokens": 64, "prompt_cache_miss_tokens": 36},
            "gemini": {"completion_tokens": 10},
            "openrouter": {"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.25}},
            "xai": reasoning | {"completion_tokens": 10, "cost_in_usd_ticks": 5 * 10**9},
        }
        return usage | own.get(self.name, reasoning)

    async def _stream(self, request, deltas, reason, usage):
        deltas = [{"role": "assistant", "content": ""}, *deltas]
        choices = [{"index": 0, "delta": delta, "finish_reason": None} for delta in deltas]
        choices.append({"index": 0, "delta": {}, "finish_reason": reason})
        chunks = [{"choices": [choice]} for choice in choices] + [{"choices": [], "usage": usage}]
        if self.name == "azure":
            chunks.insert(0, {"id": "", "choices": [], "prompt_filter_results": []})
        response = await open_event_stream(request)
        for chunk in chunks:
            data = compact_json(_ENVELOPE | {"object": "chat.completion.chunk"} | chunk)
            await response.write(f"data: {data}\n\n".encode())
        await response.write_eof(b"data: [DONE]\n\n")
        return response


def _joined(deltas):
    message = {"role": "assistant", "content": None}
    for name in {name for delta in deltas for name in delta}:
        values = [delta[name] for delta in deltas if name in delta]
        if name == "tool_calls":
            message[name] = [{key: value for key, value in call.items() if key != "index"} for call in values[0]]
        elif all(type(value) is str for value in values):
            message[name] = "".join(values)
        else:
            parts = ([{"type": "text", "text": value}] if type(value) is str else value for value in values)
            message[name] = [part for some in parts for part in some]
    return message
