"""Applies a candidate's settings to a copy of the call's body, so that each attempt starts from the same request."""

from gateway.core.call import Call
from gateway.core.jsonio import Json
from gateway.routing.policy import Candidate

# Two names for one limit: a setting for either covers both.
_TWINS = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}


def changes_requests(candidate: Candidate) -> bool:
    _, upstream, settings = candidate
    return bool(settings.defaults or settings.overrides or settings.initial_messages or upstream.drop_params)


def apply_settings(call: Call, candidate: Candidate) -> tuple[Json, list[str]]:
    """The body for this candidate, and the client's parameters that it does not carry as they were sent."""
    _, upstream, settings = candidate
    sent = call.body
    body, dropped = sent.copy(), call.dropped.copy()
    for name, value in settings.defaults.items():
        if sent.get(name) is None and sent.get(_TWINS.get(name, name)) is None:
            body[name] = value
    for name, value in settings.overrides.items():
        for form in dict.fromkeys((name, _TWINS.get(name, name))):
            if body.pop(form, None) != value and sent.get(form) is not None:
                dropped.append(form)
    body.update(settings.overrides)
    if settings.initial_messages and sent.get("messages"):
        body["messages"] = [*settings.initial_messages, *sent["messages"]]
    for name in upstream.drop_params:
        body.pop(name, None)
        if sent.get(name) is not None:
            dropped.append(name)
    if body.get("models"):
        body["models"] = [upstream.models[name].name if name in upstream.models else name for name in body["models"]]
    # Last, because servers written in Go would otherwise obey a later "Model".
    del body["model"]
    body["model"] = settings.name
    return body, dropped
