"""What `gateway show` prints: one request with its attempts, or a conversation in which each turn has what is new."""

from collections.abc import Iterator
from itertools import chain

from gateway.audit.reading.conversations import Conversation, Turns, conversation_turns
from gateway.audit.reading.requests import Detail
from gateway.audit.record import COLUMNS
from gateway.cli.output import counted, emit, json_line, money, one_line, outcome_colour, print_rows, styled, visible
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, dumps, loads_or_none
from gateway.db.connection import Connection
from gateway.transcripts.conversation import PositionedMessage, Turn, read_turns
from gateway.transcripts.messages import Message, Part, changes_of, indented
from gateway.transcripts.request import (
    UNTRANSLATED,
    masked_parts,
    read_messages,
    read_replies,
    tools_called,
    unlisted_system,
    untranslated,
    what_was_found,
    where_found,
    why_no_content,
)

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
_TURNS_AT_ONCE = 200
_REMOVED_SHOWN = 3
_REMOVED_CHARACTERS = 80
_FIELDS = ("turn", *COLUMNS, "kind", "base", "edit", "messages", "reply", "attempts", "findings")


def print_transcript(detail: Detail) -> None:
    request = detail.request
    outcome = styled(request["outcome"], fg=outcome_colour(request["outcome"]), bold=True)
    emit(f"{styled(request['id'], bold=True)}  {outcome}  {request['status'] or ''}".rstrip() + "\n")
    findings = [("guard", f"{each['guard']} {what_was_found(each)}, {where_found(each)}") for each in detail.findings]
    for label, text in (*_facts(request), ("tools", tools_called(detail)), *findings):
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
        _print_section("request", [indented(sent)])
    for message in unlisted_system(request["endpoint"], sent, messages):
        _print_section(message.role, paragraphs_of(message))
    flagged = {finding["position"] for finding in detail.findings}
    for position, message in enumerate(read_messages(detail, sent)):
        note = f" (message {position + 1}, with a guard's finding)" if position in flagged else ""
        _print_section(message.role, paragraphs_of(message), note)
    for reply in read_replies(detail):
        _print_section(reply.role, paragraphs_of(reply), " (reply)")
    if messages and (others := untranslated(request["endpoint"], sent, messages)):
        emit(f"\n{styled('also in the request', bold=True)}\n{UNTRANSLATED}\n")
        for other in others:
            _print_section(other.role, [part.text for part in other.parts], f" ({other.name})")


def _print_attempts(attempts: list[Json]) -> None:
    if not attempts:
        return
    emit(f"\n{styled('attempts', bold=True)}\n")
    rows = [{**attempt, "private": "yes" if attempt["private"] else "no"} for attempt in attempts]
    print_rows("table", _ATTEMPT_COLUMNS, [[[row[name] for name in _ATTEMPT_COLUMNS] for row in rows]])
    for attempt in attempts:
        for note in _attempt_notes(attempt):
            emit(f"  {attempt['number']}: {one_line(note)}\n")


def _attempt_notes(attempt: Json) -> Iterator[str]:
    if attempt["resumed_at"] is not None:
        yield f"resumed the stream after {counted(attempt['resumed_at'], 'character')}"
    if changes := changes_of(attempt):
        yield f"changed {', '.join(changes)}"
    if attempt["error"]:
        yield attempt["error"]


def _facts(request: Json) -> Iterator[tuple[str, str | None]]:
    yield "started", f"{request['started_at']} UTC on {request['node']}"
    yield (
        "from",
        _joined(request, key_name="key {}", team="team {}", end_user="user {}", client_ip="{}", user_agent="{}"),
    )
    yield "part of", _joined(request, conversation_id="conversation {}", batch_id="{}", replay_of="a replay of {}")
    yield "their id", request["client_request_id"]
    yield "asked", _joined(request, endpoint="{}", model="model {}") + (", streamed" if request["stream"] else "")
    yield "upstream", _joined(request, upstream="{}", upstream_model="model {}", finish_reason="finish_reason {}")
    tokens = _joined(
        request, prompt_tokens="{:,} in", cached_tokens="{:,} of them cached", completion_tokens="{:,} out"
    )
    yield "tokens", tokens + (" (estimated)" if request["usage_estimated"] else "")
    yield (
        "cost",
        f"{money(request['cost'])} ({request['cost_source']})" if request["cost_source"] else money(request["cost"]),
    )
    yield "time", _joined(request, **_TIMES)
    yield "cached", _joined(request, cached_from="from {}")
    yield "waited", _joined(request, waited_for="in the queue of {}")
    yield "masked", masked_parts(request)
    yield "error", request["error"]


def _print_section(role: str, paragraphs: list[str], note: str = "") -> None:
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
        case "text" | "tool_text":
            return part.readable
        case "reasoning" | "refusal":
            return f"[{part.kind}] {part.text}"
        case "resumption":
            return f"[resumed by {part.name}]"
        case "tool_call":
            return f"[tool call {part.call_id}] {_call(part)}"
        case "function_call":
            return f"[function call] {_call(part)}"
        case "tool_result":
            return f"[{part.name or 'result'} of {part.call_id}]\n{part.readable}"
        case "data":
            return f"[{part.name}]\n{part.text}" if part.name else part.text
        case "attachment" if part.sha256:
            return f"[{part.name}] {part.readable}"
        case "attachment":
            return f"[{part.name}] {part.text}" if part.size is None else f"[{part.name}, {counted(part.size, 'byte')}]"


def _call(part: Part) -> str:
    lines = part.readable.split("\n")
    return f"{part.name}({lines[0]})" if len(lines) == 1 else "\n  ".join([part.name, *lines])


def print_conversation(db: Connection, conversation_id: str, format: str) -> None:
    pages = _pages(db, conversation_id)
    first = next(pages, None)
    if first is None:
        raise UserError(
            f"The log has no conversation {one_line(conversation_id)}. `gateway usage --by conversation` lists them."
        )
    turns = chain.from_iterable(map(read_turns, chain([first], pages)))
    if format == "table":
        _print_heading(first.conversation)
        for turn in turns:
            _print_turn(turn)
    elif format == "jsonl":
        for turn in turns:
            emit(json_line(_as_json(turn)))
    else:
        print_rows(format, _FIELDS, ([_cells(_as_json(turn))] for turn in turns))


def _pages(db: Connection, conversation_id: str) -> Iterator[Turns]:
    first = 1
    while (page := conversation_turns(db, conversation_id, first, _TURNS_AT_ONCE)) and page.listed:
        yield page
        first += len(page.listed)
        if first > page.conversation["requests"]:
            return


def _print_heading(conversation: Conversation) -> None:
    sender = _joined(conversation, key_name="key {}", team="team {}", end_user="user {}")
    figures = _joined(conversation, prompt_tokens="{:,} tokens in", completion_tokens="{:,} out")
    totals = [counted(conversation["requests"], "turn"), f"{conversation['failed']:,} failed", figures]
    totals += _cost(conversation)
    if conversation["without_cost"]:
        totals.append(f"no cost is known for {counted(conversation['without_cost'], 'turn')}")
    period = f"{conversation['started_at'][:19]} to {conversation['last_at'][:19]} UTC"
    emit(styled(f"conversation {one_line(conversation['id'])}", bold=True) + "\n")
    for line in filter(None, (sender, period, ", ".join(totals))):
        emit(f"  {one_line(line)}\n")


def _print_turn(turn: Turn) -> None:
    request = turn.request
    outcome = styled(request["outcome"], fg=outcome_colour(request["outcome"]), bold=True)
    emit(f"\n{styled(f'── turn {turn.number}', bold=True)}  {request['id']}  {outcome}\n")
    route = _joined(request, model="model {}", upstream="upstream {}", duration_ms="{:,.0f} ms")
    facts = ", ".join(filter(None, [request["started_at"][:19], route, *_cost(request)]))
    for line in (facts, *_turn_notes(turn)):
        emit(f"  {styled(one_line(line), dim=True)}\n")
    for _, message in turn.edit.inserted if turn.edit else ():
        _print_section(message.role, paragraphs_of(message), " (put into the history)")
    for _, message in turn.messages:
        _print_section(message.role, paragraphs_of(message))
    for message in turn.reply:
        _print_section("tool" if turn.kind == "tool" else "assistant", paragraphs_of(message), " (reply)")


def _turn_notes(turn: Turn) -> Iterator[str]:
    for attempt in turn.failed_attempts:
        ending = ": ".join(filter(None, (attempt["outcome"], attempt["error"] or attempt["error_code"])))
        yield f"attempt {attempt['number']} at {attempt['upstream']} {ending}"
    if turn.request["error"]:
        yield f"error: {turn.request['error']}"
    for guard, detector in dict.fromkeys((finding["guard"], finding["detector"]) for finding in turn.findings):
        yield f"guard {guard} found: {detector}"
    if turn.kind == "missing":
        yield why_no_content(turn.request)
    if turn.note:
        yield turn.note
    removed = turn.edit.removed if turn.edit else []
    for _, message in removed[:_REMOVED_SHOWN]:
        words = " ".join(" ".join(paragraphs_of(message))[: 10 * _REMOVED_CHARACTERS].split())
        yield f"removed {message.role}: {words[:_REMOVED_CHARACTERS]}{'…' if len(words) > _REMOVED_CHARACTERS else ''}"
    if len(removed) > _REMOVED_SHOWN:
        yield f"removed {len(removed) - _REMOVED_SHOWN:,} more"


def _joined(row: Json, **templates: str) -> str:
    return ", ".join(text.format(row[name]) for name, text in templates.items() if row[name] is not None)


def _cost(row: Json) -> list[str]:
    return [] if row["cost"] is None else [f"cost {money(row['cost'])}"]


def _as_json(turn: Turn) -> Json:
    edit = turn.edit
    return {
        "turn": turn.number,
        **{name: turn.request[name] for name in COLUMNS},
        "kind": turn.kind,
        "base": turn.base,
        "edit": edit and {"kept": edit.kept, "removed": _placed(edit.removed), "inserted": _placed(edit.inserted)},
        "messages": _placed(turn.messages),
        "reply": list(map(_message, turn.reply)),
        "attempts": turn.attempts,
        "findings": turn.findings,
    }


def _placed(messages: list[PositionedMessage]) -> list[Json]:
    return [{"position": position, **_message(message)} for position, message in messages]


def _message(message: Message) -> Json:
    return {"role": message.role, "text": "\n".join(paragraphs_of(message))}


def _cells(row: Json) -> list[object]:
    return [dumps(row[name]).decode() if isinstance(row[name], list | dict) else row[name] for name in _FIELDS]
