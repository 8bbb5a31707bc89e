"""A request's messages and reply, named as its kind would name them: a query and documents, not a user's turns."""

from collections.abc import Iterator
from itertools import chain, count, repeat
from typing import Any

from gateway.audit.store import Detail
from gateway.core.jsonio import Json
from gateway.transcripts.messages import Message, Part, read_choices, read_message, with_joints
from gateway.transcripts.outline import outline

# By the endpoint: what stands for "user", and for "assistant".
_ROLES = {
    "/v1/audio/transcriptions": ("recording", "transcript"),
    "/v1/audio/translations": ("recording", "translation"),
    "/v1/audio/speech": ("text to speak", "speech"),
    "/v1/images/generations": ("prompt", "image"),
    "/infill": ("code", "filled in"),
    "/tokenize": ("text", "tokens"),
    "/detokenize": ("tokens", "text"),
}
_INFILL_FIELDS = {
    "input_prefix": "before the cursor",
    "prompt": "the cursor's line",
    "input_suffix": "after the cursor",
}
_QUOTED_CHARACTERS = 80
_USUAL_FIELDS = ("messages", "input", "prompt", "system", "instructions")
_OWN_FIELDS = {
    "/v1/rerank": ("query", "documents"),
    "/v1/audio/transcriptions": ("file", "prompt"),
    "/v1/audio/translations": ("file", "prompt"),
    "/infill": ("input_extra", *_INFILL_FIELDS),
    "/tokenize": ("content",),
}


def fields_in_messages(detail: Detail) -> tuple[str, ...]:
    """The fields of the request that its messages show."""
    return _OWN_FIELDS.get(detail.request["endpoint"], _USUAL_FIELDS) if detail.messages else ()


def read_messages(detail: Detail, sent: Any, start: int = 0, end: int | None = None) -> list[Message]:
    """Those from `start` up to `end`. `sent` is the parsed `request_json`."""
    named = list(zip(detail.messages, _roles(detail.request["endpoint"], sent), strict=False))[start:end]
    return [_renamed(read_message(stored["json"]), "user", role) for stored, role in named]


def read_replies(detail: Detail) -> list[Message]:
    """One for each choice. A reply of no known shape is shown field by field."""
    _, role = _ROLES.get(detail.request["endpoint"], ("user", "assistant"))
    if (choices := read_choices(detail.reply)) is not None:
        return [_renamed(with_joints(choice, detail.attempts), "assistant", role) for choice in choices]
    match detail.reply:
        case None:
            return []
        case {"object": "rerank", "results": list(results)}:
            documents = detail.messages[1:]
            lines = (_ranked(result, documents) for result in results)
            return [Message("ranking", [Part("data", "\n".join(lines))])]
        case {"object": "tokenization", "input_tokens": int(tokens)}:
            return [Message(role, [Part("text", f"{tokens:,}. The log keeps only their number.")])]
        case {"data": [{"object": "embedding"}, *_] as vectors}:
            return [Message("embeddings", [Part("text", f"{len(vectors):,}. The log does not keep the vectors.")])]
    return [Message(role, [Part("data", outline(detail.reply))])]


def _roles(endpoint: str, sent: Any) -> Iterator[str]:
    """For each position, without end."""
    if endpoint == "/v1/rerank":  # its reply counts the documents from 0
        return chain(["query"], (f"document {index}" for index in count()))
    role, _ = _ROLES.get(endpoint, ("user", "assistant"))
    return chain(_infill_roles(sent) if endpoint == "/infill" and isinstance(sent, dict) else (), repeat(role))


def _infill_roles(sent: Json) -> Iterator[str]:
    extras = sent.get("input_extra")
    for extra in extras if isinstance(extras, list) else ():
        if isinstance(extra, dict) and extra.get("text"):
            yield f"context from {extra.get('filename') or 'another file'}"
    yield from (role for field, role in _INFILL_FIELDS.items() if sent.get(field))


def _renamed(message: Message, usual_role: str, role: str) -> Message:
    return message._replace(role=role) if message.role == usual_role else message


def _ranked(result: Json, documents: list[Json]) -> str:
    index = result["index"]
    text = (documents[index]["text"] or "") if index < len(documents) else ""
    start = " ".join(text[:_QUOTED_CHARACTERS].split()) + ("…" if len(text) > _QUOTED_CHARACTERS else "")
    return f"{result['relevance_score']:<9.4g} document {index}: {start}"
