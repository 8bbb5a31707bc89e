"""Earlier responses in a SQLite log."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from gateway.audit.responses import MAX_READS, History, LoggedResponse
from gateway.audit.sqlite.database import open_for_reading, store_errors
from gateway.audit.sqlite.rows import listed
from gateway.audit.store import StoreUnavailable
from gateway.core.errors import UserError
from gateway.core.jsonio import dumps, loads

_MESSAGES = "json_each(body.messages) AS item CROSS JOIN piece ON piece.id = item.value"
# JSON cannot hold the digests, and a statement takes only so many values. So they come joined, as one blob.
_FIND = f"""
    WITH RECURSIVE wanted (start) AS (
        SELECT 1 UNION ALL SELECT start + :size FROM wanted WHERE start + :size <= length(:digests)
    )
    SELECT
        seq, response_digest, model, outcome, finish_reason, error,
        strftime('%s', substr(started_at, 1, 19)) + substr(started_at, 20) + duration_ms / 1000.0,
        coalesce((SELECT length(CAST(json AS BLOB)) FROM reply WHERE reply.request = seq), 0),
        iif(response_digest = :measured, (SELECT sum(length(CAST(piece.json AS BLOB))) FROM {_MESSAGES}), 0)
    FROM wanted
    CROSS JOIN request INDEXED BY request_response ON response_digest = substr(:digests, start, :size)
    CROSS JOIN body ON body.request = seq
    WHERE key_name IS :key_name
"""
_REPLIES = "SELECT request, reply.json FROM json_each(?) AS wanted CROSS JOIN reply ON request = wanted.value"
_HISTORY = f"""
    SELECT -1, piece.json FROM body CROSS JOIN piece ON piece.id = json_extract(fields, '$.instructions')
    WHERE request = :seq
    UNION ALL
    SELECT -2, json_group_array(wanted.value) FROM json_each(:item_types) AS wanted WHERE EXISTS (
        SELECT 1 FROM body CROSS JOIN json_each(fields, '$.input') AS item CROSS JOIN piece ON piece.id = item.value
        WHERE request = :seq AND instr(piece.json, '"type":"' || wanted.value || '"')
    )
    UNION ALL
    SELECT item.key, piece.json FROM body CROSS JOIN {_MESSAGES} WHERE request = :seq
"""
_REQUEST_JSON = "SELECT request_json FROM requests WHERE id = (SELECT id FROM request WHERE seq = ?)"


class SqliteResponseLog:
    """Each read opens the file anew, so none goes on reading a log that has been replaced."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._threads = ThreadPoolExecutor(MAX_READS, "responses")

    async def find(self, key_name: str | None, digests: list[bytes], measured: bytes | None) -> list[LoggedResponse]:
        values = {"key_name": key_name, "digests": b"".join(digests), "size": len(digests[0]), "measured": measured}
        return list(map(LoggedResponse._make, await self._fetch(_FIND, values)))

    async def replies(self, seqs: list[int]) -> dict[int, str]:
        return dict(await self._fetch(_REPLIES, listed(seqs)))

    async def history(self, seq: int, item_types: Sequence[str]) -> History:
        by_position = dict(await self._fetch(_HISTORY, {"seq": seq, "item_types": dumps(item_types).decode()}))
        instructions, found_types = by_position.pop(-1, None), loads(by_position.pop(-2))
        return History(instructions, [by_position[position] for position in sorted(by_position)], found_types)

    async def request_json(self, seq: int) -> str | None:
        rows = await self._fetch(_REQUEST_JSON, (seq,))
        return rows[0][0] if rows else None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _fetch(self, query: str, values: Any) -> list[Any]:
        def fetch() -> list[Any]:
            try:
                with store_errors(), closing(open_for_reading(self._database)) as connection:
                    return connection.execute(query, values).fetchall()
            except UserError as error:
                raise StoreUnavailable(str(error)) from None

        return await asyncio.get_running_loop().run_in_executor(self._threads, fetch)
