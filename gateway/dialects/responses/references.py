"""How a request refers to earlier responses, and OpenAI's errors for those that cannot be found."""

from typing import Any, NamedTuple

from gateway.core.errors import ApiError, VerbatimError
from gateway.core.jsonio import Json
from gateway.dialects.base import Dialect

ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
_QUOTED_CHARACTERS = 100


class References(NamedTuple):
    previous_id: str | None
    item_ids: list[str]


class Restored(NamedTuple):
    """What the references stand for."""

    messages: list[Json]  # of the previous request, in the inner form and without its instructions
    output: list[Json]  # of the previous response, as input items
    items: dict[str, Json]  # by id
    left_out: list[str]  # the types of the previous request's items that its messages do not hold


def is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (not kind and "id" in item and "role" not in item)


def references_in(sent: Json) -> References | None:
    """For a request that has not been checked yet. Whatever is malformed is left for the translation to refuse."""
    previous: Any = sent.get("previous_response_id")
    previous_id = previous if previous and type(previous) is str else None
    items = sent["input"] if type(sent.get("input")) is list else ()
    ids = [item["id"] for item in items if type(item) is dict and type(item.get("id")) is str and is_reference(item)]
    return References(previous_id, ids) if previous_id or ids else None


def previous_not_found(response_id: str) -> ApiError:
    error = ApiError(
        400, "The previous response was not found", "previous_response_not_found", param="previous_response_id"
    )
    return _quoting(error, f"Previous response with id '{response_id[:_QUOTED_CHARACTERS]}' not found.")


def item_not_found(item_id: str) -> ApiError:
    error = ApiError(404, "An item that the input refers to was not found", param="input")
    advice = "Items are not persisted when `store` is set to false, or once the gateway's log no longer has them."
    return _quoting(error, f"Item with id '{item_id[:_QUOTED_CHARACTERS]}' not found. {advice}")


def response_not_found(response_id: str) -> ApiError:
    quoted = response_id[:_QUOTED_CHARACTERS].encode(errors="replace").decode()  # a path need not be UTF-8
    return _quoting(ApiError(404, "The response was not found"), f"Response with id '{quoted}' not found.")


def _quoting(error: ApiError, message: str) -> ApiError:
    """Clients look for OpenAI's words, which quote the id. Only the client gets those, since the error is logged."""
    error.verbatim = VerbatimError(error.status, {"error": Dialect.error(error)["error"] | {"message": message}})
    return error
