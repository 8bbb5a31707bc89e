"""Valid requests in each dialect, which between them use every field that the gateway reads."""

from gateway.core.call_ids import pack
from testbed.fuzz.rig import MODEL

_IMAGE = "data:image/png;base64,AAAA"
_ARGUMENTS = '{"city": "Oslo"}'
_SIGNED_ID = pack("functions.weather:0", "c2lnbmVk")
_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "pattern": "^\\w+$"},
        "days": {"anyOf": [{"items": {"type": "integer"}}]},
    },
    "required": ["city"],
}
_WEATHER = {"name": "weather", "description": "Looks it up", "parameters": _SCHEMA, "strict": True}
_HELLO = {"role": "user", "content": "Hello"}
_SAMPLING = {"temperature": 0, "top_p": 0.9, "top_k": 4, "seed": 1, "frequency_penalty": 0.1, "presence_penalty": 0}
_EXTRAS = {"min_p": 0.1, "repetition_penalty": 1.1, "repeat_penalty": 1.2, "chat_template_kwargs": {"a": 1}}
_CACHED = {"cache_control": {"type": "ephemeral"}}


def _text(text, kind="text"):
    return {"type": kind, "text": text}


def _call(call_id):
    return {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": _ARGUMENTS}}


_CHATS = [
    {"messages": [_HELLO]},
    {"messages": [{"role": "system", "content": "Be brief"}, _HELLO], "stop": ["END", "ld!"], "max_tokens": 50}
    | _SAMPLING,
    {"messages": [_HELLO], "logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}} | _EXTRAS,
    {"messages": [_HELLO], "n": 2, "user": "ann", "metadata": {"a": "b"}, "models": [MODEL], "logit_bias": {"1": 2}},
    {"messages": [_HELLO], "reasoning_effort": "low", "max_completion_tokens": 9000, "store": True, "plugins": []},
    {"messages": [_HELLO], "response_format": {"type": "json_schema", "json_schema": {"name": "w", "schema": _SCHEMA}}},
    {"messages": [_HELLO, {"role": "assistant", "content": "Hello ", "prefix": True}], "continue_final_message": True},
    {"messages": [_HELLO], "tools": [{"type": "function", "function": _WEATHER}], "tool_choice": "required"},
    {
        "messages": [
            {"role": "developer", "content": [_text("Use tools") | _CACHED]},
            _HELLO | {"name": "ann"},
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": [_text("Hm")]}, _text("Wait")],
                "reasoning_content": "Hm",
                "thinking_blocks": [{"type": "thinking", "thinking": "Hm", "signature": "c2ln"}],
                "tool_calls": [_call("call_1"), _call(_SIGNED_ID)],
            },
            {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
            {"role": "tool", "tool_call_id": _SIGNED_ID, "content": [_text("Sun")]},
            {"role": "assistant", "content": None, "refusal": "No", "reasoning": "Hm"},
            _HELLO,
        ],
    },
    {
        "messages": [_HELLO, {"role": "assistant", "tool_calls": [_call("a")]}, {"role": "tool", "tool_call_id": "a"}],
        "tools": [{"type": "function", "function": _WEATHER}, {"type": "function", "function": {"name": "time"}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "parallel_tool_calls": False,
    },
    {"messages": [{"role": "user", "content": [_text("See"), {"type": "image_url", "image_url": {"url": _IMAGE}}]}]},
    {"messages": [{"role": "user", "content": [{"type": "file", "file": {"file_data": "data:text/csv;base64,YQ=="}}]}]},
    {
        "messages": [
            {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "AA", "format": "wav"}}]},
            {"role": "assistant", "function_call": {"name": "weather", "arguments": _ARGUMENTS}},
            {
                "role": "assistant",
                "tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "sh", "input": "ls"}}],
            },
        ],
        "functions": [_WEATHER],
        "tools": [{"type": "custom", "custom": {"name": "sh"}}],
        "modalities": ["text"],
    },
]
_COMPLETIONS = [
    {"prompt": "Say"},
    {"prompt": "Say", "max_tokens": 9, "stop": "END"} | _SAMPLING,
    {"prompt": ["Say", "Tell"], "echo": True, "stream_options": {"include_usage": True}} | _EXTRAS,
    {"prompt": "Say", "logprobs": 0, "best_of": 1, "response_format": {"type": "json_object", "schema": _SCHEMA}},
    {"prompt": [1, 2], "suffix": "end", "n": 2},
]
_EMBEDDINGS = [
    {"input": "Say"},
    {"input": ["Say"], "dimensions": 2, "encoding_format": "base64", "user": "ann"},
    {"input": [[1, 2]], "encoding_format": "float"},
]
_BLOCKS = [
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
    {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
    {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "Words"}},
    {"type": "document", "context": "C", "source": {"type": "content", "content": [_text("Words")]}},
    {"type": "document", "source": {"type": "file", "file_id": "f"}, "citations": {"enabled": True}},
    {"type": "search_result", "title": "T", "source": "S", "content": [_text("Found")]},
    {"type": "tool_reference", "tool_name": "weather"},
    {"type": "compaction", "content": "Earlier"},
]
_MESSAGES = [
    {"messages": [_HELLO]},
    {"messages": [_HELLO], "system": "Be brief", "stop_sequences": ["END"], "metadata": {"user_id": "ann"}} | _SAMPLING,
    {"messages": [_HELLO, {"role": "assistant", "content": "Hello "}]},
    {"messages": [_HELLO], "output_config": {"effort": "max", "format": {"type": "json_schema", "schema": _SCHEMA}}},
    {"messages": [{"role": "user", "content": _BLOCKS}], "thinking": {"type": "enabled", "budget_tokens": 1024}},
    {
        "system": [_text("x-anthropic-billing-header: a"), _text("Use tools") | _CACHED],
        "messages": [
            _HELLO,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm", "signature": "unsigned"},
                    {"type": "redacted_thinking", "data": "AA"},
                    _text("Wait"),
                    {"type": "tool_use", "id": _SIGNED_ID, "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            {"role": "system", "content": "Go on"},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": _SIGNED_ID, "content": "Rain", "is_error": True}],
            },
        ],
        "tools": [{"name": "weather", "input_schema": _SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}],
        "tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True},
    },
]
_PARTS = [
    _text("See", "input_text"),
    {"type": "input_image", "image_url": _IMAGE, "detail": "original"},
    {"type": "input_file", "filename": "a.pdf", "file_data": "AAAA"},
    {"type": "input_audio", "audio_url": "data:audio/mpeg;base64,AAAA"},
]
_TOKEN = "0" * 40
_RESPONSES = [
    {"input": "Hello", "previous_response_id": f"resp_{_TOKEN}"},
    {"input": [{"type": "item_reference", "id": f"msg_{_TOKEN}t0"}, {"id": f"fc_{_TOKEN}c1"}, _HELLO]},
    {"input": "Hello"},
    {"input": "Hello", "instructions": "Be brief", "max_output_tokens": 50, "metadata": {"a": "b"}} | _SAMPLING,
    {"input": [{"role": "user", "content": _PARTS}], "include": ["a"], "store": True, "truncation": "auto"},
    {
        "input": [{"role": "developer", "content": "Be brief"}, _HELLO],
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "json_schema", "name": "w", "schema": _SCHEMA, "strict": True}},
    },
    {
        "input": [
            _HELLO,
            {"type": "reasoning", "summary": [_text("Hm", "summary_text")], "encrypted_content": "AA"},
            {"type": "message", "role": "assistant", "content": [_text("Wait", "output_text")]},
            {"type": "function_call", "call_id": _SIGNED_ID, "name": "weather", "arguments": _ARGUMENTS},
            {"type": "custom_tool_call", "call_id": "c", "name": "sh", "namespace": "box", "input": "ls"},
            {"type": "function_call_output", "call_id": _SIGNED_ID, "output": "Rain"},
            {"type": "custom_tool_call_output", "call_id": "c", "output": _PARTS[:1]},
            {"type": "additional_tools", "tools": [{"type": "function", "name": "time"}]},
        ],
        "tools": [
            {"type": "function"} | _WEATHER,
            {"type": "namespace", "name": "box", "tools": [{"type": "custom", "name": "sh"}]},
            {"type": "web_search"},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "weather"}]},
    },
    {
        "input": "Hello",
        "tools": [{"type": "custom", "name": "weather", "format": {"type": "grammar", "definition": "a"}}],
        "tool_choice": {"type": "custom", "name": "weather"},
        "parallel_tool_calls": False,
    },
]
_SUMMARY = {"type": "compaction", "id": "cmp_1", "encrypted_content": "Summary of the conversation so far:\n\nRain"}
_NATIVE_ITEMS = [
    {"type": "compaction", "encrypted_content": "gAAAAB"},
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAAB"},
    {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "Rain"}},
    {"type": "agent_message", "author": "a", "content": [{"type": "encrypted_content", "encrypted_content": "Go"}]},
]
_COMPACTIONS = [
    {"input": "Hello", "instructions": "Be brief"},
    {"input": [_SUMMARY, _HELLO | {"id": "msg_1"}, {"role": "developer", "content": _PARTS}]},
    *({"input": [_HELLO, item]} for item in _NATIVE_ITEMS),
    *_RESPONSES[-2:],
]
_RESPONSES += [
    {"input": [_SUMMARY, _HELLO, {"type": "compaction_trigger"}]},
    {"input": [_HELLO, *_NATIVE_ITEMS], "context_management": [{"type": "compaction", "compact_threshold": 9}]},
]
_GOINFER = [
    {"prompt": "Say"},
    {"prompt": "Say", "model": {"name": MODEL, "ctx": 9}, "template": "<{prompt}>", "n_predict": 9, "stop": ["END"]},
    {"prompt": "Say", "threads": 2, "tfs_z": 1.0, "repeat_penalty": 1.1} | _SAMPLING,
]

# By route.
REQUESTS = {
    "/v1/chat/completions": [{"model": MODEL} | body for body in _CHATS],
    "/v1/completions": [{"model": MODEL} | body for body in _COMPLETIONS],
    "/v1/embeddings": [{"model": MODEL} | body for body in _EMBEDDINGS],
    "/v1/responses": [{"model": MODEL} | body for body in _RESPONSES],
    "/v1/responses/compact": [{"model": MODEL} | body for body in _COMPACTIONS],
    "/v1/messages": [{"model": MODEL, "max_tokens": 50} | body for body in _MESSAGES],
    "/v1/messages/count_tokens": [{"model": MODEL} | body for body in _MESSAGES],
    "/goinfer/completion": _GOINFER,
}
