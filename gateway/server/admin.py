"""The admin API, under /admin/keys."""

import asyncio
from collections.abc import Callable

from aiohttp import web

from gateway.config.schema import Limits
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps, is_deeper_than
from gateway.keys.editor import Author, Edited, KeyEditor
from gateway.keys.listing import describe
from gateway.keys.managed import decoded
from gateway.keys.rules import nodes_of_json, refusal
from gateway.keys.viewer import Viewer
from gateway.pipeline.bounds import parse_json
from gateway.pipeline.features import Feature
from gateway.pipeline.key_service import read_keys, service_of
from gateway.pipeline.key_uses import KeyUses
from gateway.pipeline.wrong_keys import authenticate
from gateway.server.body import read_body
from gateway.server.client import error_response, json_response

_LIMITS = Limits(max_body_mb=1 / 16)
_MAX_DEPTH = 8
# By the number of parts that follow /admin/keys.
_METHODS = (("GET", "POST"), ("PATCH", "DELETE"), ("POST",))


class AdminApi(Feature):
    async def handle(self, request: web.Request) -> web.StreamResponse:
        """No reply has CORS headers: `cors_origins` opens the models to a web page, not the keys."""
        headers = {"Cache-Control": "no-store"}
        methods = _METHODS[len(request.match_info)]
        try:
            viewer = await self._viewer_of(request)
            if request.method not in methods:
                headers["Allow"] = ", ".join(methods)
                raise ApiError(405, f"This route takes {' or '.join(methods)}")
            if request.method == "GET":
                return json_response(await self._listing(viewer), headers)
            return json_response(await self._edit(request), headers, 200 if request.match_info else 201)
        except ApiError as error:
            return error_response(error, headers)

    async def _viewer_of(self, request: web.Request) -> Viewer:
        principal = await authenticate(self._gateway, request)
        if principal.key is None:
            raise ApiError(404, "This gateway has no keys", "no_keys")
        viewer = Viewer.of(principal)
        viewer.require_keys()
        self._gateway.features.get(KeyUses).note(viewer.name)
        return viewer

    async def _listing(self, viewer: Viewer) -> bytes:
        config, disabled = self._gateway.config, self._gateway.keyring.disabled_users
        keys, activities = await read_keys(self._gateway, viewer)
        return await asyncio.to_thread(
            lambda: dumps({"object": "list", "data": [describe(key, config, activities, disabled) for key in keys]})
        )

    async def _edit(self, request: web.Request) -> Json:
        gateway = self._gateway
        service_of(gateway)
        data = await read_body(request, _LIMITS, gateway.config.timeouts.idle)
        body = parse_json(data) if data else {}
        if type(body) is not dict or is_deeper_than(body, _MAX_DEPTH):
            raise refusal("The body must be a JSON object of rules")
        # The key is looked at again, since it may have been revoked while the body came.
        author = Author.of(await self._viewer_of(request), "api")
        edited = await service_of(gateway).edit(author, _work(request, body))
        described = describe(decoded([edited.stored])[0], gateway.config, {}, gateway.keyring.disabled_users)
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
