"""Compaction by any model: it is asked for a summary, which the client then sends in place of the conversation."""

from gateway.core.errors import ApiError
from gateway.core.jsonio import Json

TRIGGER = "compaction_trigger"
INSTRUCTION = (
    "This conversation is about to be replaced by a summary, from which you will carry on. Write that summary now, "
    "and call no tool. Give what the user asked for and any limits they set, what has been done and found, and what "
    "is still to do. Keep the names, paths, figures and errors that the rest of the work needs."
)
# Tells the gateway's items from a provider's ciphertext. The summary is left readable, for guards and the log.
_HEADING = "Summary of the conversation so far:\n\n"


def summary_in(item: Json) -> str | None:
    """The text of a `compaction` item, if the gateway made it."""
    content = item.get("encrypted_content")
    return content if type(content) is str and content.startswith(_HEADING) else None


def compaction_item(token: str, reply: Json) -> Json:
    """The client discards its history on getting this, so anything less than a whole summary is an error."""
    choice = reply["choices"][0]
    summary = (choice["message"].get("content") or "").strip()
    if not summary or choice["finish_reason"] != "stop" or choice["message"].get("tool_calls"):
        message = f"The model gave no whole summary (its finish_reason was {choice['finish_reason']})"
        raise ApiError(502, message, "compaction_failed", outcome="failed")
    return {"id": f"cmp_{token}", "type": "compaction", "encrypted_content": _HEADING + summary}


def retained_messages(token: str, items: list[Json]) -> list[Json]:
    """What people wrote stays word for word, before the summary."""
    messages = [item for item in items if item.get("role") in ("user", "system", "developer") and "content" in item]
    return [
        {
            "id": message.get("id") or f"msg_{token}_{position}",
            "type": "message",
            "status": "completed",
            "role": message["role"],
            "content": [{"type": "input_text", "text": text}] if type(text := message["content"]) is str else text,
        }
        for position, message in enumerate(messages)
    ]
