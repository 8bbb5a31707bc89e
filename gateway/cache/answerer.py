"""The cache's step in the pipeline. There is no store but the log, where a whole reply is kept with a digest."""

import time
from hashlib import sha256
from operator import itemgetter

import msgspec

from gateway.audit.ownership import Owner
from gateway.audit.record import Record, timestamp
from gateway.cache.lookups import Lookups
from gateway.cache.replies import answer_from, is_repeatable
from gateway.core.call import Call
from gateway.core.fields import without
from gateway.core.jsonio import Json, dumps, loads
from gateway.core.pacing import in_thread_if
from gateway.core.provider_state import reach_of
from gateway.pipeline.bounds import LARGE_BYTES
from gateway.pipeline.features import Feature
from gateway.pipeline.request import Request
from gateway.pipeline.state import Gateway
from gateway.routing.model_settings import apply_settings
from gateway.routing.selection import Selection
from gateway.upstreams.exchange import Answer

_KINDS = ("chat", "completion")  # the log keeps all of their replies
_DELIVERY_FIELDS = ("stream", "stream_options")
# A model writes an object's properties in the order of its schema, so in these the order counts.
_SCHEMA_FIELDS = ("tools", "functions", "response_format", "json_schema", "text", "output_config", "output_format")
_dump_sorted = msgspec.json.Encoder(order="sorted").encode


class Cache(Feature):
    def __init__(self, gateway: Gateway) -> None:
        super().__init__(gateway)
        self._lookups = Lookups(gateway.log)

    async def answer(self, request: Request, call: Call) -> Answer | None:
        key, record, router = request.principal.key, request.record, self._gateway.router
        seconds = min((rules.cache.seconds for rules in router.rules_of(key) if rules.cache), default=0)
        # A digest of a masked request would confirm a guess at what was masked.
        if not seconds or call.kind not in _KINDS or record.body is None or record.request_masked:
            return None
        directives = request.client.headers.get("Cache-Control", "").lower()
        if "no-store" in directives:
            return None
        digest = call.digest = await in_thread_if(record.body.size > LARGE_BYTES, _digest_of, call, record)
        if "no-cache" in directives:
            return None
        # What a fallback said is no answer for a model that may be back.
        candidates = router.plan_for(call, key).candidates_for(call.model, call.side)
        backends = router.backends  # a reload replaces them
        by_digest = {candidate.digest_with(digest): candidate for candidate in candidates}
        if not (found := await self._find(request.recorder.owner, list(by_digest), seconds)):
            return None
        candidate, reply = by_digest[found["cache_digest"]], loads(found["json"])
        if not is_repeatable(reply, apply_settings(call, candidate)[0]) or await _depends_on_provider_state(call):
            return None
        if not await Selection(router, call, request.meter, request.recorder).would_allow(candidate):
            return None
        await request.meter.take_deferred()  # before the record says that it was answered
        request.client.set_origin(candidate.upstream.name, loads(found["changes"]))
        request.recorder.note_cache_hit(found["id"])
        backend = backends[candidate.upstream.name]
        return answer_from(reply, request, call, record.endpoint in backend.adapter.own_routes)

    async def _find(self, owner: Owner, digests: list[str], seconds: float) -> Json | None:
        since = timestamp(max(time.time() - seconds, 0))
        fresh = (row for row in await self._lookups.find(digests) if row["started_at"] >= since and owner.owns(row))
        return max(fresh, key=itemgetter("started_at"), default=None)


def _digest_of(call: Call, record: Record) -> bytes:
    """Of the request as it came, since the inner form lacks what only passes through."""
    assert call.original is not None
    body = without(call.original.body, *_DELIVERY_FIELDS)
    digest = sha256(dumps([body.pop(name, None) for name in _SCHEMA_FIELDS]))
    digest.update(_dump_sorted([record.key_name, record.end_user, record.endpoint, body]))
    digest.update(ascii(call.original.headers).encode())  # a header need not be UTF-8
    return digest.digest()


async def _depends_on_provider_state(call: Call) -> bool:
    """A conversation or a container there has moved on since."""
    if not (call.is_translated and call.original):
        return False
    return bool((await in_thread_if(call.original.is_large, reach_of, call.original.body)).state)
