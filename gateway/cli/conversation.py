"""A conversation as a page of text, in which each turn has only what is new."""

from collections.abc import Iterator
from itertools import chain

from gateway.audit.store import COLUMNS, Conversation, ReadableStore, Turns
from gateway.cli.database import result
from gateway.cli.output import counted, emit, json_line, money, one_line, outcome_colour, print_rows, styled
from gateway.cli.transcript import paragraphs_of, print_section
from gateway.core.errors import UserError
from gateway.core.jsonio import Json, dumps
from gateway.transcripts.conversation import Placed, Turn, read_turns
from gateway.transcripts.explanations import why_no_content
from gateway.transcripts.messages import Message

_TURNS_AT_ONCE = 200
_REMOVED_SHOWN = 3
_REMOVED_CHARACTERS = 80
_FIELDS = ("turn", *COLUMNS, "kind", "base", "edit", "messages", "reply", "attempts", "findings")


def print_conversation(reader: ReadableStore, conversation_id: str, format: str) -> None:
    stretches = _stretches(reader, conversation_id)
    first = next(stretches, None)
    if first is None:
        raise UserError(
            f"The log has no conversation {one_line(conversation_id)}. `gateway usage --by conversation` lists them."
        )
    turns = chain.from_iterable(map(read_turns, chain([first], stretches)))
    if format == "table":
        _print_heading(first.conversation)
        for turn in turns:
            _print_turn(turn)
    elif format == "jsonl":
        for turn in turns:
            emit(json_line(_as_json(turn)))
    else:
        print_rows(format, _FIELDS, ([_cells(_as_json(turn))] for turn in turns))


def _stretches(reader: ReadableStore, conversation_id: str) -> Iterator[Turns]:
    first = 1
    while (stretch := result(reader.turns(conversation_id, first, _TURNS_AT_ONCE))) and stretch.listed:
        yield stretch
        first += len(stretch.listed)
        if first > stretch.conversation["requests"]:
            return


def _print_heading(conversation: Conversation) -> None:
    sender = _joined(conversation, key_name="key {}", team="team {}", end_user="user {}")
    figures = _joined(conversation, prompt_tokens="{:,} tokens in", completion_tokens="{:,} out")
    totals = [counted(conversation["requests"], "turn"), f"{conversation['failed']:,} failed", figures]
    period = f"{conversation['started_at'][:19]} to {conversation['last_at'][:19]} UTC"
    emit(styled(f"conversation {one_line(conversation['id'])}", bold=True) + "\n")
    for line in filter(None, (sender, period, ", ".join(totals + _cost(conversation)))):
        emit(f"  {line}\n")


def _print_turn(turn: Turn) -> None:
    request = turn.request
    outcome = styled(request["outcome"], fg=outcome_colour(request["outcome"]), bold=True)
    emit(f"\n{styled(f'── turn {turn.number}', bold=True)}  {request['id']}  {outcome}\n")
    route = _joined(request, model="model {}", upstream="upstream {}", duration_ms="{:,.0f} ms")
    facts = ", ".join(filter(None, [request["started_at"][:19], route, *_cost(request)]))
    for line in (facts, *_notes(turn)):
        emit(f"  {styled(one_line(line), dim=True)}\n")
    for _, message in turn.edit.inserted if turn.edit else ():
        print_section(message.role, paragraphs_of(message), " (put into the history)")
    for _, message in turn.messages:
        print_section(message.role, paragraphs_of(message))
    for message in turn.reply:
        print_section("assistant", paragraphs_of(message), " (reply)")


def _notes(turn: Turn) -> Iterator[str]:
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
    return one_line(", ".join(text.format(row[name]) for name, text in templates.items() if row[name] is not None))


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


def _placed(messages: list[Placed]) -> list[Json]:
    return [{"position": position, **_message(message)} for position, message in messages]


def _message(message: Message) -> Json:
    return {"role": message.role, "text": "\n".join(paragraphs_of(message))}


def _cells(row: Json) -> list[object]:
    return [dumps(row[name]).decode() if isinstance(row[name], list | dict) else row[name] for name in _FIELDS]
