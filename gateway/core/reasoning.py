"""The ways in which upstreams mark a model's reasoning, and reasoning that a server has left in the answer's text."""

from collections.abc import Callable
from typing import Any

from gateway.core.fields import typed_at
from gateway.core.jsonio import Json

REASONING_FIELDS = ("reasoning_content", "reasoning")
RARER_FIELDS = frozenset(("reasoning_details", "reasoning_text", "thinking"))
_TAGS = ("<think>", "<thought>", "<reasoning>")
_MAX_HELD = 64  # characters, so that endless blank space is not held back


def thinking_of(parts: list[Json]) -> str:
    """The text of the parts of a message's content that are reasoning."""
    thoughts = (part for part in parts if part["type"] in ("thinking", "reasoning"))
    return "".join(_text(part.get(part["type"]) or part.get("text")) for part in thoughts)


def rarer_reasoning_of(message: Json) -> str:
    return next(filter(None, (_text(message.get(name)) for name in sorted(RARER_FIELDS))), "")


def signature_of(call: Json) -> str | None:
    """The signature of the thoughts behind a tool call, which its upstream must get back."""
    return typed_at(call, str, "extra_content", "google", "thought_signature") or None


def _text(value: Any) -> str:
    if type(value) is list:
        texts = (part.get("text") or part.get("summary") for part in value if type(part) is dict)
        return "".join(text for text in texts if type(text) is str)
    return value if type(value) is str else ""


class TaggedReasoning:
    """Moves what an answer starts with, between tags such as <think>, from its content to its reasoning.

    A tag that `is_mentioned` in the instructions is left alone, since the client may have asked for it.
    """

    def __init__(self, is_mentioned: Callable[[str], bool]) -> None:
        self._is_mentioned = is_mentioned
        self._held = ""  # what may yet turn out to be a tag
        self._closing_tag: str | None = None
        self._has_reasoned = False
        self.is_over = False

    def move(self, said: Json, is_last: bool) -> None:
        """Take a delta or a whole message, and change it in place."""
        text, self._held = self._held + (said.get("content") or ""), ""
        if not text:
            return
        is_last = is_last or bool(said.get("tool_calls"))
        thoughts = []
        while text and not self.is_over:
            if self._closing_tag:
                thought, text = self._read_thought(text, self._closing_tag, is_last)
                thoughts.append(thought)
            else:
                text = self._read_start(text, is_last)
        said["content"] = text
        if any(thoughts):
            said["reasoning_content"] = "".join((said.get("reasoning_content") or "", *thoughts))

    def _read_thought(self, text: str, closing_tag: str, is_last: bool) -> tuple[str, str]:
        thought, tag, rest = text.partition(closing_tag)
        if tag:
            self._closing_tag = None
        elif not is_last and (start := text.rfind("<")) >= 0 and closing_tag.startswith(text[start:]):
            thought, self._held = text[:start], text[start:]
        return thought, rest

    def _read_start(self, text: str, is_last: bool) -> str:
        start = text.lstrip()
        tag = next((tag for tag in _TAGS if start.startswith(tag)), None)
        if tag and (self._has_reasoned or not self._is_mentioned(tag)):
            self._closing_tag, self._has_reasoned = tag.replace("<", "</"), True
            return start.removeprefix(tag)
        if not tag and not is_last and len(text) < _MAX_HELD and any(each.startswith(start) for each in _TAGS):
            self._held = text
            return ""
        self.is_over = True
        return start if self._has_reasoned else text
