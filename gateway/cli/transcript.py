"""One request as a page of text: its facts, the conversation, the reply and the attempts."""

from collections.abc import Iterator

from gateway.audit.store import Detail
from gateway.cli.output import counted, emit, money, one_line, outcome_colour, print_rows, styled, visible
from gateway.core.jsonio import Json, loads_or_none
from gateway.transcripts.explanations import UNTRANSLATED, what_was_found, where_found, why_no_content
from gateway.transcripts.messages import Message, Part, changes_of
from gateway.transcripts.outline import outline
from gateway.transcripts.request import read_messages, read_replies
from gateway.transcripts.untranslated import unlisted_system, untranslated

_ROLE_COLOURS = {"user": "cyan", "assistant": "green", "tool": "magenta"}
_TIMES = {
    "queue_ms": "{:,.0f} ms queued",
    "first_token_ms": "{:,.0f} ms to first token",
    "duration_ms": "{:,.0f} ms in all",
}
_ATTEMPT_COLUMNS = (
    "number",
    "upstream",
    "upstream_model",
    "private",
    "duration_ms",
    "status",
    "outcome",
    "error_code",
    "cost",
)


def print_transcript(detail: Detail) -> None:
    request = detail.request
    outcome = styled(request["outcome"], fg=outcome_colour(request["outcome"]), bold=True)
    emit(f"{styled(request['id'], bold=True)}  {outcome}  {request['status'] or ''}".rstrip() + "\n")
    findings = [("guard", f"{each['guard']} {what_was_found(each)}, {where_found(each)}") for each in detail.findings]
    for label, text in (*_facts(request), *findings):
        if text:
            emit(f"  {styled(label.ljust(10), dim=True)}{one_line(text)}\n")
    _print_content(detail)
    _print_attempts(detail.attempts)


def _print_content(detail: Detail) -> None:
    request, messages = detail.request, [stored["json"] for stored in detail.messages]
    sent = loads_or_none(request["request_json"] or "null")
    if request["request_json"] is None:
        emit(f"\n{why_no_content(request)}\n")
    elif not messages:
        print_section("request", [outline(sent)])
    for message in unlisted_system(request["endpoint"], sent, messages):
        print_section(message.role, paragraphs_of(message))
    flagged = {finding["position"] for finding in detail.findings}
    for position, message in enumerate(read_messages(detail, sent)):
        note = f" (message {position + 1}, with a guard's finding)" if position in flagged else ""
        print_section(message.role, paragraphs_of(message), note)
    for reply in read_replies(detail):
        print_section(reply.role, paragraphs_of(reply), " (reply)")
    if messages and (others := untranslated(request["endpoint"], sent, messages)):
        emit(f"\n{styled('also in the request', bold=True)}\n{UNTRANSLATED}\n")
        for other in others:
            print_section(other.role, [part.text for part in other.parts], f" ({other.name})")


def _print_attempts(attempts: list[Json]) -> None:
    if not attempts:
        return
    emit(f"\n{styled('attempts', bold=True)}\n")
    rows = [{**attempt, "private": "yes" if attempt["private"] else "no"} for attempt in attempts]
    print_rows("table", _ATTEMPT_COLUMNS, [[[row[name] for name in _ATTEMPT_COLUMNS] for row in rows]])
    for attempt in attempts:
        for note in _notes(attempt):
            emit(f"  {attempt['number']}: {one_line(note)}\n")


def _notes(attempt: Json) -> Iterator[str]:
    if attempt["resumed_at"] is not None:
        yield f"resumed the stream after {counted(attempt['resumed_at'], 'character')}"
    if changes := changes_of(attempt):
        yield f"changed {', '.join(changes)}"
    if attempt["error"]:
        yield attempt["error"]


def _facts(request: Json) -> Iterator[tuple[str, str | None]]:
    def joined(**templates: str) -> str:
        return ", ".join(text.format(request[name]) for name, text in templates.items() if request[name] is not None)

    yield "started", f"{request['started_at']} UTC on {request['node']}"
    yield "from", joined(key_name="key {}", team="team {}", end_user="user {}", client_ip="{}", user_agent="{}")
    yield "part of", joined(conversation_id="conversation {}")
    yield "their id", request["client_request_id"]
    yield "asked", joined(endpoint="{}", model="model {}") + (", streamed" if request["stream"] else "")
    yield "upstream", joined(upstream="{}", upstream_model="model {}", finish_reason="finish_reason {}")
    tokens = joined(prompt_tokens="{:,} in", cached_tokens="{:,} of them cached", completion_tokens="{:,} out")
    yield "tokens", tokens + (" (estimated)" if request["usage_estimated"] else "")
    yield "cost", money(request["cost"])
    yield "time", joined(**_TIMES)
    yield "waited", joined(waited_for="in the queue of {}")
    yield "error", request["error"]


def print_section(role: str, paragraphs: list[str], note: str = "") -> None:
    """The bar keeps a message's text from passing for a heading."""
    bar = styled("│", dim=True)
    lines = [line for text in paragraphs for line in visible(text).replace("\r\n", "\n").split("\n")]
    heading = styled(one_line(role) + note, fg=_ROLE_COLOURS.get(role, "yellow"), bold=True)
    emit(f"\n{heading}\n" + "".join(f"{bar} {line}\n" for line in lines))


def paragraphs_of(message: Message) -> list[str]:
    notes = [f"[result of {message.result_of}]"] if message.result_of else []
    if message.name:
        notes.append(f"[name] {message.name}")
    return [*notes, *map(_paragraph, message.parts)]


def _paragraph(part: Part) -> str:
    match part.kind:
        case "text":
            return part.text
        case "reasoning" | "refusal":
            return f"[{part.kind}] {part.text}"
        case "joint":
            return f"[resumed by {part.name}]"
        case "tool_call":
            return f"[tool call {part.call_id}] {_call(part)}"
        case "function_call":
            return f"[function call] {_call(part)}"
        case "tool_result":
            return f"[{part.name or 'result'} of {part.call_id}]\n{part.text}"
        case "data":
            return f"[{part.name}]\n{part.text}" if part.name else part.text
        case "attachment" if part.sha256:
            return f"[{part.name}] {part.readable}"
        case "attachment":
            return f"[{part.name}] {part.text}" if part.size is None else f"[{part.name}, {counted(part.size, 'byte')}]"


def _call(part: Part) -> str:
    lines = part.readable.split("\n")
    return f"{part.name}({lines[0]})" if len(lines) == 1 else "\n  ".join([part.name, *lines])
