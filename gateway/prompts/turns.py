"""A conversation as roles and text, for models that take nothing else."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from gateway.core.errors import Fault, UpstreamError
from gateway.core.jsonio import Json, as_text

_WRITTEN_FIELDS = frozenset(("role", "content", "refusal", "tool_calls", "function_call", "tool_call_id"))


class Turn(NamedTuple):
    role: str
    text: str
    images: tuple[Json, ...] = ()


def turns_of(messages: list[Json], dropped: list[str]) -> list[Turn]:
    """Every message in order. Tool calls and their results are written out as text, the results as the user's."""
    said: list[tuple[str, list[str], list[Json]]] = []  # each turn's role, texts and images
    tool_names: dict[str, str] = {}
    lost: dict[str, None] = {}
    follows_result = False
    for message in messages:
        role = message["role"]
        texts, images = parts_of(message)
        for call in message.get("tool_calls") or ():
            function = call.get("function") or call.get("custom") or call
            tool_names[str(call.get("id"))] = _name_of(function)
            texts.append(_call_as_text(function))
        if message.get("function_call"):
            texts.append(_call_as_text(message["function_call"]))
        is_result = role in ("tool", "function")
        if is_result:
            name = message.get("name") or tool_names.get(message.get("tool_call_id") or "", "tool")
            role, texts = "user", [f"[Result of {name}]", *texts]
        for field, value in message.items():
            if value and field not in _WRITTEN_FIELDS and not (is_result and field == "name"):
                lost[f"messages.{field}"] = None
        if not (is_result and follows_result):
            said.append(("system" if role == "developer" else role, [], []))
        _, turn_texts, turn_images = said[-1]
        turn_texts += texts
        turn_images += images
        follows_result = is_result
    dropped += lost
    return [Turn(role, "\n".join(texts), tuple(images)) for role, texts, images in said]


def split_system(turns: list[Turn]) -> tuple[str, list[Turn]]:
    """The opening system text, and the turns after it."""
    count = next((place for place, turn in enumerate(turns) if turn.role != "system"), len(turns))
    return "\n\n".join(turn.text for turn in turns[:count]), turns[count:]


def labelled(turn: Turn) -> str:
    return f"{turn.role.capitalize()}: {turn.text}"


def transcript(turns: Iterable[Turn]) -> str:
    return "\n\n".join([*map(labelled, turns), "Assistant:"])


def parts_of(message: Json) -> tuple[list[str], list[Json]]:
    """A message's texts and its image parts."""
    content = message.get("content") or []
    texts, images = [], []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if part["type"] == "image_url":
            images.append(part)
        elif part["type"] in ("text", "refusal"):
            texts.append(as_text(part.get(part["type"])))
        else:
            raise UpstreamError(Fault.UNSUPPORTED, "cannot take this type of content part", part["type"][:64])
    if message.get("refusal"):
        texts.append(as_text(message["refusal"]))
    return texts, images


def _call_as_text(function: Any) -> str:
    given = function.get("arguments", function.get("input", function)) if isinstance(function, dict) else function
    return f"[Call to {_name_of(function)}]\n{as_text(given)}"


def _name_of(function: Any) -> str:
    return as_text(function.get("name") or "tool") if isinstance(function, dict) else "tool"
