"""Which side of `routing.splits` a conversation is on. Every gateway comes to the same one, and stores nothing."""

from collections.abc import Mapping
from hashlib import sha256

from gateway.audit.record import Record
from gateway.core.call import Call, text_of
from gateway.core.jsonio import dumps

_KINDS = ("chat", "completion")  # another model's vectors or token counts would be of no use


def other_side(shares: Mapping[str, float], call: Call, record: Record) -> str | None:
    """None where the call stays on the model that it named."""
    if call.kind not in _KINDS:
        return None
    conversation = record.conversation_name or _opening_of(call)
    digest = sha256(dumps([call.model, record.key_name, record.end_user, conversation])).digest()
    point = int.from_bytes(digest[:6]) / 2**48 * 100
    # The named model has what the others leave, so raising a share moves no conversation back to it.
    for side, share in shares.items():
        if side != call.model and (point := point - share) < 0:
            return side
    return None


def _opening_of(call: Call) -> list[str]:
    """What the user said before the first answer. System texts change from turn to turn, as with the time of day."""
    texts: list[str] = []
    for message in call.operation.conversation(call.body):
        if type(message) is str or message["role"] == "user":
            texts.append(text_of(message))
        elif texts and message["role"] == "assistant":
            break
    return texts
