"""Replicate's predictions. They cost money, so none is created twice and none is left running."""

import asyncio
import logging
import math
import os
import re
from typing import Any

from msgspec.structs import replace

from gateway.config.schema import Capabilities, Model, Problems, Upstream
from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json
from gateway.upstreams.base import CAN_PREFILL, Adapter, ProbeResult
from gateway.upstreams.connections import Connections
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.http import parse_object, read_body
from gateway.upstreams.parameters import take_prefill_flags
from gateway.upstreams.replicate.input import Input, Name, Schema, family_of, inputs_of
from gateway.upstreams.replicate.output import PredictionReader, prediction_bytes, refusal
from gateway.upstreams.text import TextAnswer

log = logging.getLogger(__name__)

_DEFAULT_URL = "https://api.replicate.com"
_TOKEN_VARIABLE = "REPLICATE_API_TOKEN"
_LOOKUP_SECONDS = 10
_CREATE_SECONDS = 30
_CANCEL_SECONDS = 5
_CANCEL_PAUSES = (0, 0.2, 1)
_MAX_SCHEMAS = 256
_PREDICTION_ID = re.compile(r"[\w-]{1,128}", re.ASCII)


class Replicate(Adapter):
    kinds = ("chat", "completion")

    def __init__(self, config: Upstream, connections: Connections) -> None:
        super().__init__(config, connections)
        self._schemas: dict[Name, asyncio.Task[Schema | UpstreamError]] = {}

    @classmethod
    def config_problems(cls, config: Upstream) -> Problems:
        token = cls.with_defaults(config).api_key
        if not token and "authorization" not in map(str.lower, config.headers):
            yield (), f"needs a token: set `api_key`, or {_TOKEN_VARIABLE} in the environment"
        elif not config.api_key and not (token or "").isprintable():
            yield (), f"{_TOKEN_VARIABLE} holds a control character"
        for alias, model in config.models.items():
            if not cls.accepts_name(model.name):
                yield ("models", alias), "must be owner/name, owner/name:version or deployments/owner/name"

    @classmethod
    def with_defaults(cls, config: Upstream) -> Upstream:
        token = config.api_key or os.environ.get(_TOKEN_VARIABLE, "").strip() or None
        return super().with_defaults(replace(config, url=config.url or _DEFAULT_URL, api_key=token))

    @classmethod
    def accepts_name(cls, name: str) -> bool:
        return Name.parse(name) is not None

    def capabilities_of(self, model: Model) -> Capabilities:
        # Any other model wraps the prompt in a template of its own, which may close the assistant's turn.
        name = Name.parse(model.name)
        is_rendered_here = model.template or (name and name.model and family_of(name.model))
        return CAN_PREFILL if is_rendered_here else super().capabilities_of(model)

    def cannot(self, kind: str, features: set[str], model: Model) -> str | None:
        return min(features, default=None)

    async def probe(self) -> ProbeResult:
        await self.http.lookup("/v1/account")
        return ProbeResult()

    async def answer(self, exchange: Exchange) -> None:
        name = Name.parse(exchange.body["model"])
        if name is None:
            raise UpstreamError(Fault.NOT_FOUND, "has no model with a name of this form")
        take_prefill_flags(exchange)
        given = Input(exchange, await self._schema(name, exchange.timeouts.connect))
        answer = TextAnswer(exchange, given.template_stops, prompt=given.fields["prompt"])
        # The creation outlives a client that leaves, because only its reply says what to cancel.
        exchange.was_sent = True
        creation = self.http.connections.spawn(self._create(name, given.fields, exchange))
        reader = None
        try:
            prediction = await asyncio.shield(creation)
            if isinstance(prediction, UpstreamError):
                raise prediction
            reader = PredictionReader(self.http, exchange, answer, prediction)
            await reader.follow()
            await reader.finish(given.token_limit)
        except UpstreamError as error:
            error.repeatable &= reader is None
            raise
        finally:
            if reader is None or reader.is_running:
                exchange.cleanups.append(self.http.connections.spawn(self._cancel(creation)))

    async def _create(self, name: Name, fields: Json, exchange: Exchange) -> Json | UpstreamError:
        """The error is returned, since nobody may be left to catch it."""
        try:
            async with asyncio.timeout(_CREATE_SECONDS):
                prediction = await self._post_prediction(name, fields, exchange)
        except TimeoutError:
            return UpstreamError(Fault.TIMEOUT, "did not create a prediction in time", repeatable=False)
        except UpstreamError as error:
            was_refused = error.status is not None and 400 <= error.status < 500 and error.status != 408
            error.repeatable = was_refused or error.fault is Fault.CONNECT
            if error.status == 422:
                self._schemas.pop(name, None)  # the model may have a new version
                if "version does not exist" in (error.detail or ""):
                    error.fault = Fault.NOT_FOUND
            return error
        exchange.identify(prediction["id"])
        return prediction

    async def _post_prediction(self, name: Name, fields: Json, exchange: Exchange) -> Json:
        body: Json = {"input": fields, "stream": True}
        if name.deployment:
            path = f"/v1/deployments/{name.deployment}/predictions"
        elif name.version:
            # With the model's name in it, an allowed name cannot be used to run another model's version.
            path, body["version"] = "/v1/predictions", f"{name.model}:{name.version}"
        else:
            path = f"/v1/models/{name.model}/predictions"
        # Replicate then ends the prediction by itself, should the gateway die first.
        headers = {"Cancel-After": f"{min(max(math.ceil(exchange.timeouts.total), 5), 86400)}s"}
        # On a reused connection, a reset would not tell whether the request had arrived.
        sending = self.http.request("POST", path, body, connect=exchange.timeouts.connect, headers=headers, fresh=True)
        async with await sending as response:
            exchange.status = response.status
            if not 200 <= response.status < 300:
                raise await refusal(self.http, response)
            prediction = parse_object(await read_body(response, prediction_bytes(exchange)))
        if not (isinstance(prediction.get("id"), str) and _PREDICTION_ID.fullmatch(prediction["id"])):
            raise UpstreamError(Fault.BAD_REPLY, "sent a prediction without a usable id")
        return prediction

    async def _cancel(self, creation: asyncio.Task[Json | UpstreamError]) -> None:
        prediction = await creation
        if isinstance(prediction, UpstreamError):
            return
        path = f"/v1/predictions/{prediction['id']}/cancel"
        for pause in _CANCEL_PAUSES:
            await asyncio.sleep(pause)
            try:
                async with asyncio.timeout(_CANCEL_SECONDS), await self.http.request("POST", path) as response:
                    if response.status < 500 and response.status not in (408, 429):
                        return
            except (UpstreamError, TimeoutError):
                continue
        log.warning("upstream '%s' did not confirm cancelling prediction %s", self.config.name, prediction["id"])

    async def _schema(self, name: Name, connect: float) -> Schema:
        """Read once for each model, however many requests are waiting for it."""
        if name not in self._schemas:
            if len(self._schemas) >= _MAX_SCHEMAS:
                del self._schemas[next(iter(self._schemas))]
            self._schemas[name] = self.http.connections.spawn(self._read_schema(name, connect))
        schema = await asyncio.shield(self._schemas[name])
        if isinstance(schema, UpstreamError):
            raise UpstreamError(schema.fault, schema.message, code=schema.code)
        return schema

    async def _read_schema(self, name: Name, connect: float) -> Schema | UpstreamError:
        model, version, document = name.model or name.deployment or "", name.version, None
        try:
            async with asyncio.timeout(connect + _LOOKUP_SECONDS):
                if name.deployment:
                    released = Name.released_by(await self._document(f"/v1/deployments/{model}", connect))
                    if released is None or released.model is None:
                        return Schema.of(model)
                    model, version = released.model, released.version
                if version:
                    document = await self._document(f"/v1/models/{model}/versions/{version}", connect)
                if inputs_of(document) is None:  # official models hide their versions
                    document = (await self._document(f"/v1/models/{model}", connect)).get("latest_version")
        except (UpstreamError, TimeoutError) as error:
            self._schemas.pop(name, None)  # the next request asks again
            if isinstance(error, UpstreamError) and error.fault is Fault.CONNECT:
                return error
        return Schema.of(model, document)

    async def _document(self, path: str, connect: float) -> Json:
        """Empty where Replicate has none."""
        try:
            document: Any = await self.http.lookup(path, connect)
        except UpstreamError as error:
            if error.fault is not Fault.NOT_FOUND:
                raise
            return {}
        return document if isinstance(document, dict) else {}
