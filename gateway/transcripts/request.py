"""One request as people read it. Its messages are named as its kind would name them, such as a query and documents."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, count, repeat
from typing import Any

from gateway.audit.reading.requests import Detail
from gateway.core.jsonio import Json
from gateway.transcripts.messages import OPAQUE, Message, Part, indented, read_choices, read_message, with_resumptions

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
# The types that the dialects carry into the inner form.
_BLOCKS = (
    "text", "image", "document", "search_result", "thinking", "tool_use", "tool_result", "tool_reference", "compaction",
)  # fmt: skip
_ITEMS = (
    None, "", "message", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output",
    "reasoning", "item_reference", "agent_message", "compaction_trigger",
)  # fmt: skip
_ITEM_PARTS = (
    "input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image", "input_file",
    "input_audio",
)  # fmt: skip
_TOOLS = (None, "", "custom", "function", "namespace")
UNTRANSLATED = "Only an upstream that speaks the client's own API is sent these."

_WHY_MISSING = {
    "erased": "it was erased",
    "pruned": "it was pruned, as the retention settings ask",
    "lost": "the database lost its row while it ran",
    "not_kept": "`bodies: false` applied to it",
    "refused": "it was refused before its body was kept",
}
_ACTIONS = {"record": "noted it", "keep_private": "kept the request private", "block": "blocked the request"}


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
        return [_renamed(with_resumptions(choice, detail.attempts), "assistant", role) for choice in choices]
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
    return [Message(role, [Part("data", indented(detail.reply))])]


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


def untranslated(endpoint: str, sent: Any, messages: list[Any]) -> list[Message]:
    """What a Messages or Responses request holds that the log's `messages` do not, such as a server tool's trace."""
    if not isinstance(sent, dict):
        return []
    if endpoint.startswith("/v1/messages"):
        in_turns = [*_others(sent.get("system"), _BLOCKS, "system"), *_in_messages(sent)]
        found = [] if _is_as_sent(sent, messages) else in_turns
    elif endpoint.startswith("/v1/responses"):
        found = list(_in_input(sent))
    else:
        return []
    return [
        Message(str(part.get("type")), [Part("data", indented(part, OPAQUE))], name=where)
        for where, part in (*_others(sent.get("tools"), _TOOLS, "tools"), *found)
    ]


def unlisted_system(endpoint: str, sent: Any, messages: list[Any]) -> list[Message]:
    """A Messages request that was refused as malformed is stored untranslated, so its system text is no message."""
    if endpoint.startswith("/v1/messages") and _is_as_sent(sent, messages) and sent.get("system"):
        return [read_message({"role": "system", "content": sent["system"]})]
    return []


def _is_as_sent(sent: Any, messages: list[Any]) -> bool:
    return isinstance(sent, dict) and bool(messages) and sent.get("messages") == messages


def _in_messages(sent: Json) -> Iterator[tuple[str, Json]]:
    for where, message in _objects(sent.get("messages"), "messages"):
        for place, block in _objects(message.get("content"), f"{where}.content"):
            if block.get("type") not in _BLOCKS:
                yield place, block
            elif block["type"] in ("tool_result", "search_result"):
                yield from _others(block.get("content"), _BLOCKS, f"{place}.content")


def _in_input(sent: Json) -> Iterator[tuple[str, Json]]:
    for where, item in _objects(sent.get("input"), "input"):
        if item.get("type") not in _ITEMS:
            yield where, item
            continue
        for field in ("content", "output"):
            yield from _others(item.get(field), _ITEM_PARTS, f"{where}.{field}")


def _others(parts: Any, translated: tuple[str | None, ...], where: str) -> Iterator[tuple[str, Json]]:
    return ((place, part) for place, part in _objects(parts, where) if part.get("type") not in translated)


def _objects(items: Any, where: str) -> Iterator[tuple[str, Json]]:
    for position, item in enumerate(items if isinstance(items, list) else ()):
        if isinstance(item, dict):
            yield f"{where}[{position}]", item


def why_no_content(request: Json) -> str:
    # Rows from before the cause was recorded have none.
    cause = _WHY_MISSING.get(request["content_missing"], "it was not kept, or has been pruned or erased")
    return f"The log holds no content for this request: {cause}."


def masked_parts(request: Json) -> str:
    return " and ".join(f"the {part}" for part in ("request", "reply") if request[f"{part}_masked"])


def tools_called(detail: Detail) -> str:
    """Their names, which the log has even without content."""
    counts = Counter(call["name"] for call in detail.tool_calls)
    return ", ".join(name if count == 1 else f"{name} ({count:,} times)" for name, count in counts.items())


def what_was_found(finding: Json) -> str:
    action = _ACTIONS.get(finding["action"], finding["action"])
    return f"found {finding['detector']} and {action}"


def where_found(finding: Json) -> str:
    """Messages are counted from 1 for people, and from 0 in the views."""
    return "outside the messages" if finding["position"] is None else f"in message {finding['position'] + 1}"
