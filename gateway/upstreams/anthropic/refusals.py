"""What Anthropic's errors mean, and the repairs that answer some of them."""

import re

from gateway.core import tool_names
from gateway.core.errors import Fault, Repair, UpstreamError
from gateway.core.jsonio import Json
from gateway.upstreams.anthropic.own_request import repair_of_own
from gateway.upstreams.efforts import efforts_offered

STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}
# By status and by words anywhere in the body. Not all of its 400s are the client's fault.
_FAULTS = (
    (400, "prompt is too long|exceed context limit", Fault.CONTEXT),
    (400, "You have reached your specified|credit balance is too low", Fault.UNAUTHORIZED),
    (400, "does not support.{0,200}prefill|must end with a user message", Fault.UNSUPPORTED),
    (400, "tool_choice.{0,200}not supported", Fault.UNSUPPORTED),
    (400, r"output_config\.format|output_format|Schema is too complex", Fault.UNSUPPORTED),
    (413, "", Fault.UNSUPPORTED),
    (429, "enforced_spend_limit_reached", Fault.UNAUTHORIZED),
    (529, "", Fault.UNAVAILABLE),
)
_VERDICT = "blocked by content filtering"
_SAMPLING = ("temperature", "top_p", "top_k")
_NOT_TAKEN = re.compile("deprecated|not supported|not permitted|may only be", re.IGNORECASE)
_LENGTH_LIMIT = re.compile(r"max_tokens: \d+ > (\d+)")
_MISSING_THINKING = re.compile("Expected `?thinking`? or|must start with a thinking block")
_FOREIGN_THINKING = re.compile("bound to a different conversation|Invalid `?signature")
_NOT_ADAPTIVE = re.compile("adaptive thinking is not supported|does not support the effort parameter")
_TOOL_NAME = re.compile(r"\.name: String should")
_STRICT_SCHEMA = re.compile(r"tools\.\d+\.custom|strict|schema", re.IGNORECASE)
_NO_THINKING = ({"type": "disabled"}, {"type": "between_tools"})
# Repairs that the translation makes.
ALWAYS_THINKS, EFFORTS_OFFERED, LOOSE_TOOLS, HASHED_USER = "always_thinks", "efforts", "tools.strict", "user"
THINKS_IN_BUDGET = "thinks_in_budget"
# These hold for a model whatever the request, so they are remembered.
LASTING_REPAIRS = (*_SAMPLING, "max_tokens", ALWAYS_THINKS, THINKS_IN_BUDGET, EFFORTS_OFFERED, tool_names.CHANGE)


def classify(error: UpstreamError, body: object) -> UpstreamError:
    error.is_verdict = _VERDICT in (error.detail or "")
    for status, words, fault in _FAULTS:
        if error.status == status and re.search(words, str(body)):
            error.fault = fault
            break
    return error


def repair_for(error: UpstreamError, sent: Json, asked: Json, is_clients_own: bool, made: Json) -> Repair | None:
    """`made` are the repairs that `sent` has had."""
    words = (error.detail or "") if error.status == 400 else ""
    if "thinking" in sent and _MISSING_THINKING.search(words):  # the tool call under way is another model's
        return Repair("thinking")
    if repair := repair_of_own(words, sent, made) if is_clients_own else _repair_of_translation(words, sent, asked):
        return repair
    if not _NOT_TAKEN.search(words):
        return None
    removable = sent.keys() - asked.keys() if is_clients_own else sent
    return next((Repair(name) for name in (*_SAMPLING, "thinking") if name in removable and name in words), None)


def _repair_of_translation(words: str, sent: Json, asked: Json) -> Repair | None:
    if limit := _LENGTH_LIMIT.search(words):
        return Repair("max_tokens", int(limit[1]))
    if _FOREIGN_THINKING.search(words):
        return Repair("messages.thinking_blocks")
    if "user_id" in words:
        return Repair(HASHED_USER)
    if _TOOL_NAME.search(words):
        return Repair(tool_names.CHANGE)
    is_strict = any(tool.get("strict") for tool in sent.get("tools", ()))
    if is_strict and _STRICT_SCHEMA.search(words) and "output_config" not in words:
        return Repair(LOOSE_TOOLS)
    if asked.get("thinking") or asked.get("output_config"):
        return None  # the refusal may be of the client's own settings, which must teach nothing about the model
    if _NOT_ADAPTIVE.search(words):
        return Repair(THINKS_IN_BUDGET)
    if offered := efforts_offered(words):
        return Repair(EFFORTS_OFFERED, offered)
    return Repair(ALWAYS_THINKS) if sent.get("thinking") in _NO_THINKING and "thinking" in words else None


def apply_repairs(body: Json, repairs: Json, dropped: list[str]) -> None:
    for name in (*_SAMPLING, "thinking"):
        if name in repairs and body.pop(name, None) is not None:
            dropped.append(name)
    if (limit := repairs.get("max_tokens")) and body["max_tokens"] > limit:
        body["max_tokens"] = limit
        dropped.append("max_tokens")
    if "messages.thinking_blocks" in repairs:
        for turn in body["messages"]:
            turn["content"] = [block for block in turn["content"] if "thinking" not in block["type"]]
        dropped.append("messages.thinking_blocks")
