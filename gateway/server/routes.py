"""The routes."""

import functools
from collections.abc import Awaitable, Callable

from aiohttp import web

from gateway.audit.store import StoreError
from gateway.config.schema import Key
from gateway.core.errors import ApiError, invalid
from gateway.core.jsonio import Json
from gateway.dialects import LAZY_ROUTES, ROUTES, dialect_at
from gateway.dialects.base import Dialect
from gateway.routing.catalog import list_models
from gateway.server.api_request import ApiRequest
from gateway.server.metrics import Metrics
from gateway.server.responder import error_response, json_response
from gateway.server.state import GATEWAY, Gateway
from gateway.server.usage import usage_of

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
KeyedHandler = Callable[[web.Request, Key | None, dict[str, str]], Awaitable[web.StreamResponse]]

_CANCEL = "/v1/requests/{id}/cancel"


def create_app(gateway: Gateway) -> web.Application:
    app = web.Application()
    app[GATEWAY] = gateway
    for path, handler in model_routes(gateway).items():
        app.router.add_post(path, handler)
    for path, dialect in ROUTES.items():
        if dialect.abort_route:
            abort = _with_key(functools.partial(_abort, path), dialect)
            app.router.add_get(dialect.abort_route, abort, allow_head=False)
    app.router.add_post(_CANCEL, _recorded(gateway, _CANCEL, Dialect, _cancel))
    app.router.add_get("/v1/models", _with_key(_models))
    app.router.add_get("/v1/models/{id:.+}", _with_key(_models))
    app.router.add_get("/v1/responses/{id}", _with_key(_response))
    app.on_cleanup.append(gateway.close_stored_responses)
    app.router.add_get("/v1/usage", _with_key(_usage))
    app.router.add_get("/health", _health)
    metrics = Metrics(gateway)
    gateway.observers.append(metrics.observe)
    app.router.add_get("/metrics", metrics.handle)
    for path in ("/admin/keys", "/admin/keys/{name:[^/]+}", "/admin/keys/{name:[^/]+}/{action:rotate}"):
        app.router.add_route("*", path, _admin)
    app.router.add_route("*", "/ui{page:(?s:/.*)?}", _dashboard(gateway))
    app.router.add_route("*", "/{path:(?s:.*)}", _anything_else)
    return app


def model_routes(gateway: Gateway) -> dict[str, Handler]:
    """The handler of each POST that calls a model."""
    handlers = {path: _recorded(gateway, path, dialect, ApiRequest.call_model) for path, dialect in ROUTES.items()}
    return handlers | {path: _on_first_use(gateway, path) for path in LAZY_ROUTES}


def _recorded(
    gateway: Gateway, endpoint: str, dialect: type[Dialect], work: Callable[[ApiRequest], Awaitable[web.StreamResponse]]
) -> Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        return await ApiRequest(gateway, request, dialect, endpoint).serve(work)

    return handle


def _on_first_use(gateway: Gateway, endpoint: str) -> Handler:
    @functools.cache
    def load() -> Handler:
        dialect = dialect_at(endpoint)
        assert dialect is not None
        return _recorded(gateway, endpoint, dialect, ApiRequest.call_model)

    async def handle(request: web.Request) -> web.StreamResponse:
        return await load()(request)

    return handle


def _dashboard(gateway: Gateway) -> Handler:
    @functools.cache
    def load() -> Handler:
        from gateway.dashboard.routes import Dashboard  # on first use: jinja2 would slow every start

        return Dashboard(gateway).handle

    async def handle(request: web.Request) -> web.StreamResponse:
        return await load()(request)

    return handle


async def _admin(request: web.Request) -> web.StreamResponse:
    from gateway.server.admin import handle  # on first use, as the dashboard is

    return await handle(request)


def _with_key(work: KeyedHandler, dialect: type[Dialect] = Dialect) -> Handler:
    """For a GET, which needs a key but gets no row."""

    async def handle(request: web.Request) -> web.StreamResponse:
        access = request.app[GATEWAY].access
        headers = access.cors_headers(request)
        try:
            return await work(request, access.key_of(request), headers)
        except ApiError as error:
            return error_response(error, headers, dialect)

    return handle


async def _cancel(caller: ApiRequest) -> web.StreamResponse:
    gateway, request_id, key = caller.gateway, caller.request.match_info["id"], caller.key
    owner = key.name if key and "admin" not in key.roles else None
    if running := gateway.running.get(request_id):
        is_found = owner in (None, running.record.key_name)
    else:
        is_found = gateway.peers is not None and await _elsewhere(gateway.peers.cancel(request_id, owner))
    # Another key's request looks the same as none, so that ids cannot be probed.
    if not is_found:
        raise ApiError(404, "No request of this key with that id is running", "request_not_found")
    gateway.cancel(request_id)
    return await caller.responder.send_whole({"id": request_id, "object": "request", "cancelled": True})


async def _abort(route: str, request: web.Request, key: Key | None, headers: dict[str, str]) -> web.StreamResponse:
    gateway = request.app[GATEWAY]
    own = (route, key.name if key else None)
    here = [id for id, each in gateway.running.items() if (each.record.endpoint, each.record.key_name) == own]
    for request_id in here:
        gateway.cancel(request_id)
    is_found_elsewhere = gateway.peers is not None and await _elsewhere(gateway.peers.cancel_all(*own))
    return web.Response(status=204 if here or is_found_elsewhere else 202, headers=headers)


async def _elsewhere(cancelling: Awaitable[bool]) -> bool:
    try:
        return await cancelling
    except StoreError:
        message = "The database cannot be reached, so requests at other gateways cannot be cancelled"
        raise ApiError(503, message, "audit_unavailable", retry_after=1) from None


async def _models(request: web.Request, key: Key | None, headers: dict[str, str]) -> web.StreamResponse:
    gateway = request.app[GATEWAY]
    models = await list_models(gateway.router, key, gateway.started_at)
    wanted = request.match_info.get("id")
    if wanted is None:
        return json_response({"object": "list", "data": models}, headers)
    for model in models:
        if model["id"] == wanted:
            return json_response(model, headers)
    raise ApiError(404, "This key has no model of that name", "model_not_found", param="model")


async def _response(request: web.Request, key: Key | None, headers: dict[str, str]) -> web.StreamResponse:
    if request.query.get("stream", "false").lower() != "false":
        raise invalid("stream", "is not supported: a stored response is given whole")
    body = await request.app[GATEWAY].stored_responses.retrieve(request.match_info["id"], key.name if key else None)
    return json_response(body, headers | {"Cache-Control": "no-store"})


async def _usage(request: web.Request, key: Key | None, headers: dict[str, str]) -> web.StreamResponse:
    return json_response(await usage_of(request.app[GATEWAY], key), headers | {"Cache-Control": "no-store"})


async def _health(request: web.Request) -> web.StreamResponse:
    gateway = request.app[GATEWAY]
    status, word = (503, "unavailable") if gateway.refuses_everything else (200, "ok")
    body: Json = {"status": word}
    if troubles := gateway.writer.troubles:
        body["audit"] = troubles
    return json_response(body, gateway.access.cors_headers(request), status)


async def _anything_else(request: web.Request) -> web.StreamResponse:
    headers = request.app[GATEWAY].access.cors_headers(request)
    dialect = dialect_at(request.path)
    if request.method == "OPTIONS" and "Origin" in request.headers:
        if not headers:
            error = ApiError(403, "This web page's origin is not in `cors_origins`", "origin_not_allowed")
            return error_response(error, headers)
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers["Access-Control-Allow-Headers"] = asked if asked.isascii() else ""
        headers |= {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Max-Age": "600"}
        return web.Response(status=204, headers=headers)
    if dialect:
        return error_response(ApiError(405, "This route takes POST"), headers | {"Allow": "POST"}, dialect)
    lacks_v1 = f"/v1{request.path}" in (*ROUTES, *LAZY_ROUTES, "/v1/models")
    hint = "; the base URL should end in /v1" if lacks_v1 else ""
    return error_response(ApiError(404, f"There is no such route{hint}", "unknown_route"), headers)
