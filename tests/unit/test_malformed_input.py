"""Inputs that once caused a 500, a traceback or a stall, each cut down to what matters."""

import json
import struct

import pytest

from gateway.config.load import ConfigError
from gateway.core.jsonio import dumps, verbatim
from gateway.local.gguf import read_metadata
from gateway.server.configuration import parse_config
from gateway.transcripts.messages import read_message
from testbed.fuzz.batches import FILE, BatchJob
from testbed.fuzz.keys import SignIn, provider_documents
from testbed.fuzz.relayed import form
from testbed.fuzz.replies import FAMILIES, Seed
from testbed.fuzz.rig import MODEL, serve
from testbed.fuzz.traffic import reply_of, seeds_for
from testbed.fuzz.watch import fault_of

CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
HELLO = {"role": "user", "content": "Hello"}
# Python's limit on recursion is 1,000 frames. Which depths are parsed, and then prove too deep, depends on the stack.
NEAR_THE_LIMIT = range(900, 1000, 2)
# A pattern that backtracks needs hours for this many characters, and so runs into the tests' timeout.
LONG = 2_000_000


def ask(name, route=CHAT, replies=None, **fields):
    """`replies` are by the end of a path, and each is used once. Valid ones follow."""
    family, waiting = FAMILIES[name], dict(replies or {})

    def answer(path, body):
        end = next((end for end in waiting if path.endswith(end)), None)
        reply = waiting.pop(end) if end else seeds_for(family, path, body)[0]
        return reply_of(reply) if isinstance(reply, Seed) else reply

    body = {"model": MODEL, "max_tokens": 50, "messages": [HELLO]} | fields
    served = serve([family.settings[0]], route, dumps(body), answer)
    assert b"The gateway failed" not in served.body
    return served


def stream_of(name, path, *events):
    """In the format of that route's streams."""
    return {path: seeds_for(FAMILIES[name], path, b'"stream":true')[0]._replace(value=events)}


def chunks(*choices):
    return stream_of("openai", "/chat/completions", *({"choices": [choice]} for choice in choices))


def nested(depth):
    return verbatim(b'{"a":' * depth + b"0" + b"}" * depth)


def says(text, **delta):
    return {"delta": {"content": text} | delta}


def call_with(arguments):
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "Sun"}]


@pytest.mark.parametrize("depth", [200, 480, 700, 900])
def test_a_deeply_nested_chunk_is_a_bad_reply(depth):
    served = ask("openai", replies=chunks(says("Hi"), says("!", extra=nested(depth))), stream=True)
    assert b'"Hi"' in served.body and b"not a JSON object" in served.body


def test_tool_calls_outside_a_delta_are_an_unknown_field():
    finish = {"delta": {}, "finish_reason": "stop", "extra": {"tool_calls": [{"id": "a"}, 1]}}
    served = ask("openai", replies=chunks(says("Hi"), finish))
    assert json.loads(served.body)["choices"][0]["extra"] == finish["extra"]


@pytest.mark.parametrize("nothing", ["", {}])
def test_an_empty_value_for_tool_calls_loses_no_call(nothing):
    call = {"index": 0, "id": "a", "function": {"name": "weather", "arguments": "{}"}}
    deltas = says("Hi", tool_calls=nothing), says("", tool_calls=[call]), says("!", tool_calls=nothing)
    served = ask("openai", replies=chunks(*deltas, {"delta": {}, "finish_reason": "tool_calls"}))
    assert [call["id"] for call in json.loads(served.body)["choices"][0]["message"]["tool_calls"]] == ["a"]


def test_anthropics_content_before_message_start_is_a_bad_reply():
    events = stream_of("anthropic", MESSAGES, {"type": "content_block_delta", "delta": {"type": "new"}})
    served = ask("anthropic", MESSAGES, events, stream=True)
    assert served.status == 502 and b"message_start" in served.body


def test_a_count_that_is_labelled_as_a_stream_is_read_whole():
    count = reply_of(Seed({"input_tokens": 77}))
    count.headers["Content-Type"] = "text/event-stream"
    assert json.loads(ask("anthropic", f"{MESSAGES}/count_tokens", {"/count_tokens": count}).body)["input_tokens"] == 77


def test_an_alternative_token_that_is_not_text_spares_the_answer():
    tokens = [{"token": "Hi", "top_logprobs": [{"token": None}]}]
    lines = stream_of(
        "ollama", "/generate", {"response": "Hi", "logprobs": tokens, "done": True, "done_reason": "stop"}
    )
    whole = {"/completions": Seed({"choices": [{"text": "Hi", "logprobs": {"content": tokens}}]})}
    for name, replies in (("ollama", lines), ("llamacpp", whole)):
        assert ask(name, "/v1/completions", replies, prompt="Say", logprobs=1).status == 200


@pytest.mark.parametrize("chunk", [{}, {"choices": []}, {"choices": [{"text": 1, "finish_reason": "stop"}]}])
def test_a_chunk_that_is_not_the_gpt4all_childs_is_a_bad_reply(chunk):
    assert ask("gpt4all", replies=stream_of("gpt4all", "/v1/completions", chunk)).status == 502


@pytest.mark.parametrize("tokenizer", [None, {}, {"chat_template": 1}])
def test_gpt4all_without_a_usable_template_says_so(tokenizer):
    served = ask("gpt4all", replies={"/info": Seed({"context_length": 9, "tokenizer": tokenizer})})
    assert served.status == 400 and b"has no chat template" in served.body


def test_a_replicate_schemas_limit_that_is_no_count_is_ignored():
    inputs = {"prompt": {}, "stop": {"type": "array", "maxItems": "4"}}
    model = {"latest_version": {"openapi_schema": {"components": {"schemas": {"Input": {"properties": inputs}}}}}}
    assert ask("replicate", replies={"/llama-3": Seed(model)}, stop="END").status == 200


@pytest.mark.parametrize(
    "value",
    [
        struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 2000,
        struct.pack("<IQ", 8, 9) + b"cut",
        struct.pack("<IIQ", 9, 0, 2**23) + bytes(2**23),
    ],
    ids=["arrays in arrays", "a cut string", "a count that runs into the weights"],
)
def test_a_damaged_gguf_header_is_refused(tmp_path, value):
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value)
    with pytest.raises(ValueError, match="not a whole GGUF file"):
        read_metadata(tmp_path / "a.gguf")


@pytest.mark.parametrize(("name", "status"), [("anthropic", 200), ("ollama", 400)])
def test_deeply_nested_arguments_are_not_an_object(name, status):
    for depth in NEAR_THE_LIMIT:
        assert ask(name, messages=call_with(dumps(nested(depth)).decode())).status == status


@pytest.mark.parametrize("block", [{"type": "text"}, {"type": 1}])
def test_only_thinking_is_taken_from_thinking_blocks(block):
    refusal = Seed({"type": "error", "error": {"message": "Invalid `signature` in `thinking` block"}}, status=400)
    messages = [HELLO, {"role": "assistant", "thinking_blocks": [block]}]
    served = ask("anthropic", replies={MESSAGES: refusal}, messages=messages)
    assert served.status == 200 and "messages.thinking_blocks" in served.headers["x-gateway-dropped-params"]


def test_a_long_data_url_without_its_comma_is_an_address():
    image = {"type": "image_url", "image_url": {"url": "data:" + "a" * LONG}}
    assert ask("anthropic", messages=[{"role": "user", "content": [image]}]).status == 200


@pytest.mark.parametrize("odd", [1, {"a": "b"}])
def test_a_stream_with_reasoning_that_is_not_text_is_resumed(odd):
    broken = chunks(says("Hello", reasoning_content=odd))
    served = ask("llamacpp", replies=broken, stream=True)
    assert b"x-gateway-resumed" in served.body and served.body.endswith(b"[DONE]\n\n")


def test_a_stream_that_breaks_in_a_call_without_a_name_is_incomplete():
    broken = chunks(says("", tool_calls=[{"index": 0, "id": "a", "type": "custom", "function": {}}]))
    assert b"The answer is incomplete" in ask("openai", replies=broken, stream=True).body


def test_a_refusal_of_roles_for_a_completion_with_null_messages_passes_the_upstream_over():
    refusal = Seed({"error": {"message": "unknown variant `developer`"}}, status=400)
    assert ask("openai", "/v1/completions", {"/completions": refusal}, prompt="Say", messages=None).status == 400


def test_a_refusal_that_is_mostly_punctuation_reaches_the_client():
    refusal = Seed({"error": {"message": "property " + "." * 60_000}}, status=400)
    assert ask("openai", replies={"/chat/completions": refusal}).status == 400


def test_a_long_error_in_anthropics_stream_is_classed():
    error = {"type": "invalid_request_error", "message": "does not support " * (LONG // 10)}
    events = stream_of("anthropic", MESSAGES, {"type": "error", "error": error})
    assert ask("anthropic", replies=events, stream=True).status == 400


@pytest.mark.parametrize("status", [200, 400])
def test_a_deeply_nested_error_is_the_upstreams_fault(status):
    for depth in range(900, 1000):
        error = Seed({"error": {"code": nested(depth)}}, status=status)
        assert ask("openai", replies={"/chat/completions": error}).status in (400, 502)


@pytest.mark.parametrize("choices", ["text", [{"finish_reason": {"a": 1}}]])
def test_choices_in_an_embeddings_reply_are_an_unknown_field(choices):
    reply = Seed({"data": [{"embedding": [1.0]}], "choices": choices})
    assert ask("openai", "/v1/embeddings", {"/embeddings": reply}, input="Say").status == 200


def test_a_batch_ends_however_deep_its_lines_are():
    def line(depth):
        body = {"model": MODEL, "messages": [HELLO], "deep": nested(depth)}
        return dumps({"custom_id": "a", "method": "POST", "url": CHAT, "body": body})

    order = json.dumps({"input_file_id": FILE, "endpoint": CHAT, "completion_window": "24h"})
    statuses = set()
    for depth in NEAR_THE_LIMIT:
        body, content_type = form({"purpose": "batch"}, line(depth), None, is_damaged=False)
        batch = json.loads(BatchJob(body.decode(), content_type, order).run().body)
        assert batch["request_counts"]["completed"] == 0
        statuses.add(batch["status"])
    assert statuses == {"completed", "failed"}


def test_a_call_with_deep_arguments_can_be_read():
    for depth in NEAR_THE_LIMIT:
        arguments = dumps(nested(depth)).decode()
        assert [part.text for part in read_message(call_with(arguments)[1]).parts] == [arguments]


@pytest.mark.parametrize("methods", [1, True, "none"])
def test_a_provider_whose_methods_are_no_list_gets_the_default(methods):
    documents = provider_documents()
    discovery = "/.well-known/openid-configuration"
    documents[discovery] = documents[discovery] | {"token_endpoint_auth_methods_supported": methods}
    sign_in = SignIn("none", {path: json.dumps(document) for path, document in documents.items()})
    assert fault_of(sign_in.run, stall_seconds=100) is None


def config_with(default, folder):
    text = "upstreams: [{name: a, type: ollama, models: {m: {defaults: {x: VALUE}}}}]".replace("VALUE", default)
    return parse_config(text.encode(), "file", folder)


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ("&a [*a, *a]", "refers to itself"),
        ("&a {<<: [*a, *a]}", "refers to itself"),
        ("[&a0 [1], " + ", ".join(f"&a{n + 1} [*a{n}, *a{n}]" for n in range(30)) + "]", "aliases repeat more than"),
        ("[" * 900 + "]" * 900, "nested too deeply"),
    ],
    ids=["a list in itself", "a merge of itself", "aliases that double", "deep"],
)
def test_a_file_that_stands_for_endless_values_is_refused(tmp_path, value, problem):
    with pytest.raises(ConfigError, match=problem):
        config_with(value, tmp_path)


@pytest.mark.parametrize("text", ["0x_", "9" * 5000], ids=["no digits", "too many"])
def test_what_only_looks_like_a_number_stays_text(tmp_path, text):
    assert config_with(text, tmp_path).upstreams[0].models["m"].defaults == {"x": text}
