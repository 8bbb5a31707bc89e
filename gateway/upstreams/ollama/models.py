"""What an Ollama server says of its models. Asking loads none of them."""

import re
from typing import Any, NamedTuple

from gateway.config.schema import Capabilities
from gateway.core.errors import Fault, UpstreamError, not_in_format
from gateway.core.jsonio import Json, loads_or_none

_STOP = re.compile(r'^stop +(".*")$', re.MULTILINE)
_CONTEXT = re.compile(r"^num_ctx +([1-9]\d{0,9})$", re.MULTILINE)


class Description(NamedTuple):
    """The reply to /api/show."""

    capabilities: Capabilities = Capabilities()
    can_think: bool | None = None
    stops: tuple[str, ...] = ()  # the Modelfile's, which a request's own would replace
    efforts: tuple[str, ...] = ()  # those that its chat template takes, once that has refused another

    @classmethod
    def of(cls, shown: Any) -> "Description":
        if not isinstance(shown, dict):
            raise UpstreamError(Fault.BAD_REPLY, "described the model in a form that is not Ollama's")
        listed, parameters = shown.get("capabilities"), str(shown.get("parameters"))

        def can(name: str) -> bool | None:
            return name in listed if isinstance(listed, list) else None

        context = _CONTEXT.search(parameters)
        capabilities = Capabilities(
            context_length=int(context[1]) if context else None, tools=can("tools"), images=can("vision")
        )
        stops = map(loads_or_none, _STOP.findall(parameters))
        return cls(capabilities, can("thinking"), tuple(stop for stop in stops if isinstance(stop, str)))


def full_name(name: str) -> str:
    """The one form of the names that mean the same model."""
    return name.lower() if ":" in name.rpartition("/")[2] else f"{name.lower()}:latest"


def entries_of(listing: Any) -> dict[str, Json]:
    """The reply to /api/tags or /api/ps, by name."""
    entries = listing.get("models") or [] if isinstance(listing, dict) and "models" in listing else None
    if not isinstance(entries, list):
        raise not_in_format("Ollama's", "a list of models")
    return {entry["name"]: entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("name"), str)}


def release_of(reply: Any) -> tuple[int, ...] | None:
    """From /api/version. A build from source calls itself 0.0.0, which says nothing."""
    found = re.match(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})", str(reply.get("version"))) if isinstance(reply, dict) else None
    release = tuple(map(int, found.groups())) if found else ()
    return release if any(release) else None
