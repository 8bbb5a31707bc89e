"""A conversation that reads from top to bottom, for `gateway show` and the dashboard to render.

Each request resends the history. So a turn is compared with the earlier turn that it has most in common with, its
*base*, and only the difference is told. Messages are compared by what they say, since clients move cache marks, drop
reasoning and respell a tool's arguments from one turn to the next.
"""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

from gateway.audit.reading.conversations import StoredTurn, Turns
from gateway.audit.reading.requests import Summary
from gateway.core.jsonio import Json, dumps, loads_or_none
from gateway.transcripts.messages import Message, Part, read_choices, read_message, with_resumptions

Kind = Literal["opening", "continued", "retried", "regenerated", "edited", "compacted", "separate", "missing", "tool"]

_BASES_TRIED = 50
_FEWEST_COMPACTED = 3  # a history that lost fewer messages was edited
_SUMMARY_ENDING = 60  # characters, by which a summary is known again
_CALLS = ("tool_call", "function_call")
_NOT_TEXT = (*_CALLS, "reasoning", "attachment", "data")
_INSTRUCTIONS = ("system", "developer")
_LEFT_OUT = Message("left out", [Part("text", "This message is too large to show here. The request itself has it.")])


class PositionedMessage(NamedTuple):
    position: int  # in its request's messages, from 0
    message: Message


class Edit(NamedTuple):
    """How a history differs from its base's messages and reply."""

    kept: int
    removed: list[PositionedMessage]  # by their positions in the base, whose reply comes last
    inserted: list[PositionedMessage]  # what is new before the last message that was kept


class Turn(NamedTuple):
    number: int  # from 1
    request: Summary
    kind: Kind
    base: int | None  # the number of the turn that it goes on from, repeats or changes
    edit: Edit | None  # where it is "edited" or "compacted"
    messages: list[PositionedMessage]  # what is new at the end of the history
    reply: list[Message]  # one for each choice
    attempts: list[Json]
    findings: list[Json]
    is_compared: bool  # with the turn just before it, at least

    @property
    def failed_attempts(self) -> list[Json]:
        return [attempt for attempt in self.attempts if attempt["outcome"] not in ("ok", "running")]

    @property
    def note(self) -> str | None:
        """How it follows from the turns before it, unless it simply goes on from the last."""
        match self.kind:
            case "continued" if self.base != self.number - 1:
                return f"Goes on from turn {self.base}."
            case "retried":
                return f"Turn {self.base} was sent again."
            case "regenerated":
                return f"Another reply to turn {self.base} was asked for."
            case "separate" if self.is_compared:
                return "It does not repeat the history of the turns just before it."
            case "tool":
                return "A call of a tool, through the gateway."
        if self.edit is None:
            return None
        kept, removed, inserted = self.edit
        counts = f"{kept:,} kept, {len(removed):,} removed" + (f", {len(inserted):,} put in" if inserted else "")
        return f"The history of turn {self.base} was {self.kind}: {counts}."


class _ParsedMessage(NamedTuple):
    message: Message
    content_id: int  # the same for messages that say the same


class _ParsedTurn(NamedTuple):
    number: int
    stored: StoredTurn
    history: list[_ParsedMessage]
    choices: list[_ParsedMessage]
    content_ids: frozenset[int]  # of both


def read_turns(turns: Turns) -> list[Turn]:
    """This parses every message, so a server calls it on a thread."""
    reader = _Reader(turns.messages)
    numbered = enumerate([*turns.earlier, *turns.listed], turns.first - len(turns.earlier))
    every = [reader.turn(number, stored) for number, stored in numbered]
    earlier, listed = every[: len(turns.earlier)], every[len(turns.earlier) :]

    candidates = list(filter(_is_chat, earlier))
    without_content = {turn.number for turn in every if turn.stored.history is None}
    read = []
    for turn in listed:
        is_compared = _is_chat(turn) and bool(candidates)
        base = _base(turn, candidates[-_BASES_TRIED:]) if is_compared else None
        read.append(_turn(turn, base, is_compared and turn.number - 1 not in without_content))
        if _is_chat(turn):
            candidates.append(turn)
    return read


class _Reader:
    def __init__(self, stored: dict[int, str]) -> None:
        self._content_ids: dict[Hashable, int] = {}
        self._messages = {id: self._from_json(json) for id, json in stored.items()}

    def turn(self, number: int, stored: StoredTurn) -> _ParsedTurn:
        history = [self._messages.get(id) or self._left_out(id) for id in stored.history or ()]
        choices = [self._parsed_message(choice) for choice in read_choices(loads_or_none(stored.reply or "null")) or ()]
        return _ParsedTurn(
            number, stored, history, choices, frozenset(parsed.content_id for parsed in history + choices)
        )

    def _left_out(self, id: int) -> _ParsedMessage:
        self._messages[id] = self._parsed_message(_LEFT_OUT, attached=id)
        return self._messages[id]

    def _from_json(self, json: str) -> _ParsedMessage:
        stored = loads_or_none(json)
        if isinstance(stored, str):  # a prompt, or an input to embed
            stored = {"role": "user", "content": stored}
        return self._parsed_message(read_message(stored), _attached(stored))

    def _parsed_message(self, message: Message, attached: int = 0) -> _ParsedMessage:
        calls = tuple(_call(part) for part in message.parts if part.kind in _CALLS)
        content_id = (message.role, message.result_of, _text(message), calls, attached)
        return _ParsedMessage(message, self._content_ids.setdefault(content_id, len(self._content_ids)))


def _text(message: Message) -> str:
    return "".join(part.text for part in message.parts if part.kind not in _NOT_TEXT).strip()


def _call(part: Part) -> tuple[str, str | bytes]:
    arguments = loads_or_none(part.text or "{}")
    return part.name, part.text if arguments is None else dumps(arguments)


def _attached(stored: Any) -> int:
    """A hash of a message's images and files, of which a `Part` has only the size."""
    content = stored.get("content") if isinstance(stored, dict) else None
    items = [item for item in content if isinstance(item, dict)] if isinstance(content, list) else []
    attached = [item.get(str(item.get("type")), item) for item in items if "text" not in item]
    return hash(dumps(attached)) if attached else 0


def _is_chat(turn: _ParsedTurn) -> bool:
    """A token count or an embedding is answered without choices, and nothing goes on from it."""
    is_answered_otherwise = turn.stored.request["outcome"] == "ok" and not turn.choices
    return bool(turn.history) and not (is_answered_otherwise or _is_tool(turn))


def _is_tool(turn: _ParsedTurn) -> bool:
    return bool(turn.stored.request["endpoint"].startswith("/mcp/"))


def _base(turn: _ParsedTurn, candidates: list[_ParsedTurn]) -> _ParsedTurn | None:
    """Of those that share the most with it, the latest."""
    history = {parsed.content_id for parsed in turn.history}
    if candidates[-1].choices and candidates[-1].content_ids <= history:
        return candidates[-1]
    if _takes_up_summary(turn, candidates[-1]):
        return candidates[-1]
    base = max(reversed(candidates), key=lambda earlier: len(earlier.content_ids & history))
    return base if _shares_messages(turn, base) else None


def _shares_messages(turn: _ParsedTurn, base: _ParsedTurn) -> bool:
    return any(
        parsed.content_id in base.content_ids for parsed in turn.history if parsed.message.role not in _INSTRUCTIONS
    )


def _takes_up_summary(turn: _ParsedTurn, base: _ParsedTurn) -> bool:
    """Whether the base asked for a summary, which now stands in a much shorter history.

    A request for a title or for follow-up questions quotes a reply too, but with its question.
    """
    if not base.choices or len(base.history) + 1 - len(turn.history) < _FEWEST_COMPACTED:
        return False
    question = next((_text(message) for message, _ in reversed(base.history) if message.role == "user"), "")
    ending = _text(base.choices[0].message).removesuffix("</summary>").strip()[-_SUMMARY_ENDING:]
    if not ending or "summar" not in question.lower():
        return False
    new = (parsed.message for parsed in turn.history if parsed.content_id not in base.content_ids)
    return any(ending in text and question not in text for text in map(_text, new))


def _turn(turn: _ParsedTurn, base: _ParsedTurn | None, is_compared: bool) -> Turn:
    stored = turn.stored
    kind: Kind
    if base:
        kind, edit, new = _difference(turn, base)
    else:
        kind = "missing" if stored.history is None else "opening" if turn.number == 1 else "separate"
        kind = "tool" if turn.history and _is_tool(turn) else kind
        edit, new = None, range(len(turn.history))
    reply = [with_resumptions(choice.message, stored.attempts) for choice in turn.choices]
    messages, base_number = _placed(turn.history, new), base.number if base else None
    attempts, findings = stored.attempts, stored.findings
    return Turn(turn.number, stored.request, kind, base_number, edit, messages, reply, attempts, findings, is_compared)


def _difference(turn: _ParsedTurn, base: _ParsedTurn) -> tuple[Kind, Edit | None, range]:
    """With the positions of what is new at the end."""
    history = turn.history
    content_ids = {parsed.content_id for parsed in history}
    answers = [choice for choice in base.choices if choice.content_id in content_ids] or base.choices
    old = base.history + answers[:1]
    same = _common_start(old, history)
    if same == len(base.history) == len(history):
        return "regenerated" if base.stored.request["outcome"] == "ok" else "retried", None, range(0)
    is_answered = base.stored.request["outcome"] == "ok"  # a client may well drop half an answer
    if same == len(old) or (same == len(base.history) and not is_answered):
        return "continued", None, range(same, len(history))

    kept = _kept(old, history, same)
    end = max(kept, default=same - 1) + 1
    inserted = [position for position in range(same, end) if position not in kept]
    removed = sorted(set(range(same, len(old))) - set(kept.values()))
    edit = Edit(same + len(kept), _placed(old, removed), _placed(history, inserted))
    # A history that was only trimmed, or wound back, has nothing that stands in for what it lost.
    has_stand_in = any(message.role not in _INSTRUCTIONS for _, message in edit.inserted)
    last_kept = max(kept.values(), default=0)
    shortened_by = sum(position < last_kept for position in removed) - len(inserted)
    is_compacted = (has_stand_in and shortened_by >= _FEWEST_COMPACTED) or _takes_up_summary(turn, base)
    return "compacted" if is_compacted else "edited", edit, range(end, len(history))


def _common_start(old: list[_ParsedMessage], new: list[_ParsedMessage]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a.content_id != b.content_id)
    return next(differing, min(len(old), len(new)))


def _kept(old: list[_ParsedMessage], new: list[_ParsedMessage], start: int) -> dict[int, int]:
    """From positions in `new` to those in `old`. It takes linear time, where a true diff would not.

    What follows the last answer is this turn's question, even if the same words were said before.
    """
    last_answer = max(
        (index for index, parsed in enumerate(new) if parsed.message.role == "assistant"), default=len(new)
    )
    places: dict[int, list[int]] = {}
    for position in range(start, len(old)):
        places.setdefault(old[position].content_id, []).append(position)
    return {
        position: places[new[position].content_id].pop()
        for position in reversed(range(start, min(last_answer + 1, len(new))))
        if places.get(new[position].content_id)
    }


def _placed(messages: list[_ParsedMessage], positions: Sequence[int]) -> list[PositionedMessage]:
    return [PositionedMessage(position, messages[position].message) for position in positions]
