"""What a Messages or Responses request names beyond itself, and which of its items only one account can read."""

from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any, NamedTuple

from gateway.core.fields import Path, without
from gateway.core.jsonio import Json

# Any JSON may stand under these, or they only cite. The provider looks nothing up there.
_FREE_FORM = frozenset(
    (
        *("input", "arguments", "parameters", "schema", "input_schema", "output_schema", "input_examples"),
        *("metadata", "client_metadata", "headers", "env", "filters", "annotations", "citations", "results"),
    )
)
_ID_FIELDS = frozenset(
    (
        *("file_id", "file_ids", "vector_store_ids", "container", "container_id", "skill_id", "tunnel_id"),
        *("conversation", "previous_message_id", "comparison_response_id"),
    )
)
_OBJECTS_WITH_IDS = ("container", "conversation", "prompt", "thread")
_CONVERSATIONS = ("messages", "input")
# The items that a provider writes for tools that it runs itself. Each stands for work in its account.
_HOSTED = frozenset(
    (
        *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
        *("mcp_call", "mcp_list_tools", "mcp_approval_request"),
    )
)
CIPHERTEXT_START = "gAAAA"  # OpenAI's. What any other model wrote for an agent comes in the same field, unencrypted


class Named(NamedTuple):
    path: Path
    value: str | None  # None for a model that the provider picks

    @property
    def field(self) -> str:
        return ".".join(step for step in self.path if isinstance(step, str))


class Reach(NamedTuple):
    state: list[Named]  # ids of what is stored in the provider's account
    models: list[Named]  # besides the request's own


def reach_of(body: Json) -> Reach:
    reach = Reach([], [])
    if body.get("fallbacks") == "default":
        reach.models.append(Named(("fallbacks",), None))
    if type(body.get("models")) is list:  # OpenRouter's fallbacks
        reach.models.extend(Named(("models", place), str(name)) for place, name in enumerate(body["models"]))
    for path, holder in _objects(body):
        if not _ID_FIELDS.isdisjoint(holder):
            reach.state.extend(_ids_in(holder, path))
        if not path:
            continue
        kind = holder.get("type")
        is_reference = path[-1] in _OBJECTS_WITH_IDS or (kind == "image_generation_call" and not holder.get("result"))
        if is_reference and type(holder.get("id")) is str:
            reach.state.append(Named((*path, "id"), holder["id"]))
        # An earlier turn can say which model wrote it, and that calls none.
        is_setting = path[0] not in _CONVERSATIONS or "tools" in path or kind == "configuration_update"
        if is_setting and (holder.get("model") is not None or kind == "image_generation"):
            name = holder.get("model")
            reach.models.append(Named((*path, "model"), name if type(name) is str else None))
    return reach


def _objects(body: Json) -> Iterator[tuple[Path, Json]]:
    yield (), body
    entered: list[tuple[Path, Iterator[tuple[Any, Any]]]] = [((), iter(body.items()))]
    while entered:
        outer, members = entered[-1]
        for step, value in members:
            if type(value) in (dict, list) and (step not in _FREE_FORM or (step == "input" and not outer)):
                path = (*outer, step)
                if type(value) is dict:
                    yield path, value
                entered.append((path, iter(value.items()) if type(value) is dict else enumerate(value)))
                break
        else:
            entered.pop()


def _ids_in(holder: Json, path: Path) -> Iterator[Named]:
    if holder.get("type") == "anthropic":  # one of its own skills, which every account has
        holder = holder | {"skill_id": None}
    for name in sorted(_ID_FIELDS.intersection(holder)):
        values = holder[name] if type(holder[name]) is list else [holder[name]]
        yield from (Named((*path, name), value) for value in values if value and type(value) is str)


def ids_given_in(item: Json) -> list[str]:
    """What a client may name later, of an item or a block of a reply. An MCP server could write any id."""
    if str(item.get("type")).startswith("mcp_"):
        return []
    parts = item["content"] if item.get("type") == "message" else ()
    cited = [annotation for part in parts for annotation in part.get("annotations") or ()]
    return [named.value for named in reach_of({"item": item, "cited": cited}).state if named.value]


def input_items(body: Json) -> list[Any]:
    """Of a Responses request. A text alone stands for the user's message."""
    given = body.get("input")
    return given if type(given) is list else [{"role": "user", "content": given}] if type(given) is str else []


def is_hosted(item: Json) -> bool:
    return item.get("type") in _HOSTED


def identity_of(item: Json) -> str | None:
    """What tells who wrote an item. Some clients send encrypted content back without its id."""
    if encrypted := ciphertext_of(item):
        return sha256(encrypted.encode()).hexdigest()
    return item["id"] if type(item.get("id")) is str else None


def ciphertext_of(item: Json) -> str | None:
    if item.get("type") == "agent_message" and type(item.get("content")) is list:
        texts = (part.get("encrypted_content") for part in item["content"] if type(part) is dict)
        return next((text for text in texts if type(text) is str and text.startswith(CIPHERTEXT_START)), None)
    encrypted = item.get("encrypted_content")
    return encrypted if encrypted and type(encrypted) is str else None


def without_foreign(items: list[Json], is_foreign: Callable[[Json], bool], dropped: list[str]) -> list[Json]:
    """The items of a Responses request, without what another provider or account wrote for itself."""
    kept = []
    lacks_reasoning = False  # OpenAI refuses an id that comes without the reasoning before it
    for item in items:
        kind = item.get("type")
        if kind == "reasoning":
            lacks_reasoning = is_foreign(item) or not (item.get("encrypted_content") or item.get("content"))
        elif item.get("role") == "user":
            lacks_reasoning = False
        is_unusable = lacks_reasoning or is_foreign(item)
        if is_unusable and (kind == "reasoning" or is_hosted(item)):
            dropped.append(f"input.{kind}")
        elif is_unusable and "id" in item:
            dropped.append("input.id")
            kept.append(without(item, "id"))
        else:
            kept.append(item)
    return kept
