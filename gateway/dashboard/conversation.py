"""The page of one conversation."""

from aiohttp import web

from gateway.audit.reading.conversations import conversation_turns
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dashboard.excerpts import ShownMessage, shown
from gateway.dashboard.request import whole_number
from gateway.dashboard.visit import Visit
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
    """It shows the stretch that has the turn numbered `turn`."""
    wanted = max(whole_number(query, "turn") or 1, 1)
    first = wanted - (wanted - 1) % TURNS_PER_PAGE
    turns = conversation_turns(db, query.get("id", ""), first, TURNS_PER_PAGE)
    if turns and not viewer.rows.has(turns.conversation):
        turns = None
    if turns is None or not turns.listed:
        what = "conversation with that id" if turns is None else "such turn of that conversation"
        raise ApiError(404, f"The log has no {what}. It may have been pruned or erased.")
    # What an edit removed is quoted from an earlier turn.
    for stored in (*turns.earlier, *turns.listed):
        viewer.require_content("conversation", stored.request)
    paging = {"first": first, "last": first + len(turns.listed) - 1, "size": TURNS_PER_PAGE}
    return {"conversation": turns.conversation, "paging": paging, "turns": list(map(_shown_turn, read_turns(turns)))}


def _shown_turn(turn: Turn) -> Json:
    new_positions = {placed.position for placed in (*turn.messages, *(turn.edit.inserted if turn.edit else ()))}
    return {
        "turn": turn,
        "messages": _latest(turn.messages),
        "removed": _latest(turn.edit.removed) if turn.edit else [],
        "inserted": _latest(turn.edit.inserted) if turn.edit else [],
        "replies": [shown(choice, _MAX_CHARACTERS) for choice in turn.reply[:_MAX_REPLIES]],
        # A finding in the history comes again with every turn, so it is told where its message is new.
        "findings": [each for each in turn.findings if each["position"] is None or each["position"] in new_positions],
    }


def _latest(messages: list[PositionedMessage]) -> list[tuple[int, ShownMessage]]:
    return [(position, shown(message, _MAX_CHARACTERS)) for position, message in messages[-_MESSAGES_PER_TURN:]]
