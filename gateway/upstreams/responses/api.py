"""The /responses route of an OpenAI-compatible upstream. A Responses client's items pass through it whole."""

import re
from functools import partial
from typing import TYPE_CHECKING, Any

from gateway.core.errors import Fault, Repair, UpstreamError, not_in_format, unsupported
from gateway.core.fields import with_field
from gateway.core.jsonio import Json, dumps
from gateway.core.normalise import MALFORMED
from gateway.core.provider_state import ciphertext_of, input_items, without_foreign
from gateway.core.sse import parse_event
from gateway.upstreams.base import RememberedRepairs
from gateway.upstreams.efforts import EFFORTS, nearest_effort
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import parse_object, read_body, read_error, read_some, retry_after_of, stream_frames
from gateway.upstreams.http_connection import Response
from gateway.upstreams.providers.faults import discount_quotation
from gateway.upstreams.responses.reply import EventReader
from gateway.upstreams.responses.request import translate, untranslatable, verbatim_body

if TYPE_CHECKING:
    from gateway.upstreams.openai import OpenAi

# A refusal that follows the 200 has only a code. Any other is about the request.
_STATUS_OF_CODE = {
    "": 500,
    "server_error": 500,
    "vector_store_timeout": 500,
    "server_is_overloaded": 503,
    "slow_down": 503,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
}
_VERDICT_CODES = ("cyber_policy", "bio_policy", "misalignment_policy_violation")
_WAIT = re.compile(r"try again in (\d{1,5}(?:\.\d+)?)\s?(ms|s)")
_FOREIGN_ITEMS = re.compile(
    r"encrypted[_ ]content|without its required|Expected an ID that begins with|Item with id \S+ not found"
    r"|Expected an array with maximum length 0",
    re.IGNORECASE,
)
# llama-server and Ollama know few kinds of item and tool, and a translation has no others.
_UNKNOWN_KIND = re.compile(
    "unknown input item type|cannot determine type of 'item'|'type' of tool must be", re.IGNORECASE
)
_NOT_TAKEN = re.compile("unsupported|unknown|unrecognized|not supported|does not support|not permitted", re.IGNORECASE)
# An answer means the same without these. A refusal of any other field passes the upstream over.
_OPTIONAL = (
    "temperature", "top_p", "top_k", "seed", "frequency_penalty", "presence_penalty", "reasoning.summary",
    "reasoning.effort", "text.verbosity", "include", "truncation", "metadata", "client_metadata", "user",
    "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "service_tier", "stream_options", "store",
)  # fmt: skip
# The repairs. Those with a true value hold for the model whatever the request, so they are remembered.
_WITHOUT = "responses.without:"
_WITHOUT_ITEMS = "responses.items"
_TRANSLATED = "responses.translated"
_EFFORTS = "responses.efforts"
_CHAT_FORMAT = "responses.response_format"


class ResponsesApi:
    def __init__(self, adapter: "OpenAi") -> None:
        self._adapter = adapter
        self._remembered = RememberedRepairs()

    @staticmethod
    def can_carry(exchange: Exchange) -> bool:
        return untranslatable(exchange.body) is None

    async def answer(self, exchange: Exchange) -> None:
        adapter, original = self._adapter, exchange.call.original
        is_verbatim = original is not None and original.route in adapter.own_routes
        is_verbatim &= _TRANSLATED not in exchange.repairs or bool(exchange.call.untranslatable)
        try:
            body = (
                verbatim_body(original, exchange, adapter.config) if original and is_verbatim else translate(exchange)
            )
        except MALFORMED:
            raise unsupported("a request of this shape") from None
        exchange.needs_original = is_verbatim  # no other attempt could go on with the provider's items
        body = _repaired(body, self._remembered.repairs_for(exchange), exchange.dropped)
        if _asks_for_compaction(body):  # a server may ignore that, which must be known before the client has anything
            body = _without(body, "stream_options") | {"stream": False}
            exchange.deadline.allow(exchange.timeouts.total)
        reader = EventReader(exchange, body, is_verbatim)
        async with await adapter.http.post(f"{adapter.prefix}/responses", body, exchange) as response:
            if not 200 <= response.status < 300:
                raise self._refusal(response.status, await read_error(response), body, retry_after_of(response))
            if response.headers.get("Server") == "llama.cpp" and _chat_format(body) and "response_format" not in body:
                raise UpstreamError(Fault.UNSUPPORTED, "ignores text.format", repair=Repair(_CHAT_FORMAT))
            try:
                await self._read(response, exchange, reader, body)
            except MALFORMED:
                raise not_in_format("the Responses") from None
            finally:
                reader.close()
        lasting = [name for name, value in exchange.repairs.items() if value and name.startswith("responses.")]
        self._remembered.keep(exchange, lasting)

    async def _read(self, response: Response, exchange: Exchange, reader: EventReader, sent: Json) -> None:
        # Servers mislabel their replies, so the first bytes decide what this is.
        start = await read_some(response)
        while start.isspace():
            start = await read_some(response)
        if not start.lstrip().startswith(b"{"):
            await stream_frames(response, exchange, partial(self._take, reader, sent), start)
            return
        whole = parse_object(await read_body(response, exchange.max_bytes, start))
        if whole.get("error") or whole.get("status") not in (None, "completed", "incomplete"):
            raise self._reported(whole, sent)
        if _asks_for_compaction(sent) and [item["type"] for item in whole["output"]].count("compaction") != 1:
            raise UpstreamError(Fault.BAD_REPLY, "did not compact", repair=Repair(_TRANSLATED, False))
        reader.take_whole(whole)

    def _take(self, reader: EventReader, sent: Json, frames: list[bytes]) -> bool:
        for event in map(parse_event, frames):
            if event is None or not event.data.strip():
                continue
            if event.data.startswith(b"[DONE]"):
                return True
            data = parse_object(event.data)
            if data.get("type") == "response.failed":
                raise self._reported(data["response"], sent)
            if data.get("type") == "error" or data.get("error"):
                raise self._reported(data if data.get("error") else {"error": data}, sent)
            reader.take(data)
            if reader.has_ended:
                return True
        return False

    def _reported(self, holder: Json, sent: Json) -> UpstreamError:
        """For an error after the 200. `holder` is a response or an event."""
        fields = holder["error"] if type(holder.get("error")) is dict else {"message": holder.get("error")}
        code = str(holder.get("error_type") or fields.get("code") or "")  # OpenRouter's real cause, or else OpenAI's
        status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else _STATUS_OF_CODE.get(code, 400)
        if not code and fields.get("type") == "invalid_request_error":
            status = 400
        wait = _WAIT.search(str(fields.get("message")))
        seconds = float(wait[1]) / (1000 if wait[2] == "ms" else 1) if wait else None
        return self._refusal(status, {"error": fields | {"code": code or None}}, sent, seconds).as_reported()

    def _refusal(self, status: int, body: Any, sent: Json, retry_after: float | None) -> UpstreamError:
        error = self._adapter.error(status, body, retry_after)
        discount_quotation(error, body, sent)
        if error.code in _VERDICT_CODES:
            error.is_verdict = True
        elif error.fault in (Fault.BAD_REQUEST, Fault.UNSUPPORTED, Fault.NOT_FOUND):
            _find_repair(error, sent)
            if _asks_for_compaction(sent):  # few servers can, but any can write a summary
                error.repair = error.repair or Repair(_TRANSLATED, False)
        return error


def _asks_for_compaction(sent: Json) -> bool:
    return any(item.get("type") == "compaction_trigger" for item in input_items(sent))


def _chat_format(sent: Json) -> Json | None:
    """A JSON format as chat has it, which is the only way that llama-server reads one."""
    match sent.get("text"):
        case {"format": {"type": "json_schema" | "json_object" as kind, **fields}}:
            return {"type": kind} | ({kind: fields} if fields else {})
    return None


def _find_repair(error: UpstreamError, sent: Json) -> None:
    words = f"{error.code} {error.detail}"

    def complaint(pattern: re.Pattern[str]) -> bool:
        # An error can quote the request, and one client's words must not change another's requests.
        return bool(pattern.search(words)) and (error.detail or words)[:40] not in dumps(sent).decode()

    if type(sent.get("input")) is list and complaint(_FOREIGN_ITEMS):
        error.fault = Fault.UNSUPPORTED
        if not any(ciphertext_of(item) for item in sent["input"] if item.get("type") != "reasoning"):
            error.repair = Repair(_WITHOUT_ITEMS, False)
    elif complaint(_UNKNOWN_KIND):
        error.fault, error.repair = Fault.UNSUPPORTED, Repair(_TRANSLATED, False)
    elif error.param == "reasoning.effort" and (offered := _efforts_in(words)):
        error.fault, error.repair = Fault.UNSUPPORTED, Repair(_EFFORTS, offered)
    elif complaint(_NOT_TAKEN):
        named = {error.param} if error.param else set(re.findall(r"""['"`]([\w.]+)['"`]""", words))
        for name in (name for name in _OPTIONAL if name in named and _without(sent, name) != sent):
            # A model may take another value, or take the field with another effort.
            is_lasting = "value" not in words.lower() and name not in ("temperature", "top_p", "reasoning.effort")
            error.repair = Repair(_WITHOUT + name, is_lasting)
        if error.repair or not named.isdisjoint(sent):
            error.fault = Fault.UNSUPPORTED


def _efforts_in(refusal: str) -> list[str]:
    return [level for level in EFFORTS if f"'{level}'" in refusal.partition("Supported values")[2]]


def _without(body: Json, name: str) -> Json:
    return with_field(body, tuple(name.split(".")), None)


def _repaired(body: Json, repairs: Json, dropped: list[str]) -> Json:
    for name in _OPTIONAL if repairs else ():
        if _WITHOUT + name in repairs and (changed := _without(body, name)) != body:
            body = changed
            dropped.append(name)
    wanted = (body.get("reasoning") or {}).get("effort")
    if wanted in EFFORTS and wanted not in repairs.get(_EFFORTS, EFFORTS):
        body = with_field(body, ("reasoning", "effort"), nearest_effort(wanted, repairs[_EFFORTS]))
        dropped.append("reasoning.effort")
    if _CHAT_FORMAT in repairs and (chat_format := _chat_format(body)):
        body["response_format"] = chat_format
    if _WITHOUT_ITEMS in repairs:
        body["input"] = without_foreign(body["input"], lambda item: True, dropped)
    return body
