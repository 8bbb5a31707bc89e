"""A Messages client's own request goes as it came, with the file's settings. It is fitted only once it is refused."""

import hashlib
import re
from typing import Any

from gateway.config.schema import Upstream
from gateway.core.call import Original, stops_of
from gateway.core.errors import Repair
from gateway.core.fields import typed_at, value_at, with_field, without
from gateway.core.jsonio import Json
from gateway.upstreams.anthropic.models import Claude, budgeted_thinking, may_think
from gateway.upstreams.anthropic.schemas import fit_schema_of
from gateway.upstreams.anthropic.turns import conversation_of, with_usable_call_ids
from gateway.upstreams.efforts import EFFORTS, efforts_offered, nearest_effort
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.verbatim import with_settings

# The file may name a parameter as OpenAI does, since that is how it is written for every other type of upstream.
_OWN_NAMES = {"max_completion_tokens": "max_tokens", "stop": "stop_sequences"}
# What the gateway, or a server without Anthropic's keys, puts in place of a signature.
_NO_SIGNATURE = (None, "", "unsigned")
_BILLING_LINE = "x-anthropic-billing-header:"
_TRANSLATED = frozenset(
    (
        *("model", "messages", "system", "max_tokens", "stream", "stop_sequences", "temperature", "top_p", "top_k"),
        *("tools", "tool_choice", "thinking", "output_config", "metadata", "cache_control"),
    )
)
# Each repair, and the words that call for it. The first that would change the request is made.
_USER, _EFFORT, _THINKING, _SCHEMAS, _LOOSE = "own.user", "own.effort", "own.thinking", "own.schemas", "own.loose"
_COMPLAINTS = {
    _USER: re.compile("user_id"),
    _EFFORT: re.compile("does not support (the )?effort"),
    _THINKING: re.compile(r"(thinking\.type.{0,40}|adaptive thinking is )not supported"),
    _SCHEMAS: re.compile(r"tools\.\d+\.custom:|output_config\.format"),
    _LOOSE: re.compile(r"tools\.\d+\.custom:|strict tools|Schema is too complex"),
}


def verbatim_body(original: Original, exchange: Exchange, upstream: Upstream) -> Json:
    sent, model, dropped = original.body, exchange.model, exchange.dropped
    body = with_settings(original, exchange, upstream, _in_own_terms)
    body["messages"] = with_usable_call_ids(_without_unsigned_thinking(sent["messages"], dropped), dropped)
    if model.initial_messages:
        system, turns = conversation_of(model.initial_messages, dropped)
        body["messages"] = [*turns, *body["messages"]]
        if system:
            body["system"] = _with_system(system, sent.get("system"))
    return fitted(body, exchange.repairs, dropped) if exchange.repairs else body


def loses_in_translation(sent: Json, dropped: list[str]) -> bool:
    """`dropped` is what the inner form lacks. Without its `cache_control`, a request only costs more."""
    return not (sent.keys() <= _TRANSLATED and all(name.endswith("cache_control") for name in dropped))


def _in_own_terms(settings: Json) -> Json:
    renamed = {_OWN_NAMES.get(name, name): value for name, value in settings.items()}
    return renamed | {"stop_sequences": stops_of(settings)} if settings.get("stop") else renamed


def _without_unsigned_thinking(messages: list[Json], dropped: list[str]) -> list[Json]:
    """Another model's thinking, from the turns that a conversation spent elsewhere. Anthropic would refuse it."""
    kept = []
    for message in messages:
        content = message.get("content")
        if type(content) is list and any(map(_is_unsigned, content)):
            dropped.append("messages.thinking")
            if rest := [block for block in content if not _is_unsigned(block)]:
                kept.append(message | {"content": rest})
        else:
            kept.append(message)
    return kept


def _is_unsigned(block: Any) -> bool:
    return type(block) is dict and block.get("type") == "thinking" and block.get("signature") in _NO_SIGNATURE


def _with_system(operators: list[Json], own: str | list[Json] | None) -> list[Json]:
    blocks = [{"type": "text", "text": own}] if own and isinstance(own, str) else own if isinstance(own, list) else []
    # Anthropic finds Claude Code's billing line by its position, so that stays first.
    start = int(bool(blocks) and str(blocks[0].get("text")).startswith(_BILLING_LINE))
    return [*blocks[:start], *operators, *blocks[start:]]


def hashed_user(user: object) -> str:
    return hashlib.sha256(str(user).encode()).hexdigest()


def repair_of_own(words: str, sent: Json, made: Json) -> Repair | None:
    for name, complaint in _COMPLAINTS.items():
        repair = Repair(name, efforts_offered(words) if name == _EFFORT else True)
        if name not in made and complaint.search(words) and fitted(sent, dict([repair]), []) != sent:
            return repair
    return None


def fitted(body: Json, repairs: Json, dropped: list[str]) -> Json:
    if _USER in repairs and (user := value_at(body, "metadata", "user_id")):
        body = with_field(body, ("metadata", "user_id"), hashed_user(user))
        dropped.append("metadata.user_id")
    if _THINKING in repairs:
        body = _with_other_thinking(body, dropped)
    if _EFFORT in repairs and (effort := value_at(body, "output_config", "effort")) in EFFORTS:
        body = with_field(body, ("output_config", "effort"), nearest_effort(effort, repairs[_EFFORT]))
        dropped.append("output_config.effort")
    if _SCHEMAS in repairs and (schema := value_at(body, "output_config", "format", "schema")):
        body = with_field(
            body, ("output_config", "format", "schema"), fit_schema_of(schema, "output_config.format", dropped)
        )
    if (_SCHEMAS in repairs or _LOOSE in repairs) and body.get("tools"):
        body = body | {"tools": [_fitted_tool(tool, _LOOSE in repairs, dropped) for tool in body["tools"]]}
    return body


def _with_other_thinking(body: Json, dropped: list[str]) -> Json:
    kind = value_at(body, "thinking", "type")
    if kind not in ("adaptive", "enabled", "disabled", "between_tools"):
        return body
    dropped.append("thinking")
    model = Claude(body["model"])
    if kind == "adaptive":
        budgeted = may_think(body) and budgeted_thinking(value_at(body, "output_config", "effort"), body)
        return with_field(body, ("thinking",), body["thinking"] | budgeted if budgeted else None)
    if kind == "enabled":
        return body | {"thinking": model.adaptive_thinking}
    if model.thinking_off not in (None, kind):
        return body | {"thinking": {"type": model.thinking_off}}
    least = {"effort": "low"} | (typed_at(body, dict, "output_config") or {})
    return without(body, "thinking") | {"output_config": least}


def _fitted_tool(tool: Json, is_loose: bool, dropped: list[str]) -> Json:
    if not (tool.get("strict") and "input_schema" in tool):
        return tool
    if is_loose:
        dropped.append("tools.strict")
        return without(tool, "strict")
    return tool | {"input_schema": fit_schema_of(tool["input_schema"], "tools", dropped)}
