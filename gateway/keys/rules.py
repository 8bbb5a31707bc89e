"""The rules that someone gives a managed key. They go through the file's reader, as YAML nodes."""

from pathlib import Path

import msgspec
import yaml

from gateway.audit.reading.times import time_after
from gateway.config.load import size_problem
from gateway.config.reader import INVALID, Reader
from gateway.config.rules import problems_of_rules
from gateway.config.schema import Config, Key
from gateway.core.errors import ApiError
from gateway.core.jsonio import Json

Nodes = dict[str, yaml.Node]

SECRET_SETTINGS = ("key", "key_sha256")
_RULES = tuple(name for name in Key.__struct_fields__ if name not in ("name", *SECRET_SETTINGS))
_BLANK = Key(name="blank")


def nodes_of_json(values: Json) -> Nodes:
    return {name: yaml.representer.SafeRepresenter().represent_data(value) for name, value in values.items()}


def node_of_yaml(text: str, subject: str) -> yaml.Node | None:
    """None for no text."""
    try:
        if found := size_problem(yaml.parse(text, yaml.SafeLoader)):
            raise refusal(f"{subject}: {found[1]}")
        node: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        hint = "; a pattern that starts with * needs quotes" if "*" in text else ""
        problem = getattr(error, "problem", None) or "it cannot be read"
        raise refusal(f"{subject} is not valid YAML: {problem}{hint}") from None
    return node


def nodes_of_yaml(text: str) -> Nodes:
    """From lines of `RULE: VALUE`."""
    node, reader = node_of_yaml(text, "The text of the rules"), Reader(Path(), expands=False)
    entries = reader.entries(node, ("rules",)) if node else {}
    _raise_problems(reader)
    return entries or {}


def read_rules(nodes: Nodes, config: Config) -> Json:
    """The rules in the form in which they are stored."""
    for name in nodes.keys() - _RULES:
        if name in Key.__struct_fields__:
            raise refusal(f"{name}: cannot be set; a key keeps its name, and the gateway makes its secret")
    if isinstance(expires := nodes.get("expires"), yaml.ScalarNode) and (end := time_after(expires.value)):
        nodes = nodes | {"expires": _text(end)}
    reader = Reader(Path(), expands=False)
    entries = [(_text(name), node) for name, node in (nodes | {"name": _text(_BLANK.name)}).items()]
    key = reader.read(yaml.MappingNode("tag:yaml.org,2002:map", entries), Key, ())
    if key is not INVALID:
        for where, problem in problems_of_rules(key, config):
            reader.report(where, problem)
    _raise_problems(reader)
    return stated_rules(key)


def stated_rules(key: Key) -> Json:
    """Those that differ from their defaults. No secret is among them."""
    given = {name: getattr(key, name) for name in _RULES if getattr(key, name) != getattr(_BLANK, name)}
    return _without_nulls(msgspec.json.decode(msgspec.json.encode(given)))


def require_rule(name: str) -> None:
    if name not in _RULES:
        raise refusal(f"{name}: is not a rule; choose from {', '.join(_RULES)}")


def refusal(message: str) -> ApiError:
    return ApiError(400, message, "invalid_key_rules")


def _text(value: str) -> yaml.Node:
    return yaml.ScalarNode("tag:yaml.org,2002:str", value)


def _without_nulls(values: Json) -> Json:
    given = {name: value for name, value in values.items() if value is not None}
    return {name: _without_nulls(value) if isinstance(value, dict) else value for name, value in given.items()}


def _raise_problems(reader: Reader) -> None:
    if reader.problems:
        raise refusal("\n".join(dict.fromkeys(problem for _, problem in reader.problems)))
