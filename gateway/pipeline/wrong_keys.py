"""Gives a wrong key its row on the routes that otherwise get none, so that guessing shows wherever it is tried."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from aiohttp import web

from gateway.audit.recorder import Recorder
from gateway.core.errors import ApiError
from gateway.keys.principal import Principal
from gateway.pipeline.state import Gateway


async def authenticate(gateway: Gateway, http: web.Request) -> Principal:
    """A request with no key at all, such as a load balancer's, is no guess."""
    if not shows_key(http.headers):
        return await gateway.access.authenticate(http.headers)
    route = http.match_info.route.resource
    assert route is not None
    with recording_refusal(gateway, http, route.canonical):
        return await gateway.access.authenticate(http.headers)


@contextmanager
def recording_refusal(gateway: Gateway, http: web.Request, endpoint: str) -> Iterator[None]:
    """Around the check of a key. `endpoint` has none of the client's words."""
    try:
        yield
    except ApiError as error:
        recorder = Recorder(gateway.writer, endpoint, is_required=False, masker_for=gateway.features.masker_for)
        recorder.note_connection(gateway.access.client_ip(http.remote, http.headers), http.headers)
        gateway.access.note_refusal(recorder, error)
        recorder.finish(error.status, error)
        gateway.note_finished(recorder.record)
        raise


def shows_key(headers: Mapping[str, str]) -> bool:
    """A proxy's own Basic login also arrives as `Authorization`."""
    return headers.get("Authorization", "").lower().startswith("bearer ") or "x-api-key" in headers
