"""OpenAI's Files and Batch APIs. What changes something gets a row in the log; reading one's own does not."""

import asyncio
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from aiohttp import BadContentDispositionHeader, BadContentDispositionParam, BodyPartReader, web
from aiohttp.http import HttpProcessingError
from msgspec.structs import replace

from gateway.audit.ownership import Owner, Scope
from gateway.audit.recorder import label
from gateway.audit.upkeep.batch_files import delete_portion
from gateway.batches import files, store
from gateway.batches.files import FILE_SECONDS, File, lifetime, new_id
from gateway.batches.line import require_bodies
from gateway.batches.service import Batches
from gateway.batches.shapes import batch_object, downloaded, file_object, list_object
from gateway.batches.store import Batch
from gateway.batches.upload import ENDPOINTS, Splitter
from gateway.core.errors import ApiError, UserError, invalid
from gateway.core.fields import STRING, expect
from gateway.core.jsonio import Json, dumps
from gateway.core.pacing import in_thread
from gateway.db.connection import Connection, StoreError
from gateway.dialects.base import Dialect
from gateway.keys.viewer import Viewer
from gateway.pipeline.bounds import parse_json
from gateway.pipeline.features import Feature
from gateway.pipeline.request import Request
from gateway.pipeline.state import Gateway
from gateway.pipeline.wrong_keys import authenticate
from gateway.server.client import HttpClient, error_response
from gateway.server.client_api import NO_STORE, reply_with

P = ParamSpec("P")
T = TypeVar("T")

_BLOCK_BYTES = 2**19  # for one transaction
_FORM_BYTES = 2**14  # the most that an upload holds besides its file
_MAX_FIELDS = 16
_MAX_SETTINGS_BYTES = 2**17
_UPLOADS_AT_ONCE = 4  # of one owner. Each may hold a line as large as a request
_MIN_FILE_SECONDS = 3600

# These would quote an upload in the process log, and Python would keep each wording for ever.
for _category in (BadContentDispositionHeader, BadContentDispositionParam):
    warnings.simplefilter("ignore", _category)


class BatchApi(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self._batches = gateway.features.get(Batches)
        self._uploads: WeakValueDictionary[Owner, asyncio.Semaphore] = WeakValueDictionary()

    async def upload(self, http: web.Request) -> web.StreamResponse:
        async def work(request: Request) -> Json:
            gateway = self._gateway
            require_bodies(request.principal.key, gateway.keyring, gateway.config)
            if (http.content_length or 0) - _FORM_BYTES > gateway.config.limits.max_file_mb * 2**20:
                raise self._file_too_large()
            # Not `http.content_type`, whose parser raises on some parameters.
            media_type = http.headers.get("Content-Type", "").partition(";")[0].strip().lower()
            if media_type != "multipart/form-data" or "Content-Encoding" in http.headers:
                raise ApiError(400, "The body must be multipart/form-data, and not compressed")
            seconds = gateway.config.timeouts.total
            try:
                turns = self._uploads.setdefault(request.principal.owner, asyncio.Semaphore(_UPLOADS_AT_ONCE))
                async with asyncio.timeout(seconds), turns:
                    return file_object(await self._take_upload(http, request, seconds))
            except TimeoutError:
                raise ApiError(408, "The file did not arrive in time", "upload_timeout") from None
            except (ValueError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
                raise ApiError(400, "The body is not valid multipart/form-data") from None

        return await self._change(http, "/v1/files", work)

    async def list_files(self, http: web.Request) -> web.StreamResponse:
        def read(db: Connection, owner: Owner) -> Json:
            limit, order = _limit(http, files.MAX_FILES, files.MAX_FILES), http.query.get("order", "desc")
            if order not in ("asc", "desc"):
                raise invalid("order", "must be asc or desc")
            after, purpose = label(http.query.get("after")), label(http.query.get("purpose"))
            found = files.list_files(db, owner, limit + 1, after, purpose, order == "asc")
            return list_object(list(map(file_object, found)), limit)

        return await self._reply(http, read)

    async def file(self, http: web.Request) -> web.StreamResponse:
        return await self._reply(http, lambda db, owner: file_object(files.find_file(db, owner, _id(http))))

    async def content(self, http: web.Request) -> web.StreamResponse:
        access, log = self._gateway.access, self._gateway.log
        headers = access.cors_headers(http.headers)
        try:
            owner = (await authenticate(self._gateway, http)).owner
            file = await _available(log.read(files.find_file, owner, _id(http)))
        except ApiError as error:
            return error_response(error, headers)
        download = {"Content-Type": "application/octet-stream", "X-Content-Type-Options": "nosniff"}
        response, after = web.StreamResponse(headers=headers | download | NO_STORE), 0
        try:
            await response.prepare(http)
            while http.method == "GET" and (lines := await log.read(files.read_on, owner, file.id, after)):
                await response.write(b"".join(downloaded(file, line) for line in lines))
                after = lines[-1].number
        except (ApiError, StoreError, ConnectionError):
            if http.transport:  # so that a part is not taken for the whole
                http.transport.abort()
        return response

    async def delete(self, http: web.Request) -> web.StreamResponse:
        async def work(request: Request) -> Json:
            await self._write(files.expire_file, request.principal.owner, _id(http))
            while await self._write(delete_portion, _id(http), self._batches.author):
                pass
            return {"id": _id(http), "object": "file", "deleted": True}

        return await self._change(http, "/v1/files/{id}", work)

    async def create(self, http: web.Request) -> web.StreamResponse:
        async def work(request: Request) -> Json:
            config, record = self._gateway.config, request.record
            require_bodies(request.principal.key, self._gateway.keyring, config)
            limits = replace(config.limits, max_body_mb=_MAX_SETTINGS_BYTES / 2**20)
            sent = parse_json(await request.client.read_body(limits, config.timeouts.idle))
            if type(sent) is not dict:
                raise ApiError(400, "The body must be a JSON object")
            if sent.get("endpoint") not in ENDPOINTS:
                raise invalid("endpoint", f"must be one of {', '.join(ENDPOINTS)}")
            if sent.get("completion_window") != "24h":
                raise invalid("completion_window", "must be 24h")
            metadata = _metadata(sent.get("metadata"))
            batch = Batch(
                new_id("batch_"),
                record.key_name,
                record.team,
                record.end_user,
                sent["endpoint"],
                models="[]",
                may_go_outside=True,
                input_file=expect(sent.get("input_file_id"), STRING, "input_file_id"),
                output_seconds=_file_seconds(sent.get("output_expires_after"), "output_expires_after"),
                metadata=None if metadata is None else dumps(request.recorder.masks.apply(metadata)).decode(),
            )
            owner = request.principal.owner
            batch = await self._write(store.create_batch, owner, batch, config.limits, self._batches.author)
            self._batches.wake()
            return batch_object(batch)

        return await self._change(http, "/v1/batches", work)

    async def list_batches(self, http: web.Request) -> web.StreamResponse:
        def read(db: Connection, owner: Owner) -> Json:
            limit = _limit(http, 20, 100)
            found = store.list_batches(db, limit + 1, label(http.query.get("after")), Scope(owner=owner))
            return list_object(list(map(batch_object, found)), limit)

        return await self._reply(http, read)

    async def batch(self, http: web.Request) -> web.StreamResponse:
        return await self._reply(
            http, lambda db, owner: batch_object(store.find_batch(db, _id(http), Scope(owner=owner)))
        )

    async def cancel(self, http: web.Request) -> web.StreamResponse:
        async def work(request: Request) -> Json:
            batch = await self._write(store.cancel_batch, _id(http), Viewer.of(request.principal).controls)
            self._batches.wake()
            is_own = request.principal.owner.owns(batch._asdict())
            return batch_object(batch if is_own else batch._replace(metadata=None))  # which is its owner's text

        return await self._change(http, "/v1/batches/{id}/cancel", work)

    async def _take_upload(self, http: web.Request, request: Request, seconds: float) -> File:
        """The fields may come before the file or after it. What a gateway that dies leaves of it expires."""
        config, owner, record = self._gateway.config, request.principal.owner, request.record
        file = File.new(record.key_name, record.end_user, "batch", seconds)
        await self._write(files.begin_upload, owner, file, config.limits, (http.content_length or 0) - _FORM_BYTES)
        try:
            form, fields = await http.multipart(), dict[str | None, str]()
            for _ in range(_MAX_FIELDS):
                if not isinstance(part := await form.next(), BodyPartReader):
                    break
                if part.name != "file":
                    fields[part.name] = await _text_of(part)
                    _require_purpose(fields.get("purpose", "batch"))
                elif file.outline is None:
                    file = await self._take_lines(part, request, file)
                else:
                    raise invalid("file", "is given twice")
            if file.outline is None:
                raise invalid("file", "is missing")
            _require_purpose(fields.get("purpose"))
            wanted = fields.get("expires_after[seconds]")
            expiry = wanted and {
                "anchor": fields.get("expires_after[anchor]"),
                "seconds": int(wanted) if wanted.isdecimal() and len(wanted) < 10 else None,
            }
            lasts = lifetime(config.audit, _file_seconds(expiry, "expires_after"))
            file = file._replace(expires_at=files.unix_time(file.started_at) + lasts)
            await self._write(files.end_upload, file, self._batches.author)
            return file
        except BaseException:
            with suppress(StoreError, UserError):
                await self._write(files.abandon_upload, file)
                self._batches.sweep()
            raise

    async def _take_lines(self, part: BodyPartReader, request: Request, file: File) -> File:
        config, owner, size = self._gateway.config, request.principal.owner, 0
        splitter = Splitter(file, config.limits, request.recorder.masks.masker)
        async for block in _blocks(part, config.timeouts.idle):
            size += len(block)
            if size > config.limits.max_file_mb * 2**20:
                raise self._file_too_large()
            if lines := await in_thread(splitter.split, block, part.at_eof()):
                await self._write(files.append_upload, owner, file, lines, config.limits, self._batches.author)
        filename = request.recorder.masks.apply(label(part.filename)) or "upload"
        splitter.outline.models = request.recorder.masks.apply(splitter.outline.models)
        return file._replace(bytes=size, filename=filename, outline=dumps(splitter.outline).decode())

    def _file_too_large(self) -> ApiError:
        limit = self._gateway.config.limits.max_file_mb
        return ApiError(
            413, f"The file is larger than the limit of {limit:g} MB (limits.max_file_mb)", "file_too_large"
        )

    async def _write(self, work: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        async with self._batches.writing:
            return await self._gateway.log.write(work, *args, **kwargs)

    async def _change(
        self, http: web.Request, endpoint: str, work: Callable[[Request], Awaitable[Json]]
    ) -> web.StreamResponse:
        async def recorded(request: Request) -> None:
            if self._gateway.is_stopping:
                raise ApiError(503, "The gateway is stopping", "shutting_down", retry_after=1)
            await request.recorder.commit()
            await client.send_whole(dumps(await _available(work(request))))

        client = HttpClient(self._gateway, http)
        await Request(self._gateway, endpoint, Dialect, client).serve(recorded)
        return client.response

    async def _reply(self, http: web.Request, read: Callable[[Connection, Owner], Json]) -> web.StreamResponse:
        log = self._gateway.log
        return await reply_with(self._gateway, http, lambda principal: _available(log.read(read, principal.owner)))


async def _available(work: Awaitable[T]) -> T:
    try:
        return await work
    except (StoreError, UserError):
        message = "Files and batches are kept in the log, which is unavailable"
        raise ApiError(503, message, "audit_unavailable", retry_after=1) from None


async def _blocks(part: BodyPartReader, idle_seconds: float) -> AsyncIterator[bytearray]:
    while not part.at_eof():
        block = bytearray()
        while len(block) < _BLOCK_BYTES and not part.at_eof():
            async with asyncio.timeout(idle_seconds):
                block += await part.read_chunk(_BLOCK_BYTES // 4)
        yield block


async def _text_of(part: BodyPartReader) -> str:
    text = b""
    while not part.at_eof():
        text += await part.read_chunk()
        if len(text) > _FORM_BYTES:
            raise ApiError(400, "The form has a large field that is not named 'file'", param="file")
    return text.decode(errors="replace")


def _id(http: web.Request) -> str:
    return label(http.match_info["id"]) or ""


def _limit(http: web.Request, default: int, most: int) -> int:
    text = http.query.get("limit", str(default))
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= most):
        raise invalid("limit", f"must be from 1 to {most}")
    return int(text)


def _require_purpose(purpose: str | None) -> None:
    if purpose != "batch":
        raise invalid("purpose", "must be batch: this gateway keeps no other files")


def _file_seconds(expiry: Any, param: str) -> int:
    if expiry is None:
        return FILE_SECONDS
    seconds = expiry.get("seconds") if type(expiry) is dict and expiry.get("anchor") == "created_at" else None
    if type(seconds) is not int or not _MIN_FILE_SECONDS <= seconds <= FILE_SECONDS:
        raise invalid(param, f"needs the 'anchor' created_at, and 'seconds' from {_MIN_FILE_SECONDS} to {FILE_SECONDS}")
    return seconds


def _metadata(metadata: Any) -> Json | None:
    if metadata is None:
        return None
    if type(metadata) is not dict or len(metadata) > 16:
        raise invalid("metadata", "must be an object with up to 16 fields")
    if not all(len(name) <= 64 and type(text) is str and len(text) <= 512 for name, text in metadata.items()):
        raise invalid("metadata", "must have names of up to 64 characters, and texts of up to 512")
    return metadata
