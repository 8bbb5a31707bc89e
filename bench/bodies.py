"""The requests that the benchmark sends. The load puts a new text wherever NEW stands."""

from bench.replies import ANSWER

NEW = "@NEW@"
SENTENCE = 'A line of prose, with a "quotation" in it, and a number: 12345.\n'
CACHED = {"cache_control": {"type": "ephemeral"}}


def prose(opening, length):
    return f"{opening} {SENTENCE * (length // len(SENTENCE) + 1)}"[:length]


def chat(earlier_messages=0, is_all_new=False, **fields):
    roles = ("user", "assistant")
    messages = [
        {"role": roles[number % 2], "content": prose(f"{NEW} {number}" if is_all_new else number, 2000)}
        for number in range(earlier_messages)
    ]
    messages.append({"role": "user", "content": prose(NEW, 1000)})
    return {"model": "chat", "messages": messages} | fields


def tool_call():
    params = {"name": "tool_0", "arguments": {"text": prose(NEW, 1000)}, "_meta": {"callId": f"call_{NEW}"}}
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}


def growing_chat(turns):
    """Each turn's request, which repeats the one before and the answer that it got."""
    messages, bodies = [{"role": "system", "content": prose("You help.", 2000)}], []
    for turn in range(turns):
        messages.append({"role": "user", "content": prose(f"{NEW} {turn}", 1000)})
        bodies.append({"model": "chat", "messages": list(messages), "stream": True})
        messages.append({"role": "assistant", "content": ANSWER})
    return bodies


def agent(tools, calls):
    """A Messages request in the middle of a tool loop. Only the last call's result is new."""
    messages = [{"role": "user", "content": [{"type": "text", "text": prose("The task:", 1000)}]}]
    for number in range(calls):
        call_id, is_last = f"toolu_{number:024}", number == calls - 1
        arguments = {"path": f"src/module_{number}.py", "limit": 200}
        call = {"type": "tool_use", "id": call_id, "name": f"tool_{number % tools}", "input": arguments}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": prose(NEW if is_last else number, 2000)}
        messages.append({"role": "assistant", "content": [{"type": "text", "text": prose(number, 200)}, call]})
        messages.append({"role": "user", "content": [result | CACHED if is_last else result]})
    return {
        "model": "chat",
        "max_tokens": 8192,
        "stream": True,
        "system": [{"type": "text", "text": prose("You write code.", 10_000)} | CACHED],
        "tools": [tool(number) for number in range(tools)],
        "messages": messages,
    }


def tool(number):
    properties = {
        "path": {"type": "string"},
        "limit": {"type": "integer", "minimum": 1},
        "order": {"type": "string", "enum": ["name", "size", "time"]},
        "patterns": {"type": "array", "items": {"type": "string"}},
    }
    described = {name: schema | {"description": prose(name, 80)} for name, schema in properties.items()}
    schema = {"type": "object", "properties": described, "required": ["path"], "additionalProperties": False}
    return {"name": f"tool_{number}", "description": prose(number, 600), "input_schema": schema}
