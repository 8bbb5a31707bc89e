"""The page of keys, and what its forms do."""

from collections.abc import Callable

import yaml
from aiohttp import web

from gateway.config.schema import Rules
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dashboard.rendering import url
from gateway.dashboard.visit import Visit, redirect
from gateway.keys.editor import COMMAND_ONLY_RULES, Author, Edited, KeyEditor
from gateway.keys.listing import describe
from gateway.keys.rules import nodes_of_json, nodes_of_yaml, refusal
from gateway.keys.viewer import Viewer
from gateway.pipeline.key_service import read_keys, service_of
from gateway.pipeline.state import Gateway

_KEYS_PER_PAGE = 50
_FIELDS = ("team", "expires")  # the other rules share one box of YAML
_EDITABLE = {*Rules.__struct_fields__, *_FIELDS} - {"name", *COMMAND_ONLY_RULES}


async def show(visit: Visit) -> web.Response:
    return await _page(visit, visit.query, {})


async def submit(visit: Visit) -> web.Response:
    form, author = visit.query, Author.of(visit.viewer, "dashboard")
    try:
        stored, secret = await service_of(visit.gateway).edit(author, _work(form))
    except ApiError as error:
        if error.status == 404:
            raise
        # What was typed is kept, unless it would overwrite a change that its author has not seen.
        typed = {"fields": form} if form["action"] in ("add", "set") and error.code != "key_changed" else {}
        query = {} if form["action"] == "add" else {"name": form.get("name", "")}
        return await _page(visit, query, typed | {"problem": error.message}, error.status)
    if secret:  # in this reply alone, since a redirect would need it kept somewhere
        return await _page(visit, {"name": stored.name}, {"secret": secret})
    return redirect(url("/ui/keys", name=stored.name))


async def _page(visit: Visit, query: dict[str, str], outcome: Json, status: int = 200) -> web.Response:
    values = await _values(visit.gateway, visit.viewer, query) | {"problem": None, "secret": None} | outcome
    return await visit.render("keys_one.html" if "name" in query else "keys.html", values, status)


async def _values(gateway: Gateway, viewer: Viewer, query: dict[str, str]) -> Json:
    """The list, or with `name` one key."""
    config = gateway.config
    keys, activities = await read_keys(gateway, viewer)
    teams = [team.name for team in config.teams if viewer.controls.has_team(team.name)]
    values: Json = {"is_managed": config.managed_keys, "teams": teams}
    if "name" in query:
        found = next((each for each in keys if each[0].name == query["name"]), None)
        if found is None:
            raise ApiError(404, "There is no such key.")
        key = describe(found, config, activities)
        boxed = {rule: value for rule, value in key["rules"].items() if rule in _EDITABLE and rule not in _FIELDS}
        fields = {name: key["rules"].get(name, "") for name in _FIELDS} | {"rules": _as_yaml(boxed)}
        revision = found[1].revision if found[1] else None
        return values | {"key": key, "rules": _as_yaml(key["rules"]), "fields": fields, "revision": revision}
    search = query.get("search", "")
    wanted = search.casefold()
    keys = [each for each in keys if wanted in each[0].name.casefold() or wanted == (each[0].team or "").casefold()]
    start = int(text) if (text := query.get("start", "")[:9]).isdecimal() else 0
    end = start + _KEYS_PER_PAGE
    return values | {
        "keys": [describe(each, config, activities) for each in keys[start:end]],
        "count": len(keys),
        "search": search,
        "next_start": end if end < len(keys) else None,
        "fields": {},
    }


def _work(form: dict[str, str]) -> Callable[[KeyEditor], Edited]:
    def work(editor: KeyEditor) -> Edited:
        name = form.get("name", "")
        if form["action"] == "revoke":
            if "confirmed" not in form:
                raise refusal("Tick the box to revoke the key")
            return editor.revoke(name)
        if form["action"] == "rotate":
            return editor.rotate(name, _number(form, "grace"), _number(form, "revision"))
        nodes = nodes_of_yaml(form.get("rules", ""))
        for field, node in nodes_of_json({field: form[field].strip() for field in _FIELDS if field in form}).items():
            if nodes.setdefault(field, node) is not node:
                raise refusal(f"{field}: is given twice")
        if form["action"] == "add":
            return editor.add(name.strip(), nodes)
        if form["action"] == "set":
            return editor.set(name, nodes, _EDITABLE - nodes.keys(), _number(form, "revision"))
        raise refusal("There is no such action")

    return work


def _number(form: dict[str, str], name: str) -> int:
    try:
        return int(form.get(name, "0"))
    except ValueError:
        raise refusal(f"{name}: must be a whole number") from None


def _as_yaml(rules: Json) -> str:
    """One rule a line."""
    lines = (
        yaml.safe_dump({rule: value}, default_flow_style=True, allow_unicode=True, width=2**20).strip()[1:-1]
        for rule, value in rules.items()
    )
    return "\n".join(lines)
