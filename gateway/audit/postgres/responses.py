"""Earlier responses in a PostgreSQL log."""

import asyncio
from collections.abc import Sequence
from typing import Any

import asyncpg

from gateway.audit.postgres.connection import Link, store_errors
from gateway.audit.responses import MAX_READS, READ_SECONDS, History, LoggedResponse
from gateway.config.postgres_url import PostgresUrl

# Subqueries make each piece one look-up by its id. For a join, the planner may choose to read the whole table.
_MESSAGES = "unnest(pieces[first_message:last_message]) WITH ORDINALITY item (id, place)"
_FIND = f"""
    SELECT ARRAY(
        SELECT ROW(
            seq, response_digest, model, outcome, finish_reason, error,
            extract(epoch FROM started_at)::float8 + duration_ms / 1000,
            coalesce((SELECT octet_length(json) FROM reply WHERE reply.request = seq), 0),
            CASE WHEN response_digest = $3 THEN (
                SELECT sum((SELECT octet_length(json) FROM piece WHERE piece.id = item.id)) FROM {_MESSAGES}
            ) ELSE 0 END
        )
        FROM request JOIN body ON body.request = seq
        WHERE response_digest = ANY ($2::bytea[]) AND key_name IS NOT DISTINCT FROM $1
    )
"""
_REPLIES = "SELECT ARRAY(SELECT ROW(request, json) FROM reply WHERE request = ANY ($1::bigint[]))"
_HISTORY = f"""
    SELECT
        (
            SELECT (SELECT json FROM piece WHERE id = pieces[(field ->> 1)::integer])
            FROM body, jsonb_array_elements(fields) AS field WHERE request = $1 AND field ->> 0 = 'instructions'
        ),
        ARRAY(
            SELECT (SELECT json FROM piece WHERE piece.id = item.id)
            FROM body, {_MESSAGES} WHERE request = $1 ORDER BY place
        ),
        ARRAY(
            SELECT wanted FROM unnest($2::text[]) AS wanted WHERE EXISTS (
                SELECT FROM body, jsonb_array_elements(fields) AS field,
                    unnest(pieces[(field ->> 1)::integer:(field ->> 2)::integer]) AS item (id)
                WHERE request = $1 AND field ->> 0 = 'input'
                    AND strpos((SELECT json FROM piece WHERE piece.id = item.id), '"type":"' || wanted || '"') > 0
            )
        )
"""
_REQUEST_JSON = "SELECT (SELECT whole_request(body)::text FROM body WHERE request = $1)"


class PostgresResponseLog:
    """Keeps its connections, each of which is made when it is first needed."""

    def __init__(self, url: PostgresUrl) -> None:
        self._links = [Link(url) for _ in range(MAX_READS)]
        self._idle: asyncio.LifoQueue[Link] = asyncio.LifoQueue()
        for link in self._links:
            self._idle.put_nowait(link)

    async def find(self, key_name: str | None, digests: list[bytes], measured: bytes | None) -> list[LoggedResponse]:
        (rows,) = await self._fetch(_FIND, key_name, digests, measured)
        return list(map(LoggedResponse._make, rows))

    async def replies(self, seqs: list[int]) -> dict[int, str]:
        (rows,) = await self._fetch(_REPLIES, seqs)
        return dict(rows)

    async def history(self, seq: int, item_types: Sequence[str]) -> History:
        return History(*await self._fetch(_HISTORY, seq, item_types))

    async def request_json(self, seq: int) -> str | None:
        text: str | None = (await self._fetch(_REQUEST_JSON, seq))[0]
        return text

    def close(self) -> None:
        for link in self._links:
            link.close()

    async def _fetch(self, query: str, *values: Any) -> asyncpg.Record:
        link = await self._idle.get()
        try:
            with store_errors():
                return await link.fetch_row(query, *values, seconds=READ_SECONDS)
        finally:
            self._idle.put_nowait(link)
