"""A client's own Messages request, with only the model's name and the operator's settings applied."""

from typing import Any

from gateway.config.schema import Model, Upstream
from gateway.core.call import stops_of
from gateway.core.jsonio import Json
from gateway.upstreams.anthropic.request import conversation_of, with_usable_call_ids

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


def pass_through(sent: Json, model: Model, upstream: Upstream, dropped: list[str]) -> Json:
    body = sent.copy()
    for name, value in _in_own_terms(model.defaults).items():
        if sent.get(name) is None:
            body[name] = value
    for name, value in _in_own_terms(model.overrides).items():
        if sent.get(name) not in (None, value):
            dropped.append(name)
        body[name] = value
    for name in (_OWN_NAMES.get(name, name) for name in upstream.drop_params):
        body.pop(name, None)
        if sent.get(name) is not None:
            dropped.append(name)
    body["messages"] = with_usable_call_ids(_without_unsigned_thinking(sent["messages"], dropped), dropped)
    if model.initial_messages:
        system, turns = conversation_of(model.initial_messages, dropped)
        body["messages"] = [*turns, *body["messages"]]
        if system:
            body["system"] = _with_system(system, sent.get("system"))
    body["model"] = model.name
    return body


def loses_in_translation(sent: Json, dropped: list[str]) -> bool:
    """`dropped` is what the inner form lacks. Without its `cache_control`, a request only costs more."""
    return not (sent.keys() <= _TRANSLATED and all(name.endswith("cache_control") for name in dropped))


def _in_own_terms(settings: Json) -> Json:
    renamed = {_OWN_NAMES.get(name, name): value for name, value in settings.items()}
    return renamed | {"stop_sequences": stops_of(settings)} if "stop" in settings else renamed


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
