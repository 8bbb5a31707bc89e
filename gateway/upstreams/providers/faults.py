"""What an error means, where its status alone would mislead. The words are matched whatever the upstream's type."""

import re
from itertools import islice
from typing import Any

from gateway.core.errors import Fault, UpstreamError, fault_of_status
from gateway.core.fields import value_at
from gateway.core.jsonio import Json, dumps
from gateway.upstreams.efforts import REFUSED_EFFORT

_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|maximum (context|prompt) length|(prompt|input) is too long"
    r"|tokens\) is too large|max_completion_tokens is too large|longer than the (maximum model|model\W+s context)"
    r"|exceeds? the (available |maximum |model\W+s )?context|exceeds the maximum (number of tokens|allowed length)"
    r"|greater than the context length|too large for model with \d+ maximum|reduce the length of the messages",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(
    r"does(n't| not) support (tool|function|image|vision|multimodal)|tool choice requires|tool_choice=.* requires"
    r"|(tool|function)[ _](calling|use|calls)\W* (is|are) not (supported|enabled)|is not a multimodal model"
    r"|is not supported (with|by|for) this model|no endpoints found that (support|can handle)"
    r"|image_url is only supported by|unknown variant .image_url|expected last role|with prefix mode on"
    r"|response_format type is unavailable|does not support (response format|this tool_choice)",
    re.IGNORECASE,
)
_UNKNOWN_MODEL = re.compile(
    r"is not a valid model id|model not exist|^invalid model\b|^(the )?model \S+ (not found|does not exist)"
    r"|^model not found|provided model identifier is invalid",
    re.IGNORECASE,
)
_UNKNOWN_MODEL_CODES = frozenset(("model_not_found", "model_decommissioned", "invalid_model", "DeploymentNotFound"))
# This one rests the whole upstream, so it must not match a client's words that an error quotes.
_BAD_KEY = re.compile(r"incorrect api key|please pass a valid api key|api key (not valid|expired)", re.IGNORECASE)
_NO_CREDIT_CODES = frozenset(("insufficient_quota", "credit_balance_exhausted", "billing_hard_limit_reached"))
_NO_CAPACITY_STATUS = 498
_NO_CAPACITY = re.compile("service tier capacity exceeded", re.IGNORECASE)
_VERDICT_CODES = frozenset(("content_filter", "content_filtered", "content_policy_violation", "moderation_blocked"))
_QUOTATION_MARGIN = 8  # characters beside a match that show it to be the request's words, and not the same by chance
_RETRY_DELAY = re.compile(r"retryDelay\W+(\d{1,5}(\.\d+)?)s")


def reclassify(error: UpstreamError, body: Any) -> None:
    """Correct the fault of an error that was classed by its status."""
    words, codes = error.detail or "", _codes(body)
    is_refusal = error.fault is Fault.BAD_REQUEST
    if codes & _VERDICT_CODES:
        error.is_verdict = True
        error.fault = Fault.BAD_REQUEST if error.fault is Fault.SERVER_ERROR else error.fault
    elif codes & _NO_CREDIT_CODES:
        error.fault, error.message = Fault.UNAUTHORIZED, f"has no credit left ({error.message})"
    elif is_refusal and _BAD_KEY.match(words):
        error.fault = Fault.UNAUTHORIZED
    elif error.status == _NO_CAPACITY_STATUS or (
        is_refusal and ("capacity_exceeded" in codes or _NO_CAPACITY.match(words))
    ):
        error.fault = Fault.UNAVAILABLE
    elif error.status == 413 and "rate_limit_exceeded" in codes:
        error.fault = Fault.UNSUPPORTED  # it is larger than a whole minute's allowance, so no wait would help
    elif (is_refusal or error.fault is Fault.SERVER_ERROR) and _OVERFLOW.search(str(body)):
        error.fault = Fault.CONTEXT
    elif is_refusal and (codes & _UNKNOWN_MODEL_CODES or _UNKNOWN_MODEL.search(words)):
        error.fault = Fault.NOT_FOUND
    elif (is_refusal or error.fault is Fault.NOT_FOUND) and _UNSUPPORTED.search(words):
        error.fault = Fault.UNSUPPORTED
    elif error.fault is Fault.SERVER_ERROR and REFUSED_EFFORT.search(words):
        error.fault, error.status = Fault.BAD_REQUEST, 400  # by a chat template, at a server that is healthy
    elif error.fault is Fault.RATE_LIMITED and not error.retry_after and (delay := _RETRY_DELAY.search(str(body))):
        error.retry_after = float(delay[1])


def discount_quotation(error: UpstreamError, body: Any, sent: Json) -> None:
    """A plain refusal stays one where the words that made it seem more are the request's own."""
    pattern = {Fault.CONTEXT: _OVERFLOW, Fault.UNSUPPORTED: _UNSUPPORTED}.get(error.fault)
    if pattern is None or fault_of_status(error.status or 0) is not Fault.BAD_REQUEST:
        return
    words, request = str(body), dumps(sent).decode()
    surroundings = [
        (words[max(start - _QUOTATION_MARGIN, 0) : end], words[start : end + _QUOTATION_MARGIN])
        for start, end in map(re.Match.span, islice(pattern.finditer(words), 10))
    ]
    if surroundings and all(before in request or after in request for before, after in surroundings):
        error.fault = Fault.BAD_REQUEST


def _codes(body: Any) -> set[str]:
    error = body[0] if isinstance(body, list) and body else body
    if type(value_at(error, "error")) is dict:
        error = error["error"]
    return {str(value_at(error, *path)) for path in (["code"], ["type"], ["metadata", "error_type"])}
