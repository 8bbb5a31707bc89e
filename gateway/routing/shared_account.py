"""Every key shares an upstream's account. These rules keep a request to its key's own state and models there."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from gateway.audit.ownership import Owner
from gateway.audit.reading.provider_ids import find_givers
from gateway.config.schema import Key, Upstream
from gateway.core.call import Call, Original
from gateway.core.errors import ApiError
from gateway.core.fields import with_field, without
from gateway.core.jsonio import Json
from gateway.core.pacing import in_thread_if
from gateway.core.provider_state import Named, Reach, ciphertext_of, identity_of, is_hosted, reach_of, without_foreign
from gateway.db.connection import StoreError
from gateway.routing.backend import Member
from gateway.routing.policy import second_model
from gateway.routing.router import Router

_READ_SECONDS = 5
_MAX_MODELS = 100
# A request can do without these: they compare it with a stored one, choose who pays, or use the account's privileges.
_OPTIONAL_STATE = (("diagnostics", "previous_message_id"), ("prompt_cache_options", "comparison_response_id"))
_ACCOUNT_FIELDS = ("billing_policy", "access_programs", "storage_routing")
_ACCOUNT_HEADERS = ("anthropic-workspace-id", "anthropic-user-profile-id")
_ACCOUNT = attrgetter("url", "api_key", "credentials", "headers")


class _Scan(NamedTuple):
    """The work that grows with a request's size, which is done once."""

    original: Original  # as an upstream can read it
    reach: Reach
    identities: dict[int, str | None]  # of its items, by their `id()`


class SharedAccount:
    """For one request that may pass through, or that has files."""

    def __init__(self, router: Router, call: Call, key: Key | None, has_files: bool) -> None:
        self._router = router
        self._call = call
        self._key = key
        self._files = _stored_files(call.body) if has_files else []
        self._givers: dict[str, Upstream | None] = {}  # of the ids that the request names and its key was given
        self._writers: set[tuple[str, str | None]] = set()  # the upstream and its model, for each of those
        self._scan: _Scan | None = None

    async def look_up(self, owner: Owner) -> None:
        ids = {named.value for named in self._files}
        if (original := self._call.original) and any(map(self._may_pass_through, self._members())):
            scan = self._scan = await in_thread_if(original.is_large, _scan_of, original)
            ids.update((named.value for named in scan.reach.state), scan.identities.values())
        if not (wanted := list(filter(None, ids))):
            return
        with suppress(StoreError, TimeoutError):  # an id is then unknown, which allows nothing
            async with asyncio.timeout(_READ_SECONDS):
                givers = await self._router.log.read(find_givers, owner, wanted)
            by_name = {upstream.name: upstream for upstream in self._router.config.upstreams}
            self._givers = {id: by_name.get(giver.upstream) for id, giver in givers.items()}
            self._writers = {(giver.upstream, giver.upstream_model) for giver in givers.values()}

    def second_models(self, member: Member) -> list[str]:
        """Those that the request could have this member call, such as an advisor."""
        models = self._scanned().reach.models if self._may_pass_through(member) else ()
        return [named.value for named in models if named.value]

    def fit(self, member: Member) -> Call:
        """The call as this member may have it. Raises `ApiError` where it has to be passed over."""
        call, upstream = self._call, member.candidate.upstream
        for named in self._files:
            self._require_own(named, upstream)
        if self._passes_through(member):
            return replace(call, original=self._within_rules(upstream))
        if call.untranslatable:
            raise call.untranslatable
        return replace(call, original=None)

    def _scanned(self) -> _Scan:
        """`look_up` has done it, unless a reload has since brought the first upstream that needs it."""
        assert self._call.original is not None
        self._scan = self._scan or _scan_of(self._call.original)
        return self._scan

    def _members(self) -> Iterator[Member]:
        return map(self._router.member_of, self._router.plan_for(self._call, self._key).candidates)

    def _may_pass_through(self, member: Member) -> bool:
        return self._call.original is not None and self._call.original.route in member.backend.adapter.own_routes

    def _passes_through(self, member: Member) -> bool:
        if not self._may_pass_through(member):
            return False
        _, upstream, model = member.candidate
        # A new process has yet to learn which models had to leave chat, but the log knows who wrote these items.
        has_moved = (upstream.name, model.name) in self._writers and not (model.api or upstream.api)
        alone_can_read = self._call.untranslatable and any(_is_same(upstream, one) for one in self._givers.values())
        return bool(has_moved or alone_can_read) or member.backend.adapter.uses_own_routes(model)

    def _within_rules(self, upstream: Upstream) -> Original:
        original, reach, _ = self._scanned()
        items, dropped = _items_of(original), list(original.dropped)
        is_foreign = self._foreign_to(upstream)
        for item in items:
            if item.get("type") != "reasoning" and ciphertext_of(item) and is_foreign(item):
                raise _unsupported("Only the account that encrypted an item of 'input' can read it", "input")

        def is_sent(named: Named) -> bool:
            item = items[int(named.path[1])] if items and named.path[0] == "input" else {}
            return not (is_hosted(item) and is_foreign(item))

        body = self._with_allowed_models(original.body, reach.models, upstream)
        if items:
            body = body | {"input": without_foreign(body["input"], is_foreign, dropped)}
        original = original._replace(body=body, dropped=dropped)
        return original if upstream.shared_state else self._unshared(original, filter(is_sent, reach.state), upstream)

    def _foreign_to(self, upstream: Upstream) -> Callable[[Json], bool]:
        """The test of whether another provider or account wrote an item."""
        identities = self._scanned().identities
        # What the log does not know, as in a conversation that began elsewhere, is taken for the first choice's.
        first = next(filter(self._passes_through, self._members()), None)
        presumed = first.candidate.upstream if first else upstream

        def is_foreign(item: Json) -> bool:
            is_unreadable = item.get("type") == "reasoning" and not item.get("encrypted_content")
            identity = identities.get(id(item)) or identity_of(item)
            if identity is None:
                return is_unreadable
            return not _is_same(upstream, self._givers.get(identity, None if is_unreadable else presumed))

        return is_foreign

    def _with_allowed_models(self, body: Json, models: list[Named], upstream: Upstream) -> Json:
        if len(models) > _MAX_MODELS:
            raise ApiError(400, f"The request names more than {_MAX_MODELS} models")
        for named in models:
            if (name := second_model(self._router.rules_of(self._key), upstream, named.value)) is None:
                which = "the model in" if named.value else "every model that the provider may pick for"
                message = f"This key may not use {which} '{named.field}'"
                raise ApiError(403, message, "model_not_allowed", param=str(named.path[0]))
            if named.value:
                body = with_field(body, named.path, name)
        return body

    def _unshared(self, original: Original, state: Iterable[Named], upstream: Upstream) -> Original:
        body, headers, dropped = original.body, original.headers, list(original.dropped)
        for named in state:
            if named.path not in _OPTIONAL_STATE:
                self._require_own(named, upstream)
            elif not self._was_given(named, upstream) and named.field not in dropped:
                body = with_field(body, named.path, None)
                dropped.append(named.field)
        dropped += (name for name in _ACCOUNT_FIELDS if body.get(name) is not None)
        dropped += (name for name in _ACCOUNT_HEADERS if name in headers)
        body = without(body, *_ACCOUNT_FIELDS)
        headers = {name: value for name, value in headers.items() if name not in _ACCOUNT_HEADERS}
        return original._replace(body=body, headers=headers, dropped=dropped)

    def _was_given(self, named: Named, upstream: Upstream) -> bool:
        return _is_same(upstream, self._givers.get(named.value or ""))

    def _require_own(self, named: Named, upstream: Upstream) -> None:
        if not (upstream.shared_state or self._was_given(named, upstream)):
            message = (
                f"'{named.field}' names something in the provider's account, which all keys share. "
                "That needs an id which this key was given there, or `shared_state: true` on the upstream"
            )
            raise _unsupported(message, str(named.path[0]))


def _scan_of(original: Original) -> _Scan:
    original = original.make_readable(original) if original.make_readable else original
    return _Scan(original, reach_of(original.body), {id(item): identity_of(item) for item in _items_of(original)})


def _stored_files(chat: Json) -> list[Named]:
    contents = (message.get("content") for message in chat.get("messages") or ())
    files = (part.get("file") for content in contents if type(content) is list for part in content)
    return [Named(("file_id",), str(file["file_id"])) for file in files if type(file) is dict and file.get("file_id")]


def _items_of(original: Original) -> list[Json]:
    items = original.body.get("input") if original.route == "/v1/responses" else None
    return items if type(items) is list else []


def _is_same(upstream: Upstream, other: Upstream | None) -> bool:
    """Whether the two are one account."""
    return other is not None and _ACCOUNT(upstream) == _ACCOUNT(other)


def _unsupported(message: str, param: str) -> ApiError:
    return ApiError(400, message, "unsupported_feature", param=param)
