"""A chat's messages as Anthropic's `system` and turns."""

import base64
import binascii
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from gateway.core.call_ids import PACKED, fit, unpack
from gateway.core.errors import unsupported
from gateway.core.jsonio import Json
from gateway.core.reasoning import REASONING_FIELDS
from gateway.core.tool_calls import arguments_object
from gateway.upstreams.anthropic.reply import THINKING

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_CARRIED_FIELDS = frozenset(("role", "content", "refusal", "tool_calls", "tool_call_id", "thinking_blocks", "prefix"))
_ID_FIELDS = {"tool_use": "id", "tool_result": "tool_use_id"}
_DATA_URL = re.compile(r"data:([^;,]++)[^,]*;base64,")


def conversation_of(messages: Iterable[Json], dropped: list[str]) -> tuple[list[Json], list[Json]]:
    """The blocks of `system`, and the turns. Whatever they cannot carry is added to `dropped`."""
    system: list[Json] = []
    turns: list[Json] = []
    lost: dict[str, None] = {}
    for message in messages:
        role, blocks, thinking = message["role"], _blocks_of(message), _thinking_of(message)
        for field, value in message.items():
            is_in_blocks = field in REASONING_FIELDS and thinking
            if value and field not in _CARRIED_FIELDS and not is_in_blocks:
                lost[f"messages.{field}"] = None
        if thinking != (message.get("thinking_blocks") or []):
            lost["messages.thinking_blocks"] = None
        if role in ("system", "developer") and not turns:
            system += blocks
            continue
        if role not in ("user", "assistant", "tool"):
            lost["messages.role"] = None
        side = "assistant" if role == "assistant" else "user"
        if turns and turns[-1]["role"] == side:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": side, "content": blocks})
    for turn in turns:
        turn["content"].sort(key=lambda block: block["type"] != "tool_result")  # results have to come first
    dropped += lost
    return system, turns


def with_usable_call_ids(turns: list[Json], dropped: list[str]) -> list[Json]:
    """Anthropic refuses an id that is used twice, and some servers number each answer's calls from the start again.

    An id that carries another provider's signature can be thousands of characters long, so it is shortened.
    """
    uses: Counter[str] = Counter()

    def renamed(block: Json) -> Json:
        field = _ID_FIELDS.get(str(block.get("type")))
        if field is None:
            return block
        given = str(block.get(field))
        short = fit(given) if given.startswith(PACKED) and unpack(given).is_signed else given
        uses[short] += field == "id"
        usable = f"{short}_{uses[short]}" if uses[short] > 1 else short
        return block if usable == given else block | {field: usable}

    changed = [
        turn | {"content": list(map(renamed, turn["content"]))} if type(turn.get("content")) is list else turn
        for turn in turns
    ]
    if changed != turns:
        dropped.append("messages.tool_use_id")
    return changed


def _blocks_of(message: Json) -> list[Json]:
    if message["role"] == "function" or message.get("function_call"):
        raise unsupported("`functions`: use `tools`")
    content = message.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if message.get("refusal"):
        parts = [*parts, {"type": "refusal", "refusal": message["refusal"]}]
    # Anthropic refuses a block that holds only white space.
    blocks = [block for block in map(_block_of, parts) if block["type"] != "text" or block["text"].strip()]
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": fit(str(message.get("tool_call_id"))), "content": blocks}]
    return [*_thinking_of(message), *blocks, *map(_tool_use, message.get("tool_calls") or ())]


def _thinking_of(message: Json) -> list[Json]:
    blocks = message.get("thinking_blocks")
    if type(blocks) is not list:
        return []
    return [block for block in blocks if type(block) is dict and block.get("type") in THINKING]


def _block_of(part: Json) -> Json:
    kind, value = part["type"], part.get(part["type"])
    block: Json
    if kind in ("text", "refusal"):
        block = {"type": "text", "text": str(value)}
    elif kind == "image_url":
        block = {"type": "image", "source": _image_source(value.get("url") if isinstance(value, dict) else value)}
    elif kind == "file" and isinstance(value, dict):
        block = {"type": "document", "source": _document_source(value.get("file_data"))}
    else:
        raise unsupported("this type of content part")
    return block | {"cache_control": part["cache_control"]} if part.get("cache_control") else block


def _source(url: Any) -> Json:
    if not isinstance(url, str):
        raise unsupported("an image or a file without its data or address")
    if inline := _DATA_URL.match(url):
        return {"type": "base64", "media_type": inline[1], "data": url[inline.end() :]}
    return {"type": "url", "url": url}


def _image_source(url: Any) -> Json:
    source = _source(url)
    if "media_type" in source:
        source["media_type"] = source["media_type"].lower().replace("/jpg", "/jpeg")
        if source["media_type"] not in _IMAGE_TYPES:
            raise unsupported("images other than JPEG, PNG, GIF and WebP")
    return source


def _document_source(data: Any) -> Json:
    source = _source(data)
    if source["type"] == "url" and not data.startswith(("http://", "https://")):  # OpenAI takes bare base64 too
        return {"type": "base64", "media_type": "application/pdf", "data": data}
    if not source.get("media_type", "").startswith("text/"):
        return source
    try:
        return {"type": "text", "media_type": "text/plain", "data": base64.b64decode(source["data"]).decode()}
    except (binascii.Error, ValueError):
        raise unsupported("a text file that is not UTF-8 in base64") from None


def _tool_use(call: Json) -> Json:
    if call.get("type", "function") != "function":
        raise unsupported("calls of tools other than functions")
    given = arguments_object(call["function"].get("arguments") or {})
    return {"type": "tool_use", "id": fit(str(call.get("id"))), "name": call["function"]["name"], "input": given}
