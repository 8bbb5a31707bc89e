"""The page of one conversation."""

from itertools import islice

from aiohttp import web

from gateway.audit.reading.conversations import conversation_turns, first_turn_with
from gateway.audit.reading.filters import Filters
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dashboard.excerpts import ShownMessage, says, shown
from gateway.dashboard.visit import Visit, whole_number
from gateway.db.connection import Connection
from gateway.keys.viewer import Viewer
from gateway.transcripts.conversation import PositionedMessage, Turn, read_turns

TURNS_PER_PAGE = 25
_MESSAGES_PER_TURN = 12
_MAX_CHARACTERS = 4000  # of one message; the request's own page has more
_MAX_REPLIES = 4


async def show(visit: Visit) -> web.Response:
    return await visit.page("conversation.html", page)


def page(db: Connection, viewer: Viewer, query: dict[str, str]) -> Json:
    """It shows the stretch that has the turn numbered `turn`, or else the first turn that says `text`."""
    id, text, asked_for = query.get("id", ""), query.get("text", ""), whole_number(query, "turn")
    found = None
    if id and text and not asked_for:
        with db.snapshot():
            found = first_turn_with(db, viewer.narrowed(Filters(conversation=id, text=text)))
    wanted = asked_for or found or 1
    first = wanted - (wanted - 1) % TURNS_PER_PAGE
    turns = conversation_turns(db, id, first, TURNS_PER_PAGE)
    if turns and not viewer.rows.has(turns.conversation):
        turns = None
    if turns is None or not turns.listed:
        what = "conversation with that id" if turns is None else "such turn of that conversation"
        raise ApiError(404, f"The log has no {what}. It may have been pruned or erased.")
    # What an edit removed is quoted from an earlier turn.
    for stored in (*turns.earlier, *turns.listed):
        viewer.require_content("conversation", stored.request)
    paging = {"first": first, "last": first + len(turns.listed) - 1, "size": TURNS_PER_PAGE}
    return {
        "conversation": turns.conversation,
        "paging": paging,
        "turns": [_shown_turn(turn, text) for turn in read_turns(turns)],
        "wanted": text,
        "found": found,
    }


def _shown_turn(turn: Turn, wanted: str) -> Json:
    return {
        "turn": turn,
        "messages": _latest(turn.messages, wanted),
        "removed": _latest(turn.edit.removed, "") if turn.edit else [],
        "inserted": _latest(turn.edit.inserted, wanted) if turn.edit else [],
        "replies": [shown(choice, _MAX_CHARACTERS, wanted) for choice in turn.reply[:_MAX_REPLIES]],
        "findings": _findings(turn),
    }


def _findings(turn: Turn) -> list[Json]:
    """One for each detector. One in the history comes with every turn, and is told again only if it did something."""
    new_positions = {placed.position for placed in (*turn.messages, *(turn.edit.inserted if turn.edit else ()))}
    told = {}
    for finding in turn.findings:
        if finding["action"] != "record" or finding["position"] is None or finding["position"] in new_positions:
            told[finding["guard"], finding["detector"]] = finding
    return list(told.values())


def _latest(messages: list[PositionedMessage], wanted: str) -> list[tuple[ShownMessage, bool]]:
    """With the first earlier one that says `wanted`. Each comes with whether it does."""
    every = [message for _, message in messages]
    earlier, latest = every[:-_MESSAGES_PER_TURN], every[-_MESSAGES_PER_TURN:]
    found = islice((message for message in earlier if says(message, wanted)), 1)
    return [(shown(message, _MAX_CHARACTERS, wanted), says(message, wanted)) for message in (*found, *latest)]
