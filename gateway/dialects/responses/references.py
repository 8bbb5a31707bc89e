"""How a request refers to earlier responses: their ids, what they stand for, and the errors for those not found."""

import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, cast

from gateway.core.errors import ApiError, VerbatimError
from gateway.core.jsonio import Json
from gateway.core.provider_state import input_items
from gateway.dialects.base import Dialect
from gateway.dialects.blocks import Block, BlockKind, blocks_of
from gateway.dialects.chat_request import SYSTEM_SEPARATOR

_TIME_DIGITS = 8
_TOKEN = "[0-9a-f]{40}"
_RESPONSE_ID = re.compile(f"resp_({_TOKEN})")
_ITEM_ID = re.compile(f"(?:msg|rs|fc|ctc|tsc)_({_TOKEN})([txrc])(0|[1-9][0-9]{{0,9}})")
_LETTERS = {"text": "t", "refusal": "x", "reasoning": "r", "tool": "c"}
_KINDS = {letter: kind for kind, letter in _LETTERS.items()}
ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
MASKED_TEXT = "masked_text"  # among the dropped parameters
_QUOTED_CHARACTERS = 100


class ItemPlace(NamedTuple):
    """Where an item is in the logged reply, which has one text of each kind however a stream divided it."""

    token: str
    kind: BlockKind
    start: int  # how many characters of its kind came before it, or how many tool calls


def new_token() -> str:
    """What all of a response's ids share: the time in seconds, then 128 secret bits.

    Whoever has the key and one of those ids can read the response.
    """
    return f"{int(time.time()):0{_TIME_DIGITS}x}{secrets.token_hex(16)}"


def created_at(token: str) -> int:
    return int(token[:_TIME_DIGITS], 16)


def token_in(response_id: str) -> str | None:
    match = _RESPONSE_ID.fullmatch(response_id)
    return match[1] if match else None


def item_id(prefix: str, place: ItemPlace) -> str:
    return f"{prefix}_{place.token}{_LETTERS[place.kind]}{place.start}"


def place_of(item_id: str) -> ItemPlace | None:
    match = _ITEM_ID.fullmatch(item_id)
    return ItemPlace(match[1], cast(BlockKind, _KINDS[match[2]]), int(match[3])) if match else None


class References(NamedTuple):
    previous_id: str | None
    item_ids: list[str]


class Restored(NamedTuple):
    """What the references stand for."""

    messages: list[Json]  # of the previous request, in the inner form and without its instructions
    output: list[Json]  # of the previous response, as input items
    items: dict[str, Json]  # by id
    left_out: list[str]  # the types of the previous request's items that its messages do not hold
    is_masked: bool = False  # the log has `[redacted]` in place of some of it
    earlier: list[Json] | None = None  # the items that `messages` stand for, where all of them were read


def is_reference(item: Json) -> bool:
    kind = item.get("type")
    return kind == "item_reference" or (not kind and "id" in item and "role" not in item)


def references_in(sent: Json) -> References | None:
    """For a request that has not been checked yet. Whatever is malformed is left for the translation to refuse."""
    previous: Any = sent.get("previous_response_id")
    previous_id = previous if previous and type(previous) is str else None
    items = input_items(sent)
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


def without_instructions(messages: list[Json], instructions: str) -> list[Json]:
    """`instructions` hold for one request only. They were the start of its first message."""
    if not instructions:
        return messages
    rest = messages[0]["content"].removeprefix(instructions).removeprefix(SYSTEM_SEPARATOR)
    return [{"role": "system", "content": rest}, *messages[1:]] if rest else messages[1:]


def usable_blocks(reply: Json | None, is_whole: bool) -> list[Block]:
    """No client runs a tool from an answer that broke off, and servers refuse a call that has no result."""
    blocks = blocks_of(reply) if reply else []
    return blocks if is_whole else [block for block in blocks if block.kind != "tool"]


def passed_items(reply: Json | None) -> list[Json] | None:
    """The output of a response that passed through, as its upstream wrote it."""
    items = reply["choices"][0]["message"].get("output_items") if reply else None
    return [item for item in items if type(item) is dict] if type(items) is list else None


def usable_output(reply: Json | None, is_whole: bool) -> list[Json]:
    """As input items."""
    return (is_whole and passed_items(reply)) or list(map(as_input, usable_blocks(reply, is_whole)))


def as_input(block: Block) -> Json:
    """A tool keeps the name and the arguments that the upstream gave it, whichever kind the client knows it as."""
    if block.kind == "tool":
        return {"type": "function_call", "call_id": block.call_id, "name": block.name, "arguments": block.text}
    if block.kind == "reasoning":
        return {"type": "reasoning", "content": block.text}
    return {"role": "assistant", "content": block.text}


def items_at(places: set[ItemPlace], blocks: list[Block]) -> Iterator[tuple[ItemPlace, Json]]:
    """Those that one reply has. A text runs up to the next of its kind that is asked for, or to its end."""
    calls = [block for block in blocks if block.kind == "tool"]
    texts: dict[BlockKind, str] = {block.kind: block.text for block in blocks if block.kind != "tool"}
    of_kind = defaultdict(list)
    for place in sorted(places):
        if place.kind == "tool" and place.start < len(calls):
            yield place, as_input(calls[place.start])
        elif place.start < len(texts.get(place.kind, "")):
            of_kind[place.kind].append(place)
    for kind, found in of_kind.items():
        spans = pairwise([*(place.start for place in found), len(texts[kind])])
        for place, (start, end) in zip(found, spans, strict=True):
            yield place, as_input(Block(kind, [texts[kind][start:end]]))
