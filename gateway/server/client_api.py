"""What a client can ask for besides a model's answer. Only a cancellation, or a wrong key, gets a row."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from gateway.core.errors import ApiError, invalid
from gateway.core.jsonio import Json, dumps
from gateway.dialects import dialect_at
from gateway.dialects.base import Dialect
from gateway.keys.principal import Principal
from gateway.limits.usage import usage_of
from gateway.pipeline.features import Feature
from gateway.pipeline.request import Request
from gateway.pipeline.state import Gateway
from gateway.pipeline.wrong_keys import authenticate
from gateway.routing.catalog import list_models
from gateway.server.client import HttpClient, error_response, json_response

NO_STORE = {"Cache-Control": "no-store"}


class ClientApi(Feature):
    async def models(self, request: web.Request) -> web.StreamResponse:
        async def read(principal: Principal) -> Json:
            models = await list_models(self._gateway.router, principal.key, self._gateway.started_at)
            if "id" not in request.match_info:
                return {"object": "list", "data": models}
            for model in models:
                if model["id"] == request.match_info["id"]:
                    return model
            raise ApiError(404, "This key has no model of that name", "model_not_found", param="model")

        return await reply_with(self._gateway, request, read)

    async def response(self, request: web.Request) -> web.StreamResponse:
        async def read(principal: Principal) -> bytes:
            if request.query.get("stream", "false").lower() != "false":
                raise invalid("stream", "is not supported: a stored response is given whole")
            stored = self._gateway.features.load("stored_responses")
            body: bytes = await stored.retrieve(request.match_info["id"], principal, request.headers)
            return body

        return await reply_with(self._gateway, request, read)

    async def usage(self, request: web.Request) -> web.StreamResponse:
        ledger, keyring, log = self._gateway.ledger, self._gateway.keyring, self._gateway.log
        return await reply_with(self._gateway, request, lambda principal: usage_of(principal.key, keyring, ledger, log))

    async def cancel(self, request: web.Request) -> web.StreamResponse:
        async def work(caller: Request) -> None:
            await self._gateway.cancel(caller.principal, request_id)
            await client.send_whole(dumps({"id": request_id, "object": "request", "cancelled": True}))

        client, request_id = HttpClient(self._gateway, request), request.match_info["id"]
        await Request(self._gateway, "/v1/requests/{id}/cancel", Dialect, client).serve(work)
        return client.response

    async def abort(self, request: web.Request) -> web.StreamResponse:
        """Cancels all of the caller's requests to the route above this one."""
        access, endpoint = self._gateway.access, request.path.removesuffix("/abort")
        headers = access.cors_headers(request.headers)
        if request.method == "HEAD":  # which must change nothing
            return error_response(ApiError(404, "There is no such route", "unknown_route"), headers)
        try:
            was_running = await self._gateway.cancel_all(await authenticate(self._gateway, request), endpoint)
        except ApiError as error:
            return error_response(error, headers, dialect_at(endpoint))
        return web.Response(status=204 if was_running else 202, headers=headers)


async def reply_with(
    gateway: Gateway, request: web.Request, read: Callable[[Principal], Awaitable[Json | bytes]]
) -> web.StreamResponse:
    """What `read` gives for the request's principal, which no cache may keep."""
    headers = gateway.access.cors_headers(request.headers)
    try:
        return json_response(await read(await authenticate(gateway, request)), headers | NO_STORE)
    except ApiError as error:
        return error_response(error, headers)
