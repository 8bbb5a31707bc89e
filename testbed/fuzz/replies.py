"""Each type of upstream: the ways to configure it, and valid replies to each of its routes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from gateway.core.jsonio import dumps
from gateway.upstreams.providers.table import PROVIDERS
from testbed.fuzz.rig import MODEL
from testbed.simulators.responses import events_of


def _whole(value):
    return [dumps(value)]


def sse(events):
    return [b"data: %b\n\n" % (b"[DONE]" if event == "[DONE]" else dumps(event)) for event in events]


def _typed_sse(events):
    names = (str(event.get("type") if type(event) is dict else "").encode() for event in events)
    return [b"event: %b\ndata: %b\n\n" % (name, dumps(event)) for name, event in zip(names, events, strict=True)]


def _text_sse(events):
    """Each event is a name and its data, which is sent unescaped where it is text."""
    pairs = (pair for event in events if type(event) is dict for pair in event.items())
    return [
        b"event: %b\ndata: %b\n\n" % (name.encode(), data.encode() if type(data) is str else dumps(data))
        for name, data in pairs
    ]


def _lines(events):
    return [dumps(event) + b"\n" for event in events]


class Seed(NamedTuple):
    value: Any  # a document, or a list of events
    encode: Callable[[Any], list[bytes]] = _whole
    status: int = 200

    @property
    def is_stream(self):
        return self.encode is not _whole


class Family(NamedTuple):
    """The upstreams that one adapter serves."""

    settings: list[dict]
    routes: dict[str, list[Seed]]  # by the end of the path; the first that matches
    refusals: list[Seed]
    sources: tuple[str, ...]  # of the adapter
    usual_routes: tuple[str, ...] = ()  # of clients, where those reach more of it than others do


def _upstream(kind, name="model", **model):
    return {"type": kind, "models": {MODEL: {"name": name, "price": {"input": 1, "output": 2}, **model}}}


def _refusals(*messages, status=400):
    return [
        Seed({"error": {"message": message, "type": "invalid_request_error"}}, status=status) for message in messages
    ]


_WORDS = ("Hello", " wor", "ld", "!", " END")
_TEXT = "".join(_WORDS)
_FRAGMENTS = ('{"city"', ': "Oslo"}')
_INITIAL = [{"role": "system", "content": "Be kind"}, {"role": "user", "content": "Hi"}]
_SETTINGS = {"defaults": {"stop": "END", "top_k": 3}, "overrides": {"max_tokens": 40}, "initial_messages": _INITIAL}

# OpenAI's format

_ENVELOPE = {"id": "c1", "object": "chat.completion", "created": 1, "model": "model", "system_fingerprint": None}
_USAGE = {"prompt_tokens": 3, "completion_tokens": 5, "total_tokens": 8}
_RICH_USAGE = _USAGE | {
    "total_tokens": 10,
    "prompt_tokens_details": {"cached_tokens": 1, "cache_write_tokens": 1, "audio_tokens": 1},
    "completion_tokens_details": {"reasoning_tokens": 2},
    "prompt_cache_hit_tokens": 1,
    "cost": 0.1,
    "cost_in_usd_ticks": 9,
    "is_byok": True,
    "service_tier": "priority",
    "cost_details": {"upstream_inference_cost": 0.2},
}
_TIMINGS = {"timings": {"cache_n": 1, "prompt_n": 2, "predicted_n": 5, "predicted_ms": 0.001}}
_TOKEN = {"token": "Hello", "logprob": -0.5, "bytes": [72]}
_LOGPROBS = {"content": [_TOKEN | {"top_logprobs": [_TOKEN]}]}
_CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": "".join(_FRAGMENTS)}}
_SIGNED = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
_DETAILS = [{"type": "reasoning.text", "text": "Hm", "signature": "c2ln", "index": 0}]
_PARTS = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, {"type": "text", "text": _TEXT}]


def _completion(usage=_USAGE, **choice):
    return Seed(_ENVELOPE | _TIMINGS | {"choices": [{"index": 0, "finish_reason": "stop"} | choice], "usage": usage})


def _chat(finish="stop", **message):
    return _completion(_RICH_USAGE, message={"role": "assistant"} | message, finish_reason=finish, logprobs=_LOGPROBS)


def _stream(choices):
    chunks = [_ENVELOPE | {"choices": [{"index": 0, "finish_reason": None} | choice]} for choice in choices]
    return Seed([*chunks, _ENVELOPE | _TIMINGS | {"choices": [], "usage": _RICH_USAGE}, "[DONE]"], sse)


def _deltas(*deltas, finish="stop"):
    deltas = ({"role": "assistant", "content": ""}, *deltas)
    return _stream([*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish}])


def _call_deltas(index, **extra):
    first = _CALL | extra | {"index": index, "function": {"name": "weather", "arguments": ""}}
    calls = [first, *({"index": index, "function": {"arguments": text}} for text in _FRAGMENTS)]
    return [{"tool_calls": [call]} for call in calls]


_CONTENT = [{"content": word} for word in _WORDS]
_FILTERED = {"delta": {}, "finish_reason": "content_filter", "content_filter_results": {"hate": {"filtered": True}}}
_OPENAI_ROUTES = {
    "/chat/completions": [
        _chat(content=_TEXT),
        _chat(content=f"<think>Hm</think>{_TEXT}", refusal="No", annotations=[], finish="length"),
        _chat(content=_PARTS, reasoning_details=_DETAILS),
        _chat(content=None, reasoning="Hm", tool_calls=[_CALL, _CALL | _SIGNED], finish="tool_calls"),
        _deltas(*_CONTENT),
        _deltas({"reasoning_content": "Hm"}, {"reasoning": "m", "reasoning_details": _DETAILS}, *_CONTENT),
        _deltas({"content": "<thi"}, {"content": "nk>Hm</"}, {"content": "think>"}, {"content": _PARTS}),
        _deltas(*_call_deltas(0), _CONTENT[0], *_call_deltas(1, **_SIGNED), finish="tool_calls"),
        _deltas({"refusal": "No"}, {"audio": {"transcript": "No"}}, {"function_call": _CALL["function"]}),
        _stream(
            [{"delta": _CONTENT[0], "logprobs": _LOGPROBS, "finish_reason": "eos", "stop_reason": "END"}, _FILTERED]
        ),
        _stream([{"index": index, "delta": _CONTENT[0], "finish_reason": "stop"} for index in (0, 1)]),
        Seed([*_deltas(*_CONTENT).value[:3], {"error": {"message": "Busy", "code": 503}}], sse),
    ],
    "/completions": [
        _completion(text=_TEXT, logprobs=_LOGPROBS),
        _stream([*({"text": word} for word in _WORDS), {"text": "", "finish_reason": "length"}]),
        _stream([{"index": index, "text": "Hi", "logprobs": _LOGPROBS, "finish_reason": "stop"} for index in (0, 1)]),
    ],
    "/embeddings": [
        Seed({"data": [{"index": 0, "embedding": vector}], "usage": {"prompt_tokens": 1}})
        for vector in ([0.5, 0.25, 1], "AACAPwAAgD8AAIA/")
    ],
    "/api/v1/models": [Seed({"models": [{"loaded_instances": [{"id": "model", "config": {"context_length": 99}}]}]})],
    "/models": [
        Seed(
            {"data": [{"id": "model", "aliases": ["a"], "max_model_len": 99, "status": {"value": state, "preset": ""}}]}
        )
        for state in ("loaded", "unloaded")
    ],
}
_OPENAI_REFUSALS = [
    *_refusals(
        "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        "Unrecognized request arguments supplied: top_k, seed",
        "'messages.2' : property 'reasoning_content' is unsupported",
        "Unsupported value: 'temperature'",
        "This model supports at most 16 completion tokens",
        "Invalid 'messages[2].tool_calls[0].id': string too long. Expected a string with maximum length 40",
        "Function call is missing a thought_signature",
        "Value is not a string: null",
        "Expected last role User or Tool (or Assistant with prefix True)",
        "Unexpected role 'user' after role 'tool'",
        "Conversation roles must alternate",
        "unknown variant `developer`",
        "Missing `reasoning_content` field",
        "This model's maximum context length is 9 tokens",
    ),
    Seed({"detail": [{"type": "extra_forbidden", "loc": ["body", "messages", 2, "reasoning_content"]}]}, status=422),
    Seed([{"error": {"code": 429, "details": [{"retryDelay": "1.5s"}]}}], status=429),
    Seed({"error": {"message": "Broken", "code": "server_error", "param": "a"}}, status=500),
]
_PROPS = {
    "total_slots": 2,
    "default_generation_settings": {"n_ctx": 99},
    "chat_template_caps": {"supports_tools": True},
    "modalities": {"vision": True, "audio": True},
    "is_sleeping": False,
}
_HEALTH = {"/health": [Seed({"status": "ok"})]}
_COUNT = {"/count_tokens": [Seed({"input_tokens": 3})]}
_GPT4ALL_INFO = {"context_length": 99, "tokenizer": {"chat_template": "{{ messages[0].content }}", "bos_token": "<s>"}}
_GPT4ALL_CHUNKS = [
    {"choices": [{"text": word, "finish_reason": "stop" if word == _WORDS[-1] else None}], "usage": _USAGE}
    for word in _WORDS
]

# Anthropic's

_COUNTS = {
    "input_tokens": 3,
    "output_tokens": 5,
    "cache_read_input_tokens": 1,
    "cache_creation_input_tokens": 1,
    "output_tokens_details": {"thinking_tokens": 2},
}
_COUNTS |= {
    "cache_creation": {"ephemeral_1h_input_tokens": 1},
    "server_tool_use": {"web_search_requests": 1},
    "inference_geo": "us",
    "speed": "fast",
    "iterations": [_COUNTS | {"model": "claude-haiku-4-5"}],
}
_MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant", "model": "model", "content": [], "usage": _COUNTS}
_TEXT_BLOCK = {"type": "text", "text": ""}, [{"type": "text_delta", "text": word} for word in _WORDS]
_OTHER_BLOCKS = [
    (
        {"type": "thinking", "thinking": "Hm", "signature": ""},
        [{"type": "thinking_delta", "thinking": "Hm"}, {"type": "signature_delta", "signature": "c2ln"}],
    ),
    ({"type": "redacted_thinking", "data": "AA"}, []),
    (
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}},
        [{"type": "input_json_delta", "partial_json": text} for text in _FRAGMENTS],
    ),
]
_PROVIDERS_BLOCKS = [
    (
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}},
        [{"type": "input_json_delta", "partial_json": text} for text in _FRAGMENTS],
    ),
    ({"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [{"url": "a", "title": "T"}]}, []),
    ({"type": "text", "text": "", "citations": []}, [{"type": "citations_delta", "citation": {"cited_text": "So"}}]),
    ({"type": "compaction", "content": ""}, [{"type": "compaction_delta", "content": "Earlier"}]),
]


def _anthropic_error(message, kind="invalid_request_error"):
    return {"type": "error", "error": {"type": kind, "message": message}}


def _messages(blocks, **stop):
    events = [{"type": "message_start", "message": _MESSAGE}, {"type": "ping"}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": {"output_tokens": 5}}, {"type": "message_stop"}]
    broken = [*events[:5], _anthropic_error("Overloaded", "overloaded_error")]
    whole = _MESSAGE | stop | {"content": [block for block, _ in blocks]}
    return [Seed(whole), Seed(events, _typed_sse), Seed(events, _typed_sse), Seed(broken, _typed_sse)]


_ANTHROPIC_REFUSALS = (
    "max_tokens: 50 > 16",
    "`temperature` is deprecated",
    "Invalid `signature` in `thinking` block",
    "Expected `thinking` or `redacted_thinking`",
    "prompt is too long",
)

_ANTHROPIC_ROUTES = {
    **_COUNT,
    "/messages": [
        *_messages([_TEXT_BLOCK], stop_reason="stop_sequence", stop_sequence="END"),
        *_messages([*_OTHER_BLOCKS, _TEXT_BLOCK], stop_reason="tool_use"),
        *_messages([*_PROVIDERS_BLOCKS, _TEXT_BLOCK], stop_reason="refusal", stop_details={"category": "cyber"}),
    ],
    "/models": [Seed({"data": [{"id": "claude-opus-4-6", "max_input_tokens": 99}]})],
}

# OpenAI's Responses API

_SAID = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": _TEXT, "annotations": []}]}
OUTPUTS = [
    [_SAID],
    [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}], "encrypted_content": "gAAAAB"}, _SAID],
    [
        {"type": "function_call", "call_id": "call_1", "namespace": "box"} | _CALL["function"],
        {"type": "custom_tool_call", "call_id": "call_2", "name": "sh", "input": "ls"},
    ],
    [
        {"type": "web_search_call", "action": {"type": "search", "query": "Rain"}},
        {"type": "mcp_call", "server_label": "tickets", "name": "open", "arguments": "{}", "approval_request_id": "a"},
        {
            "type": "shell_call",
            "call_id": "call_3",
            "environment": {"type": "container_reference", "container_id": "c"},
        },
        {"type": "image_generation_call", "result": "AAAA", "revised_prompt": "Fox"},
        _SAID,
    ],
    [{"type": "compaction", "encrypted_content": "gAAAAB"}],
]
_TOKEN_COUNTS = {
    "input_tokens": 3,
    "output_tokens": 5,
    "input_tokens_details": {"cached_tokens": 1, "image_tokens": 1},
    "output_tokens_details": {"reasoning_tokens": 2},
}
_RESPONSE = {
    "id": "resp_1",
    "status": "completed",
    "error": None,
    "service_tier": "flex",
    "usage": _TOKEN_COUNTS,
    "tool_usage": {"image_gen": _TOKEN_COUNTS, "web_search": {"num_requests": 1}},
}


def _responses(output, **fields):
    whole = _RESPONSE | fields | {"output": [item | {"id": f"item_{place}"} for place, item in enumerate(output)]}
    return [Seed(whole), Seed(list(events_of(whole)), _typed_sse)]


_RESPONSES_ROUTES = {
    "/responses": [
        *(seed for output in OUTPUTS for seed in _responses(output)),
        *_responses([_SAID], status="incomplete", incomplete_details={"reason": "content_filter"}),
        *_responses([], status="failed", error={"code": "rate_limit_exceeded", "message": "try again in 20ms"}),
    ]
}
_RESPONSES_REFUSALS = [
    *_refusals("Item with id 'rs_1' not found", "unknown input item type", "Unsupported parameter: 'temperature'"),
    Seed({"error": {"message": "Supported values are: 'high'", "param": "reasoning.effort"}}, status=400),
    Seed({"error": {"message": "No", "code": "cyber_policy"}}, status=400),
]

# The clouds', which wrap the formats above

_CLOUD_REFUSALS = [
    Seed({"message": "The security token included in the request is invalid"}, status=403),
    Seed({"__type": "ThrottlingException", "Message": "Too many tokens"}, status=429),
    Seed([{"error": {"code": 400, "message": "Invalid argument", "status": "INVALID_ARGUMENT"}}], status=400),
]
_LISTED = [
    ("openai", "openai", "gpt-5"),
    ("anthropic", "anthropic", "claude-opus-4-6"),
    ("gemini", "google", "gemini-2.5-pro"),
]
_ALL_ROUTES = _RESPONSES_ROUTES | _OPENAI_ROUTES | _ANTHROPIC_ROUTES

# Ollama's

_DONE = {"done": True, "done_reason": "stop", "prompt_eval_count": 3, "eval_count": 5}
_OLLAMA_CALL = {"id": "call_1", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
_OLLAMA_MODELS = [Seed({"models": [{"name": "model:latest", "digest": "a", "context_length": 99}]})]
_SHOWN = {"capabilities": ["tools", "vision", "thinking"], "parameters": 'stop "<end>"\nnum_ctx 99'}


def _ollama(field, pieces):
    events = [{field: piece, "done": False, "logprobs": _LOGPROBS["content"]} for piece in pieces]
    return Seed([*events[:-1], events[-1] | _DONE], _lines)


# TGI's

_TGI_INFO = {"model_id": "a/b", "max_total_tokens": 999, "max_stop_sequences": 4, "max_concurrent_requests": 9}
_TGI_TOKENS = [{"id": 1, "text": word, "special": word == _WORDS[-1]} for word in _WORDS]
_TGI_DETAILS = {"finish_reason": "eos_token", "generated_tokens": 5, "input_length": 3}
_TGI_WRAPPED = ('{"function": {"_name": "weather", ', '"city": "Oslo"}}', "</s>")
_TGI_REFUSALS = {
    "validation": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 999. Given: 9 `inputs` tokens",
    "template_error": "Template error: Conversation roles must alternate",
    "overloaded": "Model is overloaded",
}

# Replicate's

_STARTED = {"id": "p1", "status": "starting", "output": None, "error": None}
_SUCCEEDED = {"status": "succeeded", "output": [*_WORDS], "metrics": {"input_token_count": 3, "output_token_count": 5}}
_INPUTS = {
    "prompt": {"type": "string"},
    "system_prompt": {"type": "string"},
    "max_tokens": {"type": "integer", "minimum": 1, "maximum": 99, "default": 9},
    "temperature": {"type": "number", "minimum": 0.01, "maximum": 5},
    "top_k": {"type": "integer"},
    "min_p": {"type": "number"},
    "stop_sequences": {"type": "string", "default": "<end>"},
}
_VERSIONS = [
    {"openapi_schema": {"components": {"schemas": {"Input": {"properties": inputs}}}}}
    for inputs in (_INPUTS, _INPUTS | {"stop_sequences": {"type": "array", "default": ["<end>"], "maxItems": 4}})
]
_OUTPUT = [{"output": word} for word in _WORDS]

FAMILIES = {
    "openai": Family(
        [*map(_upstream, PROVIDERS), _upstream("openai", capabilities={"prefill": True}, **_SETTINGS)],
        _OPENAI_ROUTES,
        _OPENAI_REFUSALS,
        ("upstreams/openai.py", "upstreams/providers/*.py"),
    ),
    "llamacpp": Family(
        [_upstream("llamacpp"), _upstream("llamacpp", **_SETTINGS)],
        _OPENAI_ROUTES | _HEALTH | _COUNT | {"/props": [Seed(_PROPS), Seed(_PROPS | {"role": "router"})]},
        _OPENAI_REFUSALS + _refusals("Failed to parse messages", status=500),
        ("upstreams/openai.py", "upstreams/llamacpp/*.py"),
    ),
    "gpt4all": Family(
        [_upstream("gpt4all-child"), _upstream("gpt4all-child", template="chatml")],
        _OPENAI_ROUTES | {"/info": [Seed(_GPT4ALL_INFO)], "/completions": [Seed(_GPT4ALL_CHUNKS, sse)]},
        _refusals("The prompt is too long") + _refusals("It makes no embeddings", status=501),
        ("upstreams/gpt4all.py",),
    ),
    "anthropic": Family(
        [_upstream("anthropic", "claude-haiku-4-5"), _upstream("anthropic", "claude-opus-4-6", **_SETTINGS)],
        _ANTHROPIC_ROUTES,
        [Seed(_anthropic_error(message), status=400) for message in _ANTHROPIC_REFUSALS],
        ("upstreams/anthropic/*.py",),
    ),
    "responses-api": Family(
        [_upstream(kind, api="responses") for kind in ("openai", "azure", "openrouter", "xai")],
        _ALL_ROUTES,
        _RESPONSES_REFUSALS,
        ("upstreams/responses/*.py", "audit/tool_calls.py"),
        ("/v1/responses", "/v1/responses/compact"),
    ),
    "bedrock": Family(
        [_upstream("bedrock"), _upstream("bedrock", api="responses")],
        _ALL_ROUTES,
        _CLOUD_REFUSALS,
        ("upstreams/openai.py", "upstreams/http.py", "upstreams/providers/*.py"),
    ),
    "vertex": Family(
        [_upstream("vertex", name) for name in ("claude-opus-4-6", "google/gemini-2.5-pro", "meta/llama")],
        _ALL_ROUTES | {"count-tokens:rawPredict": _COUNT["/count_tokens"], "Predict": _ANTHROPIC_ROUTES["/messages"]},
        _CLOUD_REFUSALS,
        ("upstreams/anthropic/*.py", "upstreams/http.py"),
        ("/v1/messages",),
    ),
    "catalogue": Family(
        [{"type": kind, "catalogue": maker, "models": {MODEL: name}} for kind, maker, name in _LISTED],
        _ALL_ROUTES,
        _OPENAI_REFUSALS,
        ("prices/*.py", "upstreams/anthropic/usage.py"),
    ),
    "ollama": Family(
        [_upstream("ollama"), _upstream("ollama", defaults={"options": {"num_ctx": 99}, "keep_alive": 5})],
        {
            "/version": [Seed({"version": "0.13.0"})],
            "/tags": _OLLAMA_MODELS,
            "/ps": _OLLAMA_MODELS,
            "/show": [Seed(_SHOWN)],
            "/chat": [
                _ollama("message", _CONTENT),
                _ollama("message", [{"thinking": "Hm"}, {"tool_calls": [_OLLAMA_CALL]}, {"content": ""}]),
            ],
            "/generate": [_ollama("response", _WORDS)],
            "/embed": [Seed({"embeddings": [[0.5, 0.25, 1]], "prompt_eval_count": 1})],
        },
        [Seed({"error": "the input exceeds the context length"}, status=400)],
        ("upstreams/ollama/*.py",),
    ),
    "tgi": Family(
        [_upstream("tgi"), _upstream("tgi", **_SETTINGS), _upstream("tgi", template="llama2")],
        {
            **_HEALTH,
            "/info": [Seed(_TGI_INFO | {"version": version}) for version in ("2.0.0", "2.4.0", "3.3.7")],
            "/tokenize": [Seed([{"id": 1}])],
            "/generate": [Seed({"generated_text": _TEXT, "details": _TGI_DETAILS | {"tokens": _TGI_TOKENS}})],
            "/generate_stream": [
                Seed(
                    [{"token": token, "details": _TGI_DETAILS if token["special"] else None} for token in _TGI_TOKENS],
                    sse,
                )
            ],
            "/chat/completions": [
                _chat(content=_TEXT),
                _chat(tool_calls=[_CALL]),
                _chat(tool_calls=[{"function": {"name": "tools", "parameters": {"city": "Oslo"}}}]),
                _chat(tool_calls=[{"function": {"name": "no_tool", "arguments": {"content": _TEXT}}}]),
                _deltas(*_CONTENT, finish="eos_token"),
                _deltas(*_call_deltas(0), finish=None),
                _deltas(*({"tool_calls": {"function": {"arguments": text}}} for text in _TGI_WRAPPED)),
            ],
        },
        [Seed({"error": message, "error_type": kind}, status=422) for kind, message in _TGI_REFUSALS.items()],
        ("upstreams/tgi/*.py",),
    ),
    "replicate": Family(
        [_upstream("replicate", name) for name in ("a/llama-3", "a/b", f"a/b:{'0' * 64}", "deployments/a/d")],
        {
            "/predictions": [Seed(_STARTED), Seed(_STARTED | {"urls": {"stream": "http://127.0.0.1:9/stream"}})],
            "/stream": [
                Seed([*_OUTPUT, {"done": {}}], _text_sse),
                Seed([*_OUTPUT[:2], {"error": {"detail": "E1002"}}, {"done": {"reason": "error"}}], _text_sse),
            ],
            "/p1": [
                Seed(_STARTED | _SUCCEEDED),
                Seed(_STARTED | _SUCCEEDED | {"output": _TEXT}),
                Seed(_STARTED | {"status": "processing", "output": [*_WORDS[:2]]}),
                Seed(_STARTED | {"status": "failed", "error": "E1001"}),
            ],
            "/a/d": [Seed({"current_release": {"model": "a/b", "version": "0" * 64}})],
            "0" * 64: [Seed(version) for version in _VERSIONS],
            "": [Seed({"latest_version": version}) for version in _VERSIONS],
        },
        [Seed({"detail": "Throttled", "retry_after": 1}, status=429), Seed({"detail": "Invalid"}, status=422)],
        ("upstreams/replicate/*.py",),
    ),
}
