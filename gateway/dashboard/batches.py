"""The list of batches with their progress, and the page that compares a replay with its originals."""

from aiohttp import web

from gateway.audit.reading.requests import summaries
from gateway.batches.comparison import Pair, pair_ids, read_pairs, summarise
from gateway.batches.store import find_batch, list_batches
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, as_text, loads
from gateway.dashboard.visit import Visit, whole_number
from gateway.db.connection import Connection
from gateway.keys.viewer import Viewer

_BATCHES_PER_PAGE = 50
_PAIRS_PER_PAGE = 20


async def show(visit: Visit) -> web.Response:
    return await visit.page("batches.html", _batches)


async def show_replay(visit: Visit) -> web.Response:
    return await visit.page("replay.html", _replay)


def _batches(db: Connection, viewer: Viewer, query: dict[str, str]) -> Json:
    found = list_batches(db, _BATCHES_PER_PAGE + 1, query.get("before"), viewer.rows)
    listed = [batch._asdict() | {"models": loads(batch.models)} for batch in found[:_BATCHES_PER_PAGE]]
    return {"batches": listed, "cursor": listed[-1]["id"] if len(found) > len(listed) else None}


def _replay(db: Connection, viewer: Viewer, query: dict[str, str]) -> Json:
    batch = find_batch(db, query["id"], viewer.rows)
    if not batch.is_replay:
        raise ApiError(404, "That batch is not a replay.")
    pairs = [pair.without_content() for pair in read_pairs(db, pair_ids(db, batch))]
    pairs.sort(key=lambda pair: -pair.verdict.difference)
    start = whole_number(query, "start") or 0
    readable = [
        (pair.original.row["id"], pair.replay.row["id"])
        for pair in pairs[start : start + _PAIRS_PER_PAGE]
        if viewer.reads("replay", pair.original.row) and viewer.reads("replay", pair.replay.row)
    ]
    shown = list(read_pairs(db, readable))
    return {
        "batch": batch,
        "model": loads(batch.models)[0],
        "summary": summarise(pairs),
        "pairs": shown,
        "prompts": _prompts(db, shown),
        "as_text": as_text,
        "paging": {"start": start, "size": _PAIRS_PER_PAGE},
    }


def _prompts(db: Connection, pairs: list[Pair]) -> dict[str, str | None]:
    return {row["id"]: row["preview"] for row in summaries(db, [pair.original.row["seq"] for pair in pairs])}
