"""Reads providers' lists of models."""

from typing import Any

from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json

_LENGTH_FIELDS = ("context_length", "max_model_len", "context_window", "max_context_length")


def listed_models(listing: Any, prefix: str = "") -> dict[str, int | None]:
    """Each name in a reply to /models, with its context length where that is given."""
    entries = listing.get("data") if isinstance(listing, dict) else listing
    if not isinstance(entries, list):
        raise UpstreamError(Fault.BAD_REPLY, "sent a list of models that is not in OpenAI's format")
    return {entry["id"].removeprefix(prefix): _context_length(entry) for entry in _named(entries)}


def loaded_models(listing: Any) -> dict[str, int | None]:
    """The context that each instance was loaded with, which can be far less than its model was trained for."""
    models = _objects(listing.get("models") if isinstance(listing, dict) else None)
    instances = (instance for model in models for instance in _named(model.get("loaded_instances")))
    return {instance["id"]: _context_length(instance.get("config")) for instance in instances}


def _objects(entries: Any) -> list[Json]:
    return [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []


def _named(entries: Any) -> list[Json]:
    return [entry for entry in _objects(entries) if isinstance(entry.get("id"), str)]


def _context_length(entry: Any) -> int | None:
    lengths = (entry.get(name) for name in _LENGTH_FIELDS) if isinstance(entry, dict) else ()
    return next((length for length in lengths if type(length) is int), None)
