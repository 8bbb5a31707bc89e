"""The requests of `bench.hostile`. Each is built at a size and at ten times that, in every dialect that can say it."""

from collections.abc import Callable
from typing import NamedTuple

from bench.replies import SCORES

MB = 2**20
CODE = 'rows = [[1, 2], {"a": [], "b": "c"}, f(x, y)]\n'
ROUTES = {
    "chat": "/v1/chat/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
    "completions": "/v1/completions",
    "embeddings": "/v1/embeddings",
    "goinfer": "/goinfer/completion",
    "rerank": "/v1/rerank",
}
CONVERSING = ("chat", "messages", "responses")


class Input(NamedTuple):
    build: Callable[[str, int], dict]  # from the dialect and the size
    size: int
    dialects: tuple = CONVERSING
    other_adapters: tuple = ()  # also sent to these, as a chat
    is_compressed: bool = False


def conversation(dialect, messages, **fields):
    if dialect == "responses":
        return {"model": "openai", "input": messages} | fields
    return {"model": "openai", "max_tokens": 5, "messages": messages} | fields


def saying(dialect, content="Hello", **fields):
    if dialect in CONVERSING:
        return conversation(dialect, [{"role": "user", "content": content}], **fields)
    model = {"name": "openai"} if dialect == "goinfer" else "openai"
    return {"model": model, "input" if dialect == "embeddings" else "prompt": content} | fields


def turns(dialect, count, text=""):
    roles = ("assistant", "user")
    return conversation(dialect, [{"role": roles[(n + 1) % 2], "content": f"{n}{text}"} for n in range(count)])


def code(length):
    return CODE * (length // (len(CODE) + 7))  # so that it has this length once escaped


def documents(dialect, count):
    texts = [f"{n} {code(1000)}" for n in range(count)]
    return {"model": "llamacpp", "query": "Which?", "documents": texts, "top_n": SCORES}


def parts(dialect, count):
    return saying(dialect, [{"type": "text", "text": "a"}] * count)


def tools(dialect, count):
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string", "description": "A"} for n in range(10)}}
    forms = {
        "chat": lambda name: {"type": "function", "function": {"name": name, "parameters": schema}},
        "messages": lambda name: {"name": name, "input_schema": schema},
        "responses": lambda name: {"type": "function", "name": name, "parameters": schema},
    }
    return saying(dialect, tools=[forms[dialect](f"f{n}") for n in range(count)])


def namespace(dialect, count):
    members = [{"type": "function", "name": f"f{n}"} for n in range(1500)]
    return saying(dialect, tools=[{"type": "namespace", "name": "n", "description": "d" * count, "tools": members}])


def tool_results(dialect, count, arguments="{}"):
    ids = [f"call_{n}" for n in range(count)]
    if dialect == "chat":
        calls = [{"id": each, "type": "function", "function": {"name": "f", "arguments": arguments}} for each in ids]
        results = [{"role": "tool", "tool_call_id": each, "content": each + CODE * 2} for each in ids]
        turn = [{"role": "assistant", "tool_calls": calls}, *results]
    elif dialect == "messages":
        calls = [{"type": "tool_use", "id": each, "name": "f", "input": {}} for each in ids]
        results = [{"type": "tool_result", "tool_use_id": each, "content": each + CODE * 2} for each in ids]
        turn = [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    else:
        turn = [{"type": "function_call", "call_id": each, "name": "f", "arguments": arguments} for each in ids]
        turn += [{"type": "function_call_output", "call_id": each, "output": each + CODE * 2} for each in ids]
    return conversation(dialect, [{"role": "user", "content": "Go"}, *turn])


def arrays(dialect, count):
    return saying(dialect, extra=[[]] * count)


def arrays_in_arguments(dialect, count):
    return tool_results(dialect, 1, '{"a":[' + "[]," * count + "[]]}")


def unknown_fields(dialect, count):
    return conversation(dialect, [{"role": "user", "content": "a"} | {f"f{n}": 1 for n in range(count)}])


def stops(dialect, count):
    name = "stop_sequences" if dialect == "messages" else "stop"
    return saying(dialect, **{name: [f"{n}".ljust(1024, "a") for n in range(count)]})


ALL = tuple(name for name in ROUTES if name != "rerank")
ADAPTERS = ("llamacpp", "tgi")
INPUTS = {
    "long name in models": Input(lambda dialect, n: saying(dialect, models=[":" * n]), 10_000, ("chat",)),
    "names in models": Input(
        lambda dialect, n: saying(dialect, models=[f"openai{k}".ljust(256, ":") for k in range(n)]), 6, ("chat",)
    ),
    "namespace description": Input(namespace, 400_000, ("responses",)),
    "tiny messages": Input(turns, 2000, other_adapters=ADAPTERS),
    "too many messages": Input(turns, 80_000),
    "conversation of code": Input(lambda dialect, n: turns(dialect, n, code(1000)), 1000, other_adapters=ADAPTERS),
    "parts": Input(parts, 4000, other_adapters=ADAPTERS),
    "too many parts": Input(parts, 100_000),
    "tools": Input(tools, 200),
    "tool results": Input(tool_results, 990, other_adapters=ADAPTERS),
    "arrays": Input(arrays, 24_000),
    "arrays in gzip": Input(arrays, 1_000_000, ALL, is_compressed=True),
    "arrays in arguments": Input(arrays_in_arguments, 1_000_000, ("chat", "responses")),
    "unknown fields": Input(unknown_fields, 24_000),
    "stop sequences": Input(stops, 25, ("chat", "messages"), ADAPTERS),
    "token ids": Input(lambda dialect, n: saying(dialect, [1234] * n), 49_000, ("completions", "embeddings")),
    "documents": Input(documents, 2000, ("rerank",)),
    "one text": Input(lambda dialect, n: saying(dialect, code(n)), 3 * MB, ALL, ADAPTERS),
    # One such character makes Python keep four bytes for every character of the text.
    "one text with an emoji": Input(lambda dialect, n: saying(dialect, code(n) + "\N{GRINNING FACE}"), 3 * MB, ALL),
}
