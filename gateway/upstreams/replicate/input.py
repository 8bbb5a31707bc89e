"""Replicate's model names, and a call put into the input that a model's schema takes."""

import re
from typing import Any, NamedTuple

from gateway.core.call import stops_of
from gateway.core.errors import unsupported
from gateway.core.fields import typed_at
from gateway.core.jsonio import Json
from gateway.core.normalise import is_count
from gateway.prompts.templates import BUILT_IN, load_template
from gateway.prompts.turns import Turn, split_system, turns_of
from gateway.upstreams.exchange import Exchange
from gateway.upstreams.parameters import Parameters, prompts_of

_SEGMENT = r"[A-Za-z0-9][\w.-]*"
_NAME = re.compile(
    rf"deployments/(?P<deployment>{_SEGMENT}/{_SEGMENT})"
    rf"|(?P<model>{_SEGMENT}/{_SEGMENT})(?::(?P<version>[0-9a-f]{{64}}))?",
    re.ASCII,
)
_FAMILIES = {
    "llama3": re.compile(r"llama[-_]?3(?![\db])"),
    "llama2": re.compile(r"llama[-_]?2(?![\db])|codellama"),
    "mistral": re.compile(r"mi[sx]tral"),
}
_LENGTH_INPUTS = ("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens", "max_length")
_OTHER_NAMES = {"seed": "random_seed", "repetition_penalty": "repeat_penalty", "min_tokens": "min_new_tokens"}
# These would replace the conversation, or turn the output into something other than text.
_NEVER_PASSED = frozenset(("prompt", "messages", "prompt_template", "tools", "tool_choice", "response_format"))


class Name(NamedTuple):
    """`owner/name`, `owner/name:version` or `deployments/owner/name`. Its parts are safe in a URL's path."""

    model: str | None
    version: str | None
    deployment: str | None

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        found = _NAME.fullmatch(text)
        return cls(**found.groupdict()) if found and ".." not in text else None

    @classmethod
    def released_by(cls, deployment: Json) -> "Name | None":
        release = typed_at(deployment, dict, "current_release") or {}
        return cls.parse(f"{release.get('model')}:{release.get('version')}") or cls.parse(str(release.get("model")))


class Schema(NamedTuple):
    family: str | None
    inputs: dict[str, Json]

    @classmethod
    def of(cls, model: str, version: Any = None) -> "Schema":
        """From a version's document, or else the inputs that nearly every language model takes."""
        family = family_of(model)
        inputs = inputs_of(version)
        if inputs is None:
            length = "max_new_tokens" if family in ("llama2", "mistral") else "max_tokens"
            inputs = {name: {} for name in ("prompt", "system_prompt", length, "temperature", "top_p")}
        return cls(family, inputs)


def family_of(model: str) -> str | None:
    """The built-in template that the name `owner/name` points to."""
    name = model.partition("/")[2].lower()
    return next((family for family, pattern in _FAMILIES.items() if pattern.search(name)), None)


def inputs_of(version: Any) -> dict[str, Json] | None:
    listed = typed_at(version, dict, "openapi_schema", "components", "schemas", "Input", "properties") or {}
    return {name: rules for name, rules in listed.items() if isinstance(rules, dict)} or None


class Input:
    """A prediction's `input`, with what is needed to read its output."""

    def __init__(self, exchange: Exchange, schema: Schema) -> None:
        if "prompt" not in schema.inputs:
            raise unsupported("this model, which has no `prompt` input")
        self._inputs = schema.inputs
        self._given = Parameters(exchange)
        self.fields: Json = {}
        self.template_stops: tuple[str, ...] = ()
        self._set_prompt(exchange, exchange.model.template or schema.family)
        self.token_limit = self._set_length()
        # A model removes the sequence that it stops at, and then the gateway could not say which it was.
        if not exchange.call.reports_stop:
            self._set_stops(stops_of(exchange.body))
        self._set_others()
        self._given.drop_rest()

    def _set_prompt(self, exchange: Exchange, template_name: str | None) -> None:
        if exchange.call.kind == "completion":
            prompts = prompts_of(exchange.body)
            if len(prompts) > 1:
                raise unsupported("several prompts in one request")
            self.fields["prompt"] = prompts[0]
        else:
            turns = turns_of(exchange.body["messages"], exchange.dropped)
            if template_name is None:
                self._set_transcript(turns)
                return
            template = load_template(template_name)
            self.fields["prompt"], self.template_stops = template.render(turns), template.stops
        # These families wrap the prompt in a template of their own, even where their schema does not say so.
        if template_name or "prompt_template" in self._inputs:
            self.fields["prompt_template"] = "{prompt}"

    def _set_transcript(self, turns: list[Turn]) -> None:
        system, rest = split_system(turns)
        if system and rest and "system_prompt" in self._inputs:
            self.fields["system_prompt"], turns = system, rest
        is_one_question = len(turns) == 1 and turns[0].role == "user"
        self.fields["prompt"] = turns[0].text if is_one_question else BUILT_IN["plain"].render(turns)

    def _set_length(self) -> float | None:
        own_name = next((name for name in _LENGTH_INPUTS if name in self._inputs), None)
        if own_name is None:
            return None
        name, length = self._given.take_length()
        if length is None and own_name not in ("max_tokens", "max_completion_tokens"):
            name, length = own_name, self._given.take(own_name)
        if length is not None:
            self._set(own_name, length, name)
        limit: Any = self.fields.get(own_name, self._inputs[own_name].get("default"))
        return limit if _is_number(limit) and limit > 0 else None

    def _set_stops(self, stops: list[str]) -> None:
        """Let the model stop by itself where it can, which saves paid tokens."""
        name = next((name for name in ("stop_sequences", "stop") if name in self._inputs), None)
        if name is None or not stops:
            return
        rules = self._inputs[name]
        own = rules.get("default")  # the model's end-of-turn markers, which must stay
        if rules.get("type") == "array":
            most = rules["maxItems"] if is_count(rules.get("maxItems")) else None
            self.fields[name] = [*stops, *(own if isinstance(own, list) else ())][:most]
        elif sendable := [stop for stop in stops if "," not in stop and stop == stop.strip()]:
            self.fields[name] = ",".join([*sendable, own] if own and isinstance(own, str) else sendable)

    def _set_others(self) -> None:
        for name, value in list(self._given.left.items()):
            own_name = name if name in self._inputs else _OTHER_NAMES.get(name, name)
            if own_name not in self._inputs or own_name in self.fields or own_name in (*_NEVER_PASSED, *_LENGTH_INPUTS):
                continue
            # Free text can name other weights or a file to fetch, so only the operator may give it.
            is_choice = not self._inputs[own_name].keys().isdisjoint(("enum", "allOf"))
            if isinstance(value, int | float) or is_choice or self._given.is_configured(name):
                self._set(own_name, self._given.take(name), name)

    def _set(self, own_name: str, value: Any, name: str) -> None:
        rules, fitted = self._inputs[own_name], value
        if _is_number(value):
            if _is_number(rules.get("minimum")):
                fitted = max(fitted, rules["minimum"])
            if _is_number(rules.get("maximum")):
                fitted = min(fitted, rules["maximum"])
            if rules.get("type") == "integer":
                fitted = int(fitted)
        if fitted != value:
            self._given.note_changed(name)
        self.fields[own_name] = fitted


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
