"""The intake of requests that hold media, leave their model out, or refer to earlier responses."""

from typing import Any

from gateway.core.call import Call
from gateway.core.jsonio import Json
from gateway.dialects.responses.dialect import Responses
from gateway.dialects.responses.references import References, digest_of, references_in
from gateway.routing.catalog import models_able_to
from gateway.server.buffers import Claim
from gateway.server.intake import Intake
from gateway.server.pacing import Pacer, beside_the_loop_if


class MediaIntake(Intake):
    async def _decode(self, data: bytes | bytearray) -> tuple[Any, Any]:
        dialect, content_type = self._dialect, self._request.headers.get("Content-Type", "")
        sent: Any = await beside_the_loop_if(self._is_large, dialect.decode, data, content_type)
        if sent is None:
            sent, _ = await super()._decode(data)
        return sent, await beside_the_loop_if(self._is_large, dialect.without_media, sent)


class ModelInferringIntake(Intake):
    _able_models: list[str] | None = None

    async def _translate(self, sent: Json) -> Call:
        if (kind := self._dialect.infers_model_for) and not sent.get("model"):
            self._able_models = await models_able_to(kind, self._gateway.router, self._key)
        return await super()._translate(sent)

    def _callable_models(self) -> list[str]:
        return super()._callable_models() if self._able_models is None else self._able_models


class ResponsesIntake(Intake):
    _dialect: Responses
    _history_claim: Claim | None = None

    def release(self) -> None:
        super().release()
        if self._history_claim:
            self._gateway.buffers.release(self._history_claim)

    async def _translate(self, sent: Json) -> Call:
        dialect, recorder = self._dialect, self._recorder
        dialect.can_store = self._gateway.config.responses.store and recorder.record.keeps_content
        if not self._is_refused and (references := references_in(sent)):
            await self._restore(references, sent)
        call = await super()._translate(sent)
        if dialect.is_stored:
            recorder.note_response_digest(digest_of(dialect.token))
        return call

    async def _restore(self, references: References, sent: Json) -> None:
        """Give the dialect the earlier responses that the request refers to."""
        gateway, buffers, recorder = self._gateway, self._gateway.buffers, self._recorder
        located = await gateway.stored_responses.locate(references, recorder.record.key_name)
        claim = self._history_claim = Claim(located.size)
        if not buffers.take_if_small(claim):
            await buffers.wait_for_room(claim, recorder.client, gateway.config.timeouts.queue)
        self._dialect.restored, is_large = await gateway.stored_responses.restore(located, sent)
        buffers.note_arrived(claim, located.size)
        self._is_large |= is_large
        self._pacer = Pacer()  # the wait for the log was no work
        self._pacer.is_slow = self._is_large
