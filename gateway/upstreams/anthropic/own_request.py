"""A Messages client's own request goes as it came. It is fitted only once the model behind the name has refused it."""

import hashlib
import re

from gateway.core.errors import Repair
from gateway.core.fields import typed_at, value_at, with_field, without
from gateway.core.jsonio import Json
from gateway.upstreams.anthropic.models import Claude, budgeted_thinking, may_think
from gateway.upstreams.anthropic.schemas import fit_schema_of
from gateway.upstreams.efforts import EFFORTS, efforts_offered, nearest_effort

# Each repair, and the words that call for it. The first that would change the request is made.
_USER, _EFFORT, _THINKING, _SCHEMAS, _LOOSE = "own.user", "own.effort", "own.thinking", "own.schemas", "own.loose"
_COMPLAINTS = {
    _USER: re.compile("user_id"),
    _EFFORT: re.compile("does not support (the )?effort"),
    _THINKING: re.compile(r"(thinking\.type.{0,40}|adaptive thinking is )not supported"),
    _SCHEMAS: re.compile(r"tools\.\d+\.custom:|output_config\.format"),
    _LOOSE: re.compile(r"tools\.\d+\.custom:|strict tools|Schema is too complex"),
}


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
