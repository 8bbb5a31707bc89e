"""The page of keys, and what its forms do."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from gateway.config.schema import Key, Team
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json, dumps
from gateway.dashboard.key_activity import activity_of
from gateway.dashboard.key_form import EDITABLE, as_yaml, fields_of, nodes_of, ticked_models, typed_in, with_edits
from gateway.dashboard.rendering import url
from gateway.dashboard.visit import Visit, redirect, whole_number
from gateway.keys.editor import Author, Edited, KeyEditor
from gateway.keys.listing import Listed, describe
from gateway.keys.principal import PersonalKey
from gateway.keys.rules import refusal
from gateway.pipeline.key_service import read_keys, service_of
from gateway.routing.catalog import list_models, named_in
from gateway.routing.policy import key_refusal

_KEYS_PER_PAGE = 50
_LISTING_SECONDS = 2  # for upstreams to name their models


async def show(visit: Visit) -> web.Response:
    return await _page(visit, visit.query, {})


async def submit(visit: Visit) -> web.Response:
    form, author = visit.query, Author.of(visit.viewer, "dashboard")
    try:
        stored, secret = await service_of(visit.gateway).edit(author, _work(form))
    except ApiError as error:
        if error.status == 404:
            raise
        return await _page(visit, {} if form["action"] == "add" else {"name": form.get("name", "")}, form, error)
    if secret:  # in this reply alone, since a redirect would need it kept somewhere. It reads nothing that could fail
        return await visit.render("keys_secret.html", {"name": stored.name, "secret": secret})
    return redirect(url("/ui/keys", name=stored.name))


async def _page(
    visit: Visit, query: dict[str, str], form: dict[str, str], error: ApiError | None = None
) -> web.Response:
    """The list, or with `name` one key. `form` is the one that was refused."""
    config = visit.gateway.config
    keys, activities = await read_keys(visit.gateway, visit.viewer)
    described = partial(
        describe, config=config, activities=activities, disabled_users=visit.gateway.keyring.disabled_users
    )
    values: Json
    if "name" in query:
        found = next((each for each in keys if each[0].name == query["name"]), None)
        if found is None:
            raise ApiError(404, "There is no such key.")
        key, revision = described(found), found[1] and found[1].revision
        template = "keys_one.html"
        values = _forms(key, revision, form) | {"key": key, "activity": await activity_of(visit, found[0])}
    else:
        template = "keys.html"
        values = _list(keys, described, query) | {"fields": typed_in(form)}
    teams = [team for team in config.teams if visit.viewer.controls.has_team(team.name)]
    ticked = ticked_models(values["fields"])
    values |= {
        "is_managed": config.managed_keys,
        "teams": [team.name for team in teams],
        "models": {name: name in ticked for name in (*ticked, *await _models(visit, teams))},
        "typed": form,
        "problem": error and error.message,
    }
    return await visit.render(template, values, error.status if error else 200)


def _forms(key: Json, revision: int | None, form: dict[str, str]) -> Json:
    """The form always starts from the newest revision, so that saving it again undoes nobody's change unseen."""
    present = fields_of(key["rules"])
    is_edited = form.get("action") == "set"
    fields, clashes = with_edits(present, form) if is_edited else (present, [])
    return {
        "rules": as_yaml(key["rules"]),
        "revision": revision,
        "loaded": dumps(present).decode(),
        "fields": fields,
        "is_merged": is_edited and form.get("revision") != str(revision),
        "clashes": {name: present.get(name) for name in clashes},
    }


async def _models(visit: Visit, teams: list[Team]) -> list[str]:
    """Those to pick from."""
    names = list(named_in(visit.gateway.config))
    with suppress(TimeoutError):
        async with asyncio.timeout(_LISTING_SECONDS):
            names += [model["id"] for model in await list_models(visit.gateway.router, None, created=0)]
    if visit.viewer.controls.is_all:
        return names
    return [name for name in names if not all(key_refusal(team, name) for team in teams)]


def _list(keys: list[Listed], described: Callable[[Listed], Json], query: dict[str, str]) -> Json:
    search = query.get("search", "")
    wanted = search.casefold()
    keys = [each for each in keys if _matches(each[0], wanted)]
    start = whole_number(query, "start") or 0
    end = start + _KEYS_PER_PAGE
    return {
        "keys": [described(each) for each in keys[start:end]],
        "count": len(keys),
        "search": search,
        "next_start": end if end < len(keys) else None,
    }


def _matches(key: Key, wanted: str) -> bool:
    owner = key.owner if isinstance(key, PersonalKey) else ""
    return wanted in key.name.casefold() or wanted in owner.casefold() or wanted == (key.team or "").casefold()


def _work(form: dict[str, str]) -> Callable[[KeyEditor], Edited]:
    def work(editor: KeyEditor) -> Edited:
        name = form.get("name", "")
        if form["action"] == "revoke":
            if "confirmed" not in form:
                raise refusal("Tick the box to revoke the key")
            return editor.revoke(name)
        if form["action"] == "rotate":
            return editor.rotate(name, _number(form, "grace"), _number(form, "revision"))
        nodes = nodes_of(typed_in(form))
        if form["action"] == "add":
            return editor.add(name.strip(), nodes)
        if form["action"] == "set":
            return editor.set(name, nodes, EDITABLE - nodes.keys(), _number(form, "revision"))
        raise refusal("There is no such action")

    return work


def _number(form: dict[str, str], name: str) -> int:
    try:
        return int(form.get(name, "0"))
    except ValueError:
        raise refusal(f"{name}: must be a whole number") from None
