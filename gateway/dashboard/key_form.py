"""A key's rules as the fields of a form, and back. Those without a field of their own share a box of YAML."""

from typing import Any

import yaml

from gateway.config.rules import names_in
from gateway.config.schema import Rules
from gateway.core.jsonio import Json, loads_or_none
from gateway.core.periods import PERIODS
from gateway.keys.editor import COMMAND_ONLY_RULES
from gateway.keys.rules import Nodes, nodes_of_json, nodes_of_yaml, refusal

# By name, with the text in each. As in a posted form, one that is empty or unticked is left out.
Fields = dict[str, str]

EDITABLE = {*Rules.__struct_fields__, "team"} - {"name", *COMMAND_ONLY_RULES}
_QUOTA = (*(f"budget.{period}" for period in PERIODS), "requests_per_minute", "tokens_per_minute", "max_concurrency")
_LIMITS = (*_QUOTA, *(f"per_user.{name}" for name in _QUOTA))
# Each is named by its path in the rules.
_PLAIN = ("team", "expires", "priority", "private_only", "enabled", *_LIMITS)
_PLACEHOLDERS = {"expires": "never"} | dict.fromkeys(_LIMITS, "none")  # typing one is the same as typing nothing
_MODEL = "allow:"  # and its name, for a box to tick
_TICKED = "models"  # a name on each line. They are one field, since merging two people's ticks could leave none
_PATTERNS, _BOX = "allow", "rules"


def fields_of(rules: Json) -> Fields:
    fields = {}
    for name in _PLAIN:
        value: Any = rules
        for step in name.split("."):
            value = (value or {}).get(step)
        if value is not None:
            fields[name] = value if isinstance(value, str) else str(value).lower().removesuffix(".0")
    if rules.get("allow"):
        fields[_TICKED] = "\n".join(rules["allow"])
    shown = {name.partition(".")[0] for name in _PLAIN} | {"allow"}
    if boxed := {rule: value for rule, value in rules.items() if rule in EDITABLE - shown}:
        fields[_BOX] = as_yaml(boxed)
    return fields


def typed_in(form: dict[str, str]) -> Fields:
    fields = {name: form.get(name, "").replace("\r\n", "\n").strip() for name in (*_PLAIN, _PATTERNS, _BOX)}
    fields[_TICKED] = "\n".join(name.removeprefix(_MODEL) for name in form if name.startswith(_MODEL))
    return {name: text for name, text in fields.items() if text and text.lower() != _PLACEHOLDERS.get(name)}


def ticked_models(fields: Fields) -> list[str]:
    return fields.get(_TICKED, "").splitlines()


def nodes_of(fields: Fields) -> Nodes:
    rules: Json = {}
    for name in filter(fields.__contains__, _PLAIN):
        *path, last = name.split(".")
        section = rules
        for step in path:
            section = section.setdefault(step, {})
        section[last] = fields[name]
    if models := [*ticked_models(fields), *names_in(fields.get(_PATTERNS, ""))]:
        rules["allow"] = list(dict.fromkeys(models))
    boxed = nodes_of_yaml(fields.get(_BOX, ""))
    if twice := sorted(boxed.keys() & rules.keys()):
        raise refusal(f"{', '.join(twice)}: is given twice, in its field and under the other rules")
    return nodes_of_json(rules) | boxed


def with_edits(present: Fields, form: dict[str, str]) -> tuple[Fields, list[str]]:
    """The key as it is now, with only what the form's author changed. Also names the fields that both changed."""
    typed, loaded = typed_in(form), loads_or_none(form.get("loaded", "{}"))
    loaded = loaded if isinstance(loaded, dict) else {}
    edited = [name for name in loaded | typed if typed.get(name) != loaded.get(name)]
    merged = present | {name: typed.get(name, "") for name in edited}
    clashes = [name for name in edited if present.get(name) not in (loaded.get(name), typed.get(name))]
    return {name: text for name, text in merged.items() if text}, clashes


def as_yaml(rules: Json) -> str:
    """One rule a line."""
    lines = (
        yaml.safe_dump({rule: value}, default_flow_style=True, allow_unicode=True, width=2**20).strip()[1:-1]
        for rule, value in rules.items()
    )
    return "\n".join(lines)
