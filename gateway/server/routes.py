"""The routes: those of the dialects, those of the table of features, and the few that are always there."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dialects import ROUTES, dialect_at
from gateway.dialects.openai import ChatCompletions
from gateway.pipeline.access import origin_not_allowed
from gateway.pipeline.features import FEATURES
from gateway.pipeline.request import Request
from gateway.pipeline.state import Gateway
from gateway.pipeline.steps import call_model
from gateway.server.client import ByteClient, HttpClient, error_response, json_response

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def create_app(gateway: Gateway) -> web.Application:
    app = web.Application()
    for path, handler in model_routes(gateway).items():
        app.router.add_post(path, handler)
    for name, entry in FEATURES.items():
        for route, method_name in entry.routes.items():
            method, path = route.split()
            app.add_routes([web.route(method, path, partial(_feature, gateway, name, method_name))])
    app.router.add_get("/health", partial(_health, gateway))
    app.router.add_route("*", "/{path:(?s:.*)}", partial(_anything_else, gateway))
    return app


def model_routes(gateway: Gateway) -> dict[str, Handler]:
    return {path: partial(_call_model, gateway, path) for path in ROUTES}


async def _call_model(gateway: Gateway, endpoint: str, request: web.Request) -> web.StreamResponse:
    work: Callable[[Request], Awaitable[None]]
    try:
        dialect, work = dialect_at(endpoint), call_model
    except OSError as error:  # as with no descriptor left to import it. The request still gets its row and a reply
        dialect, work = ChatCompletions, partial(_fail, error)
    client = (ByteClient if dialect.streams_bytes else HttpClient)(gateway, request)
    await Request(gateway, endpoint, dialect, client).serve(work)
    return client.response


async def _fail(error: OSError, request: Request) -> None:
    raise error


async def _feature(gateway: Gateway, name: str, method_name: str, request: web.Request) -> web.StreamResponse:
    handler: Handler = getattr(gateway.features.load(name), method_name)
    return await handler(request)


async def _health(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    status, word = (503, "unavailable") if gateway.refuses_everything else (200, "ok")
    body: Json = {"status": word}
    unshared = ["unshared"] if gateway.peers and gateway.peers.is_cut_off else []
    if troubles := gateway.writer.troubles + unshared:
        body["audit"] = troubles
    return json_response(body, gateway.access.cors_headers(request.headers), status)


async def _anything_else(gateway: Gateway, request: web.Request) -> web.StreamResponse:
    headers = gateway.access.cors_headers(request.headers)
    if request.method == "OPTIONS" and "Origin" in request.headers:
        if not headers:
            return error_response(origin_not_allowed(), headers)
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers["Access-Control-Allow-Headers"] = asked if asked.isascii() else ""
        headers |= {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}
        return web.Response(status=204, headers=headers)
    if request.path in ROUTES:
        if request.headers.get("Upgrade", "").lower() == "websocket":  # on this status Codex turns to POST at once
            error = ApiError(426, "This route takes POST, and no WebSocket", "websocket_not_supported")
        else:
            error = ApiError(405, "This route takes POST")
        return error_response(error, headers | {"Allow": "POST"}, dialect_at(request.path))
    lacks_v1 = f"/v1{request.path}" in (*ROUTES, "/v1/models", "/v1/files", "/v1/batches")
    hint = "; the base URL should end in /v1" if lacks_v1 else ""
    return error_response(ApiError(404, f"There is no such route{hint}", "unknown_route"), headers)
