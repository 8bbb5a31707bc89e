"""Builds the schema's structs from YAML nodes, noting every problem with its line.

Working on nodes keeps a text setting as it was typed: `key: 0123` and `name: 3.10` are not numbers here.
Messages never quote a value, because it could be a secret.
"""

import difflib
import functools
import json
import os
import re
import stat
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec
import yaml

from gateway.config.database import Database, parse_database
from gateway.config.schema import (
    Audit,
    Budget,
    Catalogue,
    Count,
    Guard,
    McpServer,
    Model,
    Price,
    Quota,
    Receiver,
    Upstream,
    Where,
)
from gateway.core.jsonio import dumps

INVALID: Any = object()
_NULL, _MERGE, _STRING, _DATE = (f"tag:yaml.org,2002:{name}" for name in ("null", "merge", "str", "timestamp"))
_VARIABLE = re.compile(r"\$(\$?)\{(?:([A-Za-z_]\w*)(?::-([^}]*))?\}|file:([^}]+)\})?")
_DIGITS = re.compile(r"[0-9]{1,12}|[0-9]{1,3}(_[0-9]{3}){1,3}")
_MAX_DEPTH = 40
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DESCRIPTIONS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    Path: "a path",
    Database: "a path or a URL",
}
# Left empty, each of these could mean all or none.
_NEVER_EMPTY = ("keys", "allow", "upstreams")
_NEVER_EMPTY_IN: dict[type, tuple[str, ...]] = {Receiver: ("events",), Guard: ("keys", "teams")}
# Left blank, each of these would lift a rule that someone began to write. `null` says outright that there is none.
_RULES_IN: dict[type, Collection[str]] = {
    Upstream: ("enabled", "deny", "private", "max_concurrency", "drop_params"),
    Audit: ("bodies", "keep_days", "keep_bodies_days", "seal_key"),
    Receiver: ("secret",),
    Guard: ("detect", "pattern"),
    Price: ("input", "output"),  # what is free counts against no budget
    McpServer: ("deny", "private"),
}
_MAX_FILE_BYTES = 2**20


class ModelSettings(NamedTuple):
    """Which settings a model takes, which depends on its upstream's type."""

    # From the type's name and whether there is `launch`: the class, and what to say of a launch setting that it lacks.
    class_of: Callable[[str | None, bool], tuple[type[Model], str | None]]
    is_launch_setting: Callable[[str], bool]


_COMMON_SETTINGS = ModelSettings(lambda type_name, has_launch: (Model, None), lambda name: False)


class Reader:
    def __init__(
        self,
        folder: Path,
        *,
        expands: bool = True,
        skipped: Mapping[type, Collection[str]] | None = None,
        models: ModelSettings = _COMMON_SETTINGS,
    ) -> None:
        """Without `expands`, `${…}` is plain text. `skipped` names each section's settings that are left unread."""
        self.folder = folder
        self._expands = expands
        self._skipped = skipped or {}
        self._models = models
        self.problems: list[tuple[int, str]] = []
        self._lines: dict[Where, int] = {}
        # Aliases make far more paths than nodes. `size_problem` has refused any cycle.
        self._source_entries: dict[yaml.Node, dict[str, yaml.Node]] = {}

    def report(self, where: Where, problem: str) -> None:
        """Note a problem at the line of `where`, or of the nearest setting around it."""
        known = where
        while known and known not in self._lines:
            known = known[:-1]
        name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in where).lstrip(".")
        self.problems.append((self._lines.get(known, 1), f"{name}: {problem}" if name else problem))

    def read(self, node: yaml.Node, kind: Any, where: Where) -> Any:
        self._note_line(node, where)
        if len(where) > _MAX_DEPTH:
            return self._refuse(where[:4], "is nested too deeply")
        origin, arguments = _unpack(kind)
        if origin in (Union, types.UnionType):
            return None if node.tag == _NULL else self.read(node, arguments[0], where)
        if kind is Any:
            return self._read_json(node, where)
        if origin is tuple:
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            values = [self.read(item, arguments[0], (*where, position)) for position, item in enumerate(items)]
            return INVALID if any(value is INVALID for value in values) else tuple(values)
        if origin is dict:
            return self._read_mapping(node, arguments[0], arguments[1], where)
        if origin is None and issubclass(kind, msgspec.Struct):
            entries = self.entries(node, where)
            return INVALID if entries is None else self._read_struct(entries, kind, where)
        return self._read_scalar(node, kind, where)

    def entries(self, node: yaml.Node, where: Where) -> dict[str, yaml.Node] | None:
        """A mapping's values by key, with `<<` merged in."""
        if not isinstance(node, yaml.MappingNode):
            self.report(where, "must be a mapping of names to values")
            return None
        sources: list[yaml.Node] = []
        own: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if key.tag == _MERGE and len(where) < _MAX_DEPTH:
                sources += value.value if isinstance(value, yaml.SequenceNode) else [value]
            elif not isinstance(key, yaml.ScalarNode):
                self.report(where, "has a key that is not plain text")
            else:
                self._lines[(*where, key.value)] = _line_of(key)
                if key.value in own:
                    self.report((*where, key.value), "is given twice")
                own[key.value] = value
        merged: dict[str, yaml.Node] = {}
        for source in reversed(dict.fromkeys(sources)):  # the first one wins
            merged |= self._entries_of_source(source, (*where, "<<"))
        return merged | own

    def _entries_of_source(self, source: yaml.Node, where: Where) -> dict[str, yaml.Node]:
        if source not in self._source_entries:
            self._source_entries[source] = self.entries(source, where) or {}
        return self._source_entries[source]

    def _note_line(self, node: yaml.Node, where: Where) -> None:
        self._lines.setdefault(where, _line_of(node))

    def _refuse(self, where: Where, problem: str) -> Any:
        self.report(where, problem)
        return INVALID

    def _read_struct(self, entries: dict[str, yaml.Node], kind: type[msgspec.Struct], where: Where) -> Any:
        fields = _fields(kind)
        never_empty = _NEVER_EMPTY_IN.get(kind, _NEVER_EMPTY)
        values: dict[str, Any] = {}
        # An upstream's other settings decide which ones its models take, and `managed_keys` what no `keys` means.
        for name, child in sorted(entries.items(), key=lambda entry: entry[0] in ("models", "keys")):
            is_empty = child.tag == _NULL or child.value == []
            if name not in fields:
                self.report((*where, name), f"is not a setting{suggest(name, fields)}")
            elif name in self._skipped.get(kind, ()) or (name == "keys" and is_empty and _stores_keys(values)):
                continue
            elif name in never_empty and is_empty:
                problem = "must not be empty, since that could mean all or none: fill it or remove it"
                values[name] = self._refuse((*where, name), problem)
            elif _is_blank(child) and (issubclass(kind, Quota | Budget) or name in _RULES_IN.get(kind, ())):
                values[name] = self._refuse((*where, name), "is blank, which would mean no rule: fill it or remove it")
            elif child.tag == _NULL:
                continue
            elif kind is Upstream and name == "models":
                values[name] = self._read_models(child, values, (*where, name))
            else:
                values[name] = self.read(child, fields[name].type, (*where, name))
        for name, field in fields.items():
            if field.required and name not in values:
                values[name] = self._refuse(where, f"'{name}' is missing")
        if any(value is INVALID and (fields[name].required or name in never_empty) for name, value in values.items()):
            return INVALID
        # Going on without a faulty optional value lets the checks across settings report their problems too.
        return kind(**{name: value for name, value in values.items() if value is not INVALID})

    def _read_models(self, node: yaml.Node, upstream: dict[str, Any], where: Where) -> Any:
        entries = self.entries(node, where)
        if entries is None:
            return INVALID
        kind, objection = self._models.class_of(upstream.get("type"), "launch" in upstream)
        models = {name: self._read_model(child, kind, objection, (*where, name)) for name, child in entries.items()}
        return {name: model for name, model in models.items() if model is not INVALID}

    def _read_model(self, node: yaml.Node, kind: type[Model], objection: str | None, where: Where) -> Any:
        self._note_line(node, where)
        if isinstance(node, yaml.ScalarNode):
            name = "" if node.tag == _NULL else self._read_scalar(node, str, where)
            return INVALID if name is INVALID else kind(name=name)
        entries = self.entries(node, where)
        if entries is None:
            return INVALID
        for setting in filter(self._models.is_launch_setting, entries.keys() - _fields(kind).keys()):
            if entries.pop(setting).tag != _NULL and objection:
                self.report((*where, setting), objection)
        return self._read_struct(entries, kind, where)

    def _read_mapping(self, node: yaml.Node, key_kind: Any, value_kind: Any, where: Where) -> Any:
        entries = self.entries(node, where)
        if entries is None:
            return INVALID
        values = {}
        for name, child in entries.items():
            if key_kind == Count and not _DIGITS.fullmatch(name):
                self.report((*where, name), "must be a number of tokens, such as 200000")
            elif key_kind not in (str, Count) and name not in get_args(key_kind):
                self.report((*where, name), f"is not a setting{suggest(name, get_args(key_kind))}")
            elif (value := self.read(child, value_kind, (*where, name))) is not INVALID:
                values[int(name) if key_kind == Count else name] = value
        return values

    def _read_scalar(self, node: yaml.Node, kind: Any, where: Where) -> Any:
        if not isinstance(node, yaml.ScalarNode) or node.tag == _NULL:
            return self._refuse(where, f"must be {_describe(kind)}")
        text = self._expand(node.value, where)
        if text is INVALID:
            return INVALID
        if kind is Database:
            try:
                database = parse_database(text)
            except ValueError as error:
                return self._refuse(where, str(error))
            return self.folder / os.path.expanduser(text) if isinstance(database, Path) else database
        if kind == Catalogue:
            if not text or _BOOLEANS.get(text.lower()):
                return self._refuse(where, "must be a provider, such as openai, or false")
            return "" if text.lower() in _BOOLEANS else text.lower()
        if kind is Path:
            return self.folder / os.path.expanduser(text) if text else self._refuse(where, "must be a path")
        try:
            return msgspec.convert(_BOOLEANS.get(text.lower()) if kind is bool else text, kind, strict=False)
        except msgspec.ValidationError:
            return self._refuse(where, f"must be {_describe(kind)}")

    def _read_json(self, node: yaml.Node, where: Where) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, str, Any, where)
        if isinstance(node, yaml.SequenceNode):
            items = self.read(node, tuple[Any, ...], where)
            return items if items is INVALID else list(items)
        assert isinstance(node, yaml.ScalarNode)
        text = self._expand(node.value, where)
        if text is INVALID or node.style or node.tag == _DATE:
            return text
        try:
            # Unquoted, `${TEMPERATURE:-0.2}` and `1e-3` are numbers, though YAML 1.1 takes them for text.
            if node.tag == _STRING:
                return msgspec.json.decode(text, type=int | float | bool)
            value = yaml.safe_load(text)
            dumps(value)
        except (msgspec.MsgspecError, yaml.YAMLError, TypeError, ValueError):
            return text
        return value

    def _expand(self, text: str, where: Where) -> Any:
        if not self._expands:
            return text
        problems = []

        def value_of(match: re.Match[str]) -> str:
            escaped, name, default, file = match.groups()
            if escaped:
                return match[0][1:]
            if file:
                path = self.folder / os.path.expanduser(file)
                try:
                    return _read_secret_file(path)
                except ValueError as error:
                    problems.append(f"the file {path} {error}")
                    return ""
            if name is None:  # left as text, a mistyped variable could become a key that anyone can guess
                problems.append(
                    "a variable is written ${NAME} or ${NAME:-default}, and a file ${file:PATH};"
                    " for the text ${ write $${"
                )
                return ""
            if default is None and name not in os.environ:
                problems.append(f"the environment variable {name} is not set")
            return os.environ.get(name) or default or ""

        expanded = _VARIABLE.sub(value_of, text)
        for problem in problems:
            self.report(where, problem)
        return INVALID if problems else expanded


def suggest(name: str, valid: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name.lower(), list(valid), n=1, cutoff=0.5)
    return f"; did you mean '{nearest[0]}'?" if nearest else f"; choose from {', '.join(valid)}"


def _is_blank(node: yaml.Node) -> bool:
    return not node.value and (node.tag == _NULL or isinstance(node, yaml.MappingNode))


def _line_of(node: yaml.Node) -> int:
    """A node that was made from JSON has no place in a text."""
    return int(node.start_mark.line) + 1 if node.start_mark else 1


@functools.cache
def _unpack(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


def _stores_keys(settings: dict[str, Any]) -> bool:
    return bool(settings.get("managed_keys") or settings.get("sso"))


@functools.cache
def _fields(kind: type[msgspec.Struct]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind)}


def _describe(kind: Any) -> str:
    origin, arguments = _unpack(kind)
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    if origin is not Annotated:
        return _DESCRIPTIONS.get(kind, "text")
    base, bounds = arguments
    if base is str:
        return "text, and not empty"
    lowest = f"above {bounds.gt}" if bounds.gt is not None else f"of at least {bounds.ge}"
    return f"{_describe(base)} {lowest}" + (f" and at most {bounds.le}" if bounds.le and bounds.le < 1e9 else "")


def _read_secret_file(path: Path) -> str:
    """For `${file:PATH}`: the text, without what editors add. Raises `ValueError` with the end of a sentence."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe could make a reload wait for ever
            raise ValueError("is not a regular file")
        if status.st_size > _MAX_FILE_BYTES:
            raise ValueError("is larger than 1 MB")
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data)).rstrip("\r\n")
    except FileNotFoundError:
        raise ValueError("does not exist") from None
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 or UTF-16 text") from None
    if not text:
        raise ValueError("is empty")
    return text
