"""Fits each request to one upstream: by its provider's row, by what it refused before, and by what it refuses now."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from gateway.core.errors import Fault, Repair, UpstreamError
from gateway.core.jsonio import Json, dumps
from gateway.core.reasoning import REASONING_FIELDS
from gateway.upstreams.efforts import EFFORTS, REFUSED_EFFORT, efforts_offered
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.providers.changes import Change, Drop, Effort, LowerLimit, NoThinkingBeforeForcedCall, Rename
from gateway.upstreams.providers.message_changes import (
    CallIds,
    DeveloperAsSystem,
    DropFromMessages,
    Reasoning,
    ReasoningDetails,
    Signatures,
    StrictOrder,
    ToolNames,
    is_plain,
)
from gateway.upstreams.providers.table import BY_PREFIX_WITH_ECHO, UNKNOWN, Prefill, Provider, remove_flags

MAX_REPAIRS = 12  # of one request at one upstream
MAX_MODELS = 1000
MAX_CHANGES = 64  # that are remembered for one model

_FIXES = "fixes:"
_PREFILL = "prefill"

Changes = dict[str, Change]  # by subject, in the order that they are made


class Repairs:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        # Signatures come first, because they are read from the ids.
        signed = (Signatures(provider.reads_signatures), ReasoningDetails(provider.reads_reasoning_details))
        row = (*signed, CallIds(), *provider.changes)
        by_kind = {"chat": row, **provider.other_changes}
        self._known = {kind: {change.subject: change for change in changes} for kind, changes in by_kind.items()}
        self._learnt: dict[tuple[str, str], Changes] = {}

    def apply(self, exchange: Exchange) -> Prefill | None:
        """Change the body and name each change. Returns the way in which a continuation was asked for, if one was."""
        kind, body = exchange.call.kind, exchange.body
        changes = self._known.get(kind, {})
        if self._learnt or exchange.repairs:
            changes = changes | self._learnt.get((kind, exchange.model.name), {})
            changes |= {fix.change.subject: fix.change for fix in _fixes_of(exchange)}
        elif not changes or (self._provider is UNKNOWN and is_plain(body)):
            return None
        prefill = self._ask_for_prefill(exchange) if kind == "chat" else None
        for change in changes.values():
            exchange.dropped += change.apply(body)
        return prefill

    def find(self, exchange: Exchange, error: UpstreamError, refusal: Any) -> None:
        """Give `error` the repair for the refusal. An upstream that no harmless one would satisfy is passed over."""
        if error.fault not in (Fault.BAD_REQUEST, Fault.UNSUPPORTED) or len(exchange.repairs) >= MAX_REPAIRS:
            return
        if exchange.call.wants_prefill and asks_for_prefix(refusal):
            error.repair = Repair(_PREFILL, BY_PREFIX_WITH_ECHO)
            return
        if _NO_ENDPOINT.search(error.detail or "") and "require_parameters" in str(exchange.asked.get("provider")):
            return  # the client or the file wants every parameter honoured
        trial = exchange.body.copy()
        found: list[Fix] = []
        complaints = list(islice(fixes(refusal, exchange.body), MAX_CHANGES))
        try:
            for choices in complaints:
                if fix := next((fix for fix in choices if fix.change.apply(trial)), None):
                    found.append(fix)
        except UpstreamError:
            found = []
        if found:
            error.repair = Repair(f"{_FIXES}{found}", found)
        elif complaints:
            error.fault = Fault.UNSUPPORTED

    def remember(self, exchange: Exchange) -> None:
        """Keep the repairs of a request that the upstream has accepted, for the model's later requests."""
        lasting = {fix.change.subject: fix.change for fix in _fixes_of(exchange) if fix.is_lasting}
        if not lasting:
            return
        key = (exchange.call.kind, exchange.model.name)
        self._learnt[key] = dict(list((self._learnt.pop(key, {}) | lasting).items())[-MAX_CHANGES:])
        if len(self._learnt) > MAX_MODELS:
            del self._learnt[next(iter(self._learnt))]

    def _ask_for_prefill(self, exchange: Exchange) -> Prefill | None:
        prefill: Prefill | None = exchange.repairs.get(_PREFILL)
        if prefill and not exchange.is_prefill:
            exchange.dropped.remove("prefill")
        elif exchange.is_prefill:
            prefill = prefill or self._provider.prefill
        if prefill:
            prefill.ask(exchange.body)
        elif self._provider is not UNKNOWN and not (self._provider.prefill and self._provider.prefill.flags):
            exchange.dropped += remove_flags(exchange.body)
        return prefill


def _fixes_of(exchange: Exchange) -> list["Fix"]:
    return [fix for name, found in exchange.repairs.items() if name.startswith(_FIXES) for fix in found]


class Fix(NamedTuple):
    change: Change
    is_lasting: bool = True  # it does not depend on this request's values


def _patterns(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# These search the error's JSON, where a quote mark may have backslashes before it.
_NAME = r"[\w.\[\]]{1,100}"
_REFUSED_FIELD = _patterns(
    rf"property \W++({_NAME})\W+ is unsupported",
    rf"(?:unsupported|unknown) parameter:? \W*({_NAME})",
    r"unrecognized request arguments? supplied: (\w+(?:, \w+)*)",
    r"unknown (?:name|field) \W+(\w+)",
    r"(?:argument not supported(?: on this model)?:|does not support parameter) (\w+)",
    r"extra_forbidden\W+loc\W+([^\])]{1,200})",
    r"`(\w+)` is not supported with this model",
)
_REFUSED_VALUE = _patterns(r"unsupported value: '(\w+)'", r"`(reasoning_effort)` must be one of")
# Once `response_format` is required of an endpoint, so are these.
_NO_ENDPOINT = _patterns(r"no endpoints found that can handle the requested parameters")
_TUNING = (
    *("temperature", "top_p", "top_k", "min_p", "top_a", "seed", "reasoning_effort", "verbosity"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_REFUSED_NULL = _patterns(r"value is not a (?:string|struct|list)\W+null")
_HIGHEST_LIMIT = _patterns(
    r"supports at most (\d{1,9}) completion tokens",
    r"max_(?:completion_)?tokens\W+ must be less than or equal to \W(\d{1,9})",
    r"valid range of max_tokens is \[1, (\d{1,9})",
)
_LONGEST_ID = _patterns(r"(?:\.id|tool_call_id)\W+ string too long\. expected a string with maximum length (\d{2,3})")
_RULES: tuple[tuple[re.Pattern[str], Change], ...] = (
    (_patterns(r"missing a .?thought_signature"), Signatures(are_required=True)),
    (_patterns(r"must be a-z, A-Z, 0-9, with a length of 9"), CallIds(re.compile("[a-zA-Z0-9]{9}"))),
    (
        _patterns(
            r"\.name\W+ string (too long|does not match|should match|should have at most)",
            r"invalid function name",
            r"function name was .{1,300} but must be",
        ),
        ToolNames(),
    ),
    (_patterns(r"thinking mode does not support this tool_choice"), NoThinkingBeforeForcedCall()),
    (_patterns(r"invalid_request_message_order", r"unexpected role \W+\w+\W+ after role"), StrictOrder()),
    (
        _patterns(r"reasoning_content\W+ in the thinking mode must be passed back", r"missing \Wreasoning_content"),
        Reasoning("reasoning_content", is_required_with_tools=True),
    ),
    (_patterns(r"(reasoning|thinking) (input|content|chunks?) (is|are) not (enabled|supported)"), Reasoning(None)),
    (
        _patterns(r"(variant|tag|role|value)\W+developer\b", r"role\W+ does not support \W+developer"),
        DeveloperAsSystem(),
    ),
    (
        _patterns(r"max_tokens\W+ and \W*max_completion_tokens", r"max_tokens and max_completion_tokens"),
        Rename("max_tokens", "max_completion_tokens", only_beside_new=True),
    ),
)
_ASKS_FOR_PREFIX = _patterns(r"or assistant with prefix true")


def fixes(refusal: Any, sent: Json) -> Iterator[list[Fix]]:
    """For each complaint in an error's body, the changes that could answer it, the likeliest first."""
    text, request = dumps(refusal).decode(), dumps(sent).decode()

    def complaints(pattern: re.Pattern[str]) -> Iterator[str]:
        for match in pattern.finditer(text):
            # An error can quote the request, and one client's words must not change another's requests.
            if match[0] not in request:
                yield match[match.lastindex or 0]

    for pattern, change in _RULES:
        if any(complaints(pattern)):
            yield [Fix(change)]
    for length in complaints(_LONGEST_ID):
        yield [Fix(CallIds(re.compile(f".{{1,{length}}}")))]
    for highest in complaints(_HIGHEST_LIMIT):
        yield [Fix(LowerLimit(int(highest)), is_lasting=False)]
    if any(complaints(REFUSED_EFFORT)) and sent.get("reasoning_effort") in EFFORTS:
        offered = efforts_offered(text)
        yield [Fix(Effort(offered), is_lasting=bool(offered))]
    else:
        for field in complaints(_REFUSED_VALUE):
            yield [Fix(Drop(field), is_lasting=False)]
    if any(complaints(_NO_ENDPOINT)):
        yield from ([Fix(Drop(field), is_lasting=False)] for field in _TUNING if field in sent)
    if any(complaints(_REFUSED_NULL)):
        messages = sent.get("messages") or ()
        for field in {name for message in messages for name, value in message.items() if value is None} - {"content"}:
            yield [Fix(DropFromMessages(field))]
    for complaint in dict.fromkeys(complaints(_REFUSED_FIELD)):
        for place in complaint.split(", ") if re.fullmatch(r"[\w, ]+", complaint) else [complaint]:
            *outer, name = re.findall(r"\w+", place) or [""]
            if f'"{name}":' in request or f'"{_snake_case(name)}":' in request:
                yield [Fix(change) for change in _without_field(outer, name, text)]


def asks_for_prefix(refusal: Any) -> bool:
    """Whether the upstream would take a final assistant message that is marked with `prefix`."""
    return bool(_ASKS_FOR_PREFIX.search(str(refusal)))


def _snake_case(name: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _without_field(outer: list[str], name: str, text: str) -> list[Change]:
    """`outer` is the path to the field, as far as the error gives one, and `text` is the whole error."""
    field = _snake_case(name)
    is_by_schema = "extra_forbidden" in text
    in_request: list[Change] = [Drop(name), Drop(field)]
    in_messages: list[Change] = [DropFromMessages(name)]
    if field == "max_completion_tokens":
        in_request = [Rename(field, "max_tokens")]
    elif field == "max_tokens" and "max_completion_tokens" in text:
        in_request = [Rename(field, "max_completion_tokens")]
    elif field == "seed" and is_by_schema:
        in_request = [Rename(field, "random_seed")]
    elif field == "dimensions" and is_by_schema:
        in_request = [Rename(field, "output_dimension")]
    elif field in REASONING_FIELDS:
        # The provider's other way is tried first. If it refuses that too, the reasoning is left out.
        other = "content" if is_by_schema else "reasoning" if field != "reasoning" else None
        in_messages = [Reasoning(other)]
    if "messages" in outer:
        return in_messages
    if outer not in ([], ["body"]):
        return [Drop(step) for step in outer if step == "stream_options"]
    return in_messages + in_request if "messages" in text else in_request + in_messages
