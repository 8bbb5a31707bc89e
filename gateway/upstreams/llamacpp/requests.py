"""Says in another way what the server would ignore without a word, or refuse."""

from gateway.core.call import text_of
from gateway.core.call_ids import with_original_ids
from gateway.core.jsonio import Json
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.llamacpp.patterns import with_readable_patterns
from gateway.upstreams.llamacpp.props import field
from gateway.upstreams.text import take_prefill_flags, unsupported

_RECORDED_FIELDS = ("content", "stop_type", "tokens_evaluated", "tokens_predicted", "timings/cache_n")


def rephrase_chat(exchange: Exchange) -> None:
    take_prefill_flags(exchange)
    body = exchange.body
    if body.get("tools"):
        _rephrase_tools(exchange)
    if body.get("response_format") == {"type": "json_object"}:
        body.setdefault("json_schema", {"type": "object"})
    last = body["messages"][-1]
    if last["role"] != "assistant":
        return
    if len(body["messages"]) > 1 and not any(value for name, value in last.items() if name != "role"):
        body["messages"] = body["messages"][:-1]  # it would open no turn for the assistant at all
    elif not (body.get("logprobs") and body.get("tools")):
        # It continues that message. A whole reply would repeat its start, and a stream does not.
        body["stream"] = True
    elif exchange.is_prefill and not body.get("stream"):  # it refuses to stream logprobs beside tools
        exchange.expect_echo()


def rephrase_infill(exchange: Exchange) -> None:
    body = exchange.body
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            body["n_predict"] = body.pop(name)
    if body.get("response_fields"):  # the client still gets only those that it named
        body["response_fields"] = [*body["response_fields"], *_RECORDED_FIELDS]


def count_body(exchange: Exchange) -> Json:
    """For /v1/messages/count_tokens. That route takes a chat's message as it is, if its content is a string."""
    rephrase_chat(exchange)
    body = exchange.body
    for message in body["messages"]:
        if type(message.get("content")) is list and any(part["type"] != "text" for part in message["content"]):
            raise unsupported("counting the tokens of anything but text")
    counted: Json = {name: body[name] for name in ("model", "chat_template_kwargs") if name in body}
    messages = with_original_ids(body["messages"], exchange.dropped)
    counted["messages"] = [message | {"content": text_of(message)} for message in messages]
    if body.get("tools"):
        functions = (field(tool, dict, "function") or {} for tool in body["tools"])
        counted["tools"] = [function | {"input_schema": function.get("parameters") or {}} for function in functions]
    return counted


def _rephrase_tools(exchange: Exchange) -> None:
    body = exchange.body
    if name := field(body, str, "tool_choice", "function", "name"):
        named = [tool for tool in body["tools"] if field(tool, str, "function", "name") == name]
        if named:
            body["tools"], body["tool_choice"] = named, "required"
    if tools := with_readable_patterns(body["tools"]):
        body["tools"] = tools
        exchange.dropped.append("tools.pattern")
