"""The bytes that the benchmark's upstream sends: one answer of 100 tokens, in the format of each kind of server."""

import json
import random
import string
from dataclasses import dataclass

TOKENS = 100
WORDS = "The quick brown fox jumps over the lazy dog and runs on".split()  # noqa: SIM905
TEXTS = [f" {WORDS[number % len(WORDS)]}" for number in range(TOKENS)]
ANSWER = "".join(TEXTS)
USAGE = {"prompt_tokens": 250, "completion_tokens": TOKENS, "total_tokens": 250 + TOKENS}
ENVELOPE = {"id": "chatcmpl-0123456789abcdef", "created": 1700000000, "model": "behind"}
LLAMACPP_BUILD = "b1-3c585b3"
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
NOT_FOUND = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"


@dataclass
class Stream:
    """A whole HTTP response, in the pieces that a server would write."""

    opening: bytes
    tokens: list
    ending: bytes

    def __post_init__(self):
        self.burst = self.opening + b"".join(self.tokens) + self.ending


def compact(value):
    return json.dumps(value, separators=(",", ":")).encode()


def whole(value):
    body = compact(value)
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def frame(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def letters(count):
    return "".join(random.choices(string.ascii_letters + string.digits, k=count))


def chat_stream(chunks):
    """From the chunk with the role, one for each token, the finishing one and the one with the usage."""
    role, *tokens, finish, usage = (frame(b"data: %b\n\n" % compact(chunk)) for chunk in chunks)
    return Stream(STREAM_HEAD + role, tokens, finish + usage + frame(b"data: [DONE]\n\n") + frame(b""))


def steps(first_delta):
    """Each delta of the answer, with its finish reason."""
    return [(first_delta, None), *(({"content": text}, None) for text in TEXTS), ({}, "stop")]


def regular_stream():
    """Chunks that differ only in their text."""
    envelope = ENVELOPE | {"object": "chat.completion.chunk"}
    chunks = [
        envelope | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
        for delta, reason in steps({"role": "assistant", "content": ""})
    ]
    return chat_stream([*chunks, envelope | {"choices": [], "usage": USAGE}])


def obfuscated_stream():
    """OpenAI pads each chunk with random letters, so that its length does not give the token away."""
    envelope = {"id": f"chatcmpl-{letters(29)}", "object": "chat.completion.chunk", "created": 1700000000}
    envelope |= {"model": "behind", "service_tier": "default", "system_fingerprint": "fp_0123456789"}
    chunks = [
        envelope | {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}], "usage": None}
        for delta, reason in steps({"role": "assistant", "content": "", "refusal": None})
    ]
    chunks.append(envelope | {"choices": [], "usage": USAGE})
    return chat_stream(chunk | {"obfuscation": letters(random.randrange(16))} for chunk in chunks)


def llamacpp_stream():
    """The fields of llama-server's build 9222, in its order."""
    envelope = {"created": 1700000000, "id": f"chatcmpl-{letters(32)}", "model": "behind"}
    envelope |= {"system_fingerprint": LLAMACPP_BUILD, "object": "chat.completion.chunk"}
    chunks = [
        {"choices": [{"finish_reason": reason, "index": 0, "delta": delta}]} | envelope
        for delta, reason in steps({"role": "assistant", "content": None})
    ]
    timings = {"cache_n": 200}
    for phase, count in ("prompt", 50), ("predicted", TOKENS):
        ms = random.uniform(100, 2000)
        timings |= {f"{phase}_n": count, f"{phase}_ms": round(ms, 3)}
        timings |= {f"{phase}_per_token_ms": ms / count, f"{phase}_per_second": 1000 * count / ms}
    usage = USAGE | {"prompt_tokens_details": {"cached_tokens": 200}}
    return chat_stream([*chunks, {"choices": []} | envelope | {"usage": usage, "timings": timings}])


def anthropic_stream():
    def event(kind, **fields):
        return frame(b"event: %b\ndata: %b\n\n" % (kind.encode(), compact({"type": kind} | fields)))

    usage = {"input_tokens": 50, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 200, "output_tokens": 1}
    message = {"id": f"msg_{letters(24)}", "type": "message", "role": "assistant", "model": "behind", "content": []}
    message |= {"stop_reason": None, "stop_sequence": None, "usage": usage}
    opening = STREAM_HEAD + event("message_start", message=message)
    opening += event("content_block_start", index=0, content_block={"type": "text", "text": ""}) + event("ping")
    tokens = [event("content_block_delta", index=0, delta={"type": "text_delta", "text": text}) for text in TEXTS]
    stop = {"stop_reason": "end_turn", "stop_sequence": None}
    ending = event("content_block_stop", index=0) + event("message_delta", delta=stop, usage={"output_tokens": TOKENS})
    return Stream(opening, tokens, ending + event("message_stop") + frame(b""))


CHOICE = {"index": 0, "message": {"role": "assistant", "content": ANSWER}, "finish_reason": "stop"}
REPLY = whole(ENVELOPE | {"object": "chat.completion", "choices": [CHOICE], "usage": USAGE})
SCORES = 2000
OTHER_REPLIES = {
    b"/mcp/tools": whole({"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": ANSWER}]}}),
    b"/v1/rerank": whole({"results": [{"index": n, "relevance_score": 1 / (n + 1)} for n in range(SCORES)]}),
    b"/v1/completions": whole(ENVELOPE | {"choices": [{"text": "Hi", "finish_reason": "stop"}], "usage": USAGE}),
    b"/v1/embeddings": whole({"data": [{"embedding": [1.0]}]}),
    b"/generate": whole({"generated_text": "Hi", "details": {"finish_reason": "eos_token", "generated_tokens": 1}}),
}
# llama-server's, without the sampler's settings and the chat template.
PROPS = {
    "default_generation_settings": {"params": {}, "n_ctx": 32768},
    "total_slots": 4,
    "model_alias": "behind",
    "modalities": {"vision": False, "audio": False},
    "chat_template_caps": {"supports_system_role": True, "supports_tool_calls": True, "supports_tools": True},
    "build_info": LLAMACPP_BUILD,
    "is_sleeping": False,
}
LOOKUPS = {
    b"/health": whole({"status": "ok"}),
    # smg has no aliases, and routes only the names that it finds here.
    b"/v1/models": whole({"object": "list", "data": [{"id": "chat", "object": "model", "owned_by": "vllm"}]}),
}


def tool_list(id):
    tools = [
        {"name": f"tool_{number}", "description": ANSWER, "inputSchema": {"type": "object"}} for number in range(50)
    ]
    return whole({"jsonrpc": "2.0", "id": id, "result": {"tools": tools}})
