"""One request as a page of text: its facts, the conversation, the reply and the attempts."""

from collections.abc import Iterator
from typing import Any

from gateway.audit.queries import Detail
from gateway.cli.output import counted, emit, money, one_line, outcome_colour, print_rows, styled, visible
from gateway.core.jsonio import Json, dumps

_ROLE_COLOURS = {"user": "cyan", "assistant": "green", "tool": "magenta"}
_ATTEMPT_COLUMNS = ("number", "upstream", "upstream_model", "private", "duration_ms", "status", "outcome", "error_code")


def print_transcript(detail: Detail) -> None:
    request = detail.request
    outcome = styled(request["outcome"], fg=outcome_colour(request["outcome"]), bold=True)
    emit(f"{styled(request['id'], bold=True)}  {outcome}  {request['status'] or ''}".rstrip() + "\n")
    for label, text in _facts(request):
        if text:
            emit(f"  {styled(label.ljust(10), dim=True)}{one_line(text)}\n")
    if request["request_json"] is None:
        emit("\nThe log holds no content for this request: it was not kept, or has been pruned or erased.\n")
    elif not detail.messages:
        _section("request", [request["request_json"]])
    for message in detail.messages:
        _section(str(message["role"]), _paragraphs(message["json"]))
    for reply in _replies(detail):
        _section("assistant", _paragraphs(reply), " (reply)")
    if detail.reply and not _replies(detail):
        _section("reply", [request["response_json"][:2000]])
    if detail.attempts:
        emit(f"\n{styled('attempts', bold=True)}\n")
        rows = [{**attempt, "private": "yes" if attempt["private"] else "no"} for attempt in detail.attempts]
        print_rows("table", _ATTEMPT_COLUMNS, [[[row[name] for name in _ATTEMPT_COLUMNS] for row in rows]])
        for attempt in detail.attempts:
            if attempt["error"]:
                emit(f"  {attempt['number']}: {one_line(attempt['error'])}\n")


def _replies(detail: Detail) -> list[Json]:
    """Each choice of the reply, as a chat message."""
    choices = _objects(detail.reply.get("choices")) if isinstance(detail.reply, dict) else []
    return [choice.get("message") or {"role": "assistant", "content": choice.get("text")} for choice in choices]


def _facts(request: Json) -> Iterator[tuple[str, str | None]]:
    def joined(**templates: str) -> str:
        return ", ".join(text.format(request[name]) for name, text in templates.items() if request[name] is not None)

    yield "started", f"{request['started_at']} UTC on {request['node']}"
    yield "from", joined(key_name="key {}", end_user="user {}", client_ip="{}", user_agent="{}")
    yield "their id", request["client_request_id"]
    yield "asked", joined(endpoint="{}", model="model {}") + (", streamed" if request["stream"] else "")
    yield "upstream", joined(upstream="{}", upstream_model="model {}", finish_reason="finish_reason {}")
    tokens = joined(prompt_tokens="{:,} in", cached_tokens="{:,} of them cached", completion_tokens="{:,} out")
    yield "tokens", tokens + (" (estimated)" if request["usage_estimated"] else "")
    yield "cost", money(request["cost"])
    yield "time", joined(queue_ms="{:,.0f} ms queued", first_token_ms="{:,.0f} ms to first token", duration_ms="{:,.0f} ms in all")  # fmt: skip # noqa: E501
    yield "error", request["error"]


def _section(role: str, paragraphs: list[str], note: str = "") -> None:
    """The bar keeps a message's text from passing for a heading."""
    bar = styled("│", dim=True)
    lines = [line for text in paragraphs for line in visible(text).replace("\r\n", "\n").split("\n")]
    heading = styled(one_line(role) + note, fg=_ROLE_COLOURS.get(role, "yellow"), bold=True)
    emit(f"\n{heading}\n" + "".join(f"{bar} {line}\n" for line in lines))


def _paragraphs(message: Any) -> list[str]:
    if not isinstance(message, dict):
        return [_text(message)]
    found = [f"[result of {_text(message['tool_call_id'])}]"] if message.get("tool_call_id") else []
    if message.get("name"):
        found.append(f"[name] {_text(message['name'])}")
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        found.append(f"[reasoning] {_text(reasoning)}")
    content = message.get("content")
    if isinstance(content, list):
        found.extend(map(_part, content))
    elif content:
        found.append(_text(content))
    if message.get("refusal"):
        found.append(f"[refusal] {_text(message['refusal'])}")
    for call in _objects(message.get("tool_calls")):
        for function in _objects([call.get("function") or call.get("custom")]):
            arguments = _text(function.get("arguments", function.get("input", "")))
            found.append(f"[tool call {_text(call.get('id'))}] {_text(function.get('name'))}({arguments})")
    for function in _objects([message.get("function_call")]):
        found.append(f"[function call] {_text(function.get('name'))}({_text(function.get('arguments', ''))})")
    return found


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return _text(part)
    if isinstance(part.get("text"), str):
        return str(part["text"])
    kind = _text(part.get("type"))
    source = part.get(kind)
    url = source.get("url") if isinstance(source, dict) else None
    if isinstance(url, str) and not url.startswith("data:"):
        return f"[{kind}] {url}"
    return f"[{kind}, {counted(len(dumps(part)), 'byte')}]"


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _text(value: Any) -> str:
    return value if isinstance(value, str) else dumps(value).decode()
