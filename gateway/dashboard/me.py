"""A person's own page: their keys, settings for clients, limits, requests, and who has read those."""

import asyncio
from operator import itemgetter

from aiohttp import web

from gateway.audit.ownership import Owner, Scope
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.requests import request_page
from gateway.audit.readings import readers_of
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json
from gateway.dashboard.visit import Visit, redirect
from gateway.db.connection import Connection
from gateway.keys.editor import Edited
from gateway.keys.listing import describe
from gateway.keys.people import Person
from gateway.keys.personal import PersonalKeys
from gateway.keys.rules import refusal
from gateway.keys.store import KeyStore
from gateway.limits.usage import usage_of
from gateway.pipeline.key_service import read_keys_where, service_of
from gateway.routing.catalog import list_models

_REQUESTS_SHOWN = 10
_SECRET_SECONDS = 5  # then it is shown without the rest of the page
_KEYS_SHOWN = 25  # more than may be live


async def show(visit: Visit) -> web.Response:
    return await _page(visit, {"chosen_model": visit.query.get("model")})


async def submit(visit: Visit) -> web.Response:
    gateway, form, person = visit.gateway, visit.query, _person(visit)
    name, label, expires = (form.get(field, "").strip() for field in ("name", "label", "expires"))
    if expires.lower() == "never":  # as the empty field suggests
        expires = ""

    def work(db: Connection) -> Edited:
        keys = PersonalKeys(KeyStore(db, gateway.config.audit.seal_key), gateway.node, person.id)
        match form["action"]:
            case "add":
                return keys.add(person.team, label, expires, gateway.config)
            case "set":
                return keys.set(name, label, expires, gateway.config)
            case "rotate":
                return keys.rotate(name)
            case "revoke":
                return keys.revoke(name)
        raise refusal("There is no such action")

    try:
        stored, secret = await service_of(gateway).change(work)
    except ApiError as error:
        typed = form if form["action"] == "add" else {}
        return await _page(visit, {"problem": error.message, "typed": typed}, error.status)
    if secret is None:
        return redirect("/ui/me")
    try:  # a secret is in this reply alone, since a redirect would need it kept somewhere
        async with asyncio.timeout(_SECRET_SECONDS):
            return await _page(visit, {"secret": secret})
    except (ApiError, TimeoutError):
        return await visit.render("keys_secret.html", {"name": stored.name, "secret": secret, "is_own": True})


def _person(visit: Visit) -> Person:
    if visit.viewer.person is None:
        raise ApiError(404, "This page is for people who have used single sign-on.")
    return visit.viewer.person


async def _page(visit: Visit, outcome: Json, status: int = 200) -> web.Response:
    gateway, person = visit.gateway, _person(visit)
    config, own = gateway.config, Scope(owner=Owner(person=person.id))
    assert config.sso is not None
    keys, activities = await read_keys_where(gateway, lambda key: getattr(key, "owner", None) == person.id)
    described = [describe(key, config, activities, gateway.keyring.disabled_users) for key in keys]
    described.sort(key=itemgetter("created_at"), reverse=True)
    values: Json = {"problem": None, "secret": None, "typed": {}, "chosen_model": None, "models": [], "usage": None}
    if person.team:
        values["models"] = await list_models(gateway.router, person.token_key, gateway.started_at)
        values["usage"] = await usage_of(person.token_key, gateway.keyring, gateway.ledger, gateway.log)

    def from_log(db: Connection) -> Json:
        rows = request_page(db, Filters(scope=own), _REQUESTS_SHOWN).rows
        return {"rows": rows, "readers": readers_of(db, *own.condition())}

    values |= await visit.read(from_log) | {
        "person": person,
        "keys": sorted(described, key=lambda key: key["revoked_at"] is not None)[:_KEYS_SHOWN],
        "key_days": config.sso.key_days,
        "address": config.sso.public_url.rstrip("/"),
    }
    return await visit.render("me.html", values | outcome, status)
