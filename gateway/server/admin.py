"""The admin API, under /admin/keys."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from gateway.audit.opening import open_reader
from gateway.audit.store import KeyActivity, StoreError
from gateway.config.schema import Limits
from gateway.core.errors import ApiError, UserError
from gateway.core.jsonio import Json, dumps, is_deeper_than
from gateway.keys.editor import Author, Edited, KeyEditor
from gateway.keys.listing import Listed, all_keys, describe
from gateway.keys.managed import decoded
from gateway.keys.rules import nodes_of_json, refusal
from gateway.server.body import parse_json, read_body
from gateway.server.key_service import KeyService
from gateway.server.responder import error_response, json_response
from gateway.server.state import GATEWAY, Gateway

_LIMITS = Limits(max_body_mb=1 / 16)
_MAX_DEPTH = 8
# By the number of parts that follow /admin/keys.
_METHODS = (("GET", "POST"), ("PATCH", "DELETE"), ("POST",))


async def handle(request: web.Request) -> web.StreamResponse:
    """No reply has CORS headers: `cors_origins` opens the models to a web page, not the keys."""
    headers = {"Cache-Control": "no-store"}
    methods = _METHODS[len(request.match_info)]
    try:
        _admin_of(request)
        if request.method not in methods:
            headers["Allow"] = ", ".join(methods)
            raise ApiError(405, f"This route takes {' or '.join(methods)}")
        if request.method == "GET":
            return json_response(await _listing(request.app[GATEWAY]), headers)
        return json_response(await _edit(request), headers, 200 if request.match_info else 201)
    except ApiError as error:
        return error_response(error, headers)


def service_of(gateway: Gateway) -> KeyService:
    if gateway.key_service is None or not gateway.config.managed_keys:
        raise ApiError(404, "Keys can be changed here only with `managed_keys: true` in the file", "unknown_route")
    return gateway.key_service


async def read_keys(gateway: Gateway) -> tuple[list[Listed], dict[str, KeyActivity]]:
    config = gateway.config
    service = service_of(gateway) if config.managed_keys else None
    try:
        if service:
            await service.catch_up()
        async with open_reader(config.audit.database) as log:
            activities = await log.key_activity()
    except (StoreError, UserError) as error:
        raise ApiError(503, f"The audit log cannot be read: {error}", "audit_unavailable") from None
    managed = list(service.keys.by_name.values()) if service else []
    return await asyncio.to_thread(all_keys, config, managed), activities


def _admin_of(request: web.Request) -> Author:
    key = request.app[GATEWAY].access.key_of(request)
    if key is None:
        raise ApiError(404, "This gateway has no keys", "no_keys")
    if "admin" not in key.roles:
        raise ApiError(403, "This key needs the `admin` role", "role_required")
    return Author(key.name, "api")


async def _listing(gateway: Gateway) -> bytes:
    config = gateway.config
    keys, activities = await read_keys(gateway)
    return await asyncio.to_thread(
        lambda: dumps({"object": "list", "data": [describe(key, config, activities) for key in keys]})
    )


async def _edit(request: web.Request) -> Json:
    gateway = request.app[GATEWAY]
    service_of(gateway)
    data = await read_body(request, _LIMITS, gateway.config.timeouts.idle)
    body = parse_json(data) if data else {}
    if type(body) is not dict or is_deeper_than(body, _MAX_DEPTH):
        raise refusal("The body must be a JSON object of rules")
    # The key is looked at again, since it may have been revoked while the body came.
    edited = await service_of(gateway).edit(_admin_of(request), _work(request, body))
    described = describe(decoded([edited.stored])[0], gateway.config, {})
    del described["last_used"], described["spent"]
    return described | ({"key": edited.secret} if edited.secret else {})


def _work(request: web.Request, body: Json) -> Callable[[KeyEditor], Edited]:
    name = request.match_info.get("name")
    if name is None:
        new_name = body.pop("name", None)
        if type(new_name) is not str:
            raise refusal("name: must be text")
        return lambda editor: editor.add(new_name, nodes_of_json(body))
    if request.method == "DELETE":
        return lambda editor: editor.revoke(name)
    if request.method == "PATCH":
        given = {rule: value for rule, value in body.items() if value is not None}
        return lambda editor: editor.set(name, nodes_of_json(given), body.keys() - given.keys())
    if body.keys() - {"grace"}:
        raise refusal("A rotation takes only `grace`")
    return lambda editor: editor.rotate(name, body.get("grace", 0))
