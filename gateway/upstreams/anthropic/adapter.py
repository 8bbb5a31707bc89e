"""Anthropic as an upstream. A Messages client's request and reply pass through; other dialects are translated."""

from typing import Any
from urllib.parse import quote

from gateway.config.schema import Capabilities, Model, Upstream
from gateway.core.errors import Fault, UpstreamError, VerbatimError, not_in_format
from gateway.core.fields import value_at, without
from gateway.core.jsonio import Json
from gateway.core.normalise import MALFORMED
from gateway.core.sse import parse_event
from gateway.upstreams.anthropic.models import Claude
from gateway.upstreams.anthropic.own_request import loses_in_translation, verbatim_body
from gateway.upstreams.anthropic.refusals import LASTING_REPAIRS, STATUS_OF_TYPE, apply_repairs, classify, repair_for
from gateway.upstreams.anthropic.reply import EventReader, provider_ids_in, refuse_discarded, whole_reply
from gateway.upstreams.anthropic.request import translate
from gateway.upstreams.base import Adapter, RememberedRepairs
from gateway.upstreams.connections import Connections
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import parse_object, read_body, read_error, retry_after_of, stream_frames
from gateway.upstreams.http_connection import Response
from gateway.upstreams.provider_defaults import ProviderDefaults

_ROUTES = {"chat": "/v1/messages", "token_count": "/v1/messages/count_tokens"}
_VERSION = {"anthropic-version": "2023-06-01"}  # under later ones, no model takes a temperature
_ANSWER_SETTINGS = ("max_tokens", "stream", "temperature", "top_p", "top_k", "stop_sequences")


class Anthropic(Adapter):
    main_routes = ("/v1/messages",)
    kinds = tuple(_ROUTES)
    own_routes = tuple(_ROUTES.values())
    uses_templates = False
    provider_defaults = ProviderDefaults("https://api.anthropic.com", "ANTHROPIC_API_KEY")

    def __init__(self, config: Upstream, connections: Connections) -> None:
        super().__init__(config, connections)
        self._operators_headers = {name.lower(): value for name, value in config.headers.items()}
        self._remembered = RememberedRepairs()

    @staticmethod
    def key_headers(api_key: str) -> dict[str, str]:
        return {"x-api-key": api_key}

    def capabilities_of(self, model: Model) -> Capabilities:
        return Capabilities(prefill=Claude(model.name).is_before_4_6)

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        return min(features & {"n", "audio"}, default=None)

    async def list_models(self) -> dict[str, int | None]:
        url = self.http.url("/v1/models").update_query(limit=1000)
        listing = await self.http.lookup(url, headers=self._headers({}))
        try:
            lengths = {str(entry["id"]): entry.get("max_input_tokens") for entry in listing["data"]}
        except MALFORMED:
            raise not_in_format("Anthropic's", "a list of models") from None
        return {name: length if type(length) is int else None for name, length in lengths.items()}

    async def missing_models(self) -> list[str]:
        """Each is asked for by name, since the list leaves out aliases such as claude-haiku-4-5."""
        return [] if self.is_at_cloud else [name for name in self.mapped_names if await self._lacks(name)]

    async def _lacks(self, name: str) -> bool:
        try:
            await self.http.lookup(f"/v1/models/{quote(name, safe='')}", headers=self._headers({}))
        except UpstreamError as error:
            if error.fault is not Fault.NOT_FOUND:
                raise
            return name not in await self.list_models()  # a proxy in front may serve only the list
        return False

    async def answer(self, exchange: Exchange) -> None:
        route, original = _ROUTES[exchange.call.kind], exchange.call.original
        is_verbatim = original is not None and original.route == route
        if original and is_verbatim:
            exchange.needs_original = loses_in_translation(original.body, exchange.call.dropped)
            body = verbatim_body(original, exchange, self.config)
            if exchange.call.kind == "token_count":  # the file's settings for answers would be refused here
                body = without(body, *_ANSWER_SETTINGS)
            apply_repairs(body, exchange.repairs, exchange.dropped)
            headers = self._headers(dict(original.headers))
        else:
            repairs = self._remembered.repairs_for(exchange)
            body = translate(exchange, repairs)
            apply_repairs(body, repairs, exchange.dropped)
            headers = self._headers({})
        async with await self.http.post(*self.addressed(route, body), exchange, headers) as response:
            if response.status != 200:
                error = self._error(response.status, await read_error(response), is_verbatim, retry_after_of(response))
                asked = original.body if original and is_verbatim else exchange.body
                error.repair = repair_for(error, body, asked, is_verbatim, exchange.repairs)
                raise error
            if not is_verbatim:
                self._remembered.keep(exchange, LASTING_REPAIRS)
            is_stream = "text/event-stream" in response.headers.get("Content-Type", "")
            try:
                if is_stream and exchange.call.operation.can_stream:
                    await self._read_events(response, exchange, is_verbatim and exchange.call.stream)
                else:
                    self._take_whole(parse_object(await read_body(response, exchange.max_bytes)), exchange, is_verbatim)
            except MALFORMED:
                raise not_in_format("Anthropic's") from None

    def addressed(self, route: str, body: Json) -> tuple[str, Json]:
        """The path and the body as this host takes them."""
        return route, body

    def _headers(self, clients: dict[str, str]) -> dict[str, str]:
        """The file's headers win, but beta features add up."""
        operators = self._operators_headers
        if "anthropic-beta" in clients and "anthropic-beta" in operators:
            operators = operators | {"anthropic-beta": f"{operators['anthropic-beta']},{clients['anthropic-beta']}"}
        sendable = {name: value for name, value in clients.items() if value.isascii()}
        return _VERSION | sendable | operators

    def _take_whole(self, reply: Json, exchange: Exchange, is_verbatim: bool) -> None:
        if reply.get("type") == "error":
            raise self._reported_error(reply, is_verbatim)
        if exchange.call.kind == "token_count":
            exchange.verbatim_reply = reply.copy()
            exchange.set_reply(reply)
            return
        if is_verbatim and not exchange.call.stream:
            exchange.verbatim_reply = reply | {"model": exchange.public_name}
            exchange.provider_ids += provider_ids_in(reply)
        else:
            refuse_discarded(reply)
        exchange.set_reply(whole_reply(reply, exchange.verbatim_reply is not None))

    async def _read_events(self, response: Response, exchange: Exchange, is_verbatim: bool) -> None:
        reader = EventReader(exchange, is_verbatim)

        def take(frames: list[bytes]) -> bool:
            position = 0
            while not reader.has_ended and (position := position + reader.take_run(frames, position)) < len(frames):
                frame = frames[position]
                position += 1
                if (event := parse_event(frame)) and event.data.strip():
                    data = parse_object(event.data)
                    if data.get("type") == "error":
                        raise self._reported_error(data, is_verbatim)
                    reader.take(data, frame)
            return reader.has_ended

        try:
            await stream_frames(response, exchange, take)
        finally:
            reader.close()

    def _reported_error(self, body: Json, is_verbatim: bool) -> UpstreamError:
        return self._error(STATUS_OF_TYPE.get(body["error"]["type"], 500), body, is_verbatim).as_reported()

    def _error(self, status: int, body: Any, is_verbatim: bool, retry_after: float | None = None) -> UpstreamError:
        error = classify(self.http.error(status, body, retry_after), body)
        # What is said of the gateway's own account is not for its clients, who would take it for their key's fault.
        is_about_account = error.fault in (Fault.UNAUTHORIZED, Fault.FORBIDDEN)
        if is_verbatim and status >= 400 and not is_about_account and type(value_at(body, "error")) is dict:
            error.verbatim = VerbatimError(status, body | {"error": body["error"] | {"message": error.detail or ""}})
        return error
