"""From a file's bytes to a checked `Config`."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml
from msgspec.structs import replace

from gateway.config.reader import INVALID, ModelSettings, Reader
from gateway.config.schema import BUILT_IN_TEMPLATES, Audit, Config, Key, McpServer, Model, Problems, Sso, Upstream
from gateway.core.errors import UserError

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MAX_DEPTH = 100
_MAX_REPEATED_VALUES = 5_000_000  # thousands of keys may share a long list


class ConfigError(UserError):
    def __init__(self, source: str, problems: list[tuple[int, str]]) -> None:
        super().__init__("\n".join(f"{source}, line {line}: {problem}" for line, problem in sorted(set(problems))))
        self.problems = problems


def read_config(
    data: bytes,
    source: str,
    folder: Path,
    listen: str | None,
    models: ModelSettings,
    problems_of: Callable[[Config], Problems],
) -> Config:
    """The whole file. gateway/server/configuration.py supplies what only other folders know."""
    reader = Reader(folder, models=models)
    config: Config = reader.read(_compose(data, source), Config, ())
    if config is not INVALID:
        config = replace(
            config,
            listen=listen or config.listen,
            audit=_anchored(config.audit, folder),
            upstreams=tuple(_with_model_names(upstream, folder) for upstream in config.upstreams),
        )
        # A setting that could not be read has been left out, and is not reported again as missing.
        faulty = {problem.partition(": ")[0].rpartition(".")[0] for _, problem in reader.problems}
        for where, problem in problems_of(config):
            if not (problem.startswith("needs") and len(where) > 1 and f"{where[0]}[{where[1]}]" in faulty):
                reader.report(where, problem)
    if reader.problems:
        raise ConfigError(source, reader.problems)
    return config


def load_audit(path: Path) -> Audit:
    """The `audit` section alone, and without `seal_key`, so that reading the log needs none of the file's secrets."""
    return _load_audit(path, skipped={"seal_key"})


def load_seal_key(path: Path) -> str | None:
    return _load_audit(path, skipped=set(Audit.__struct_fields__) - {"seal_key"}).seal_key


def _load_audit(path: Path, skipped: set[str]) -> Audit:
    folder = path.absolute().parent
    reader = Reader(folder, skipped={Audit: skipped})
    node = (reader.entries(_compose(read_file(path), str(path)), ()) or {}).get("audit")
    audit = reader.read(node, Audit | None, ("audit",)) if node else None
    if reader.problems:
        raise ConfigError(str(path), reader.problems)
    return _anchored(audit or Audit(), folder)


def load_key_settings(path: Path) -> Config:
    """What managing keys needs, which is none of the file's secrets: the keys' rules, the teams, and some names."""
    folder = path.absolute().parent
    skipped: dict[type, set[str]] = {
        Config: set(Config.__struct_fields__)
        - {"mcp_servers", "node", "audit", "upstreams", "keys", "managed_keys", "teams", "sso"},
        Upstream: set(Upstream.__struct_fields__) - {"name", "type"},
        McpServer: set(McpServer.__struct_fields__) - {"name"},
        Key: {"key", "key_sha256"},
        Audit: {"seal_key"},
        Sso: {"client_secret"},
    }
    reader = Reader(folder, skipped=skipped)
    config: Config = reader.read(_compose(read_file(path), str(path)), Config, ())
    if reader.problems:
        raise ConfigError(str(path), reader.problems)
    return replace(config, audit=_anchored(config.audit, folder))


def _anchored(audit: Audit, folder: Path) -> Audit:
    return replace(audit, database=folder / audit.database) if isinstance(audit.database, Path) else audit


def _with_model_names(upstream: Upstream, folder: Path) -> Upstream:
    def completed(name: str, model: Model) -> Model:
        template = model.template
        if template and template not in BUILT_IN_TEMPLATES:
            template = str(folder / os.path.expanduser(template))
        return replace(model, name=model.name or name, template=template)

    if launch := upstream.launch:
        upstream = replace(upstream, launch=replace(launch, directory=folder / launch.directory))
    return replace(upstream, models={name: completed(name, model) for name, model in upstream.models.items()})


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. `gateway init` writes a starter file.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None


def _decode(data: bytes, source: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(source, [(line, "this is not UTF-8 or UTF-16 text: save the file as UTF-8")]) from None


def _compose(data: bytes, source: str) -> yaml.Node:
    text = _decode(data, source)
    try:
        if problem := size_problem(yaml.parse(text, _Loader)):
            raise ConfigError(source, [problem])
        node: yaml.Node | None = yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(source, [_explain(error, text)]) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(source, [(line, "holds a control character, which YAML does not allow")]) from None
    if node is None:
        raise ConfigError(source, [(1, "the file is empty: it needs `upstreams`")])
    return node


def _explain(error: yaml.MarkedYAMLError, text: str) -> tuple[int, str]:
    """PyYAML's own message quotes the line, which could hold a secret."""
    lines = text.splitlines() or [""]
    number = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    line = lines[number]
    indent = line[: len(line) - len(line.lstrip())]
    if "\t" in indent:
        return number + 1, "is indented with a tab: YAML needs spaces"
    if line.startswith("```"):
        return number + 1, "is a Markdown code fence: delete it"
    # The parser stumbles only on the line after a colon that lacks its plain space.
    for near in (number, max(number - 1, 0)):
        if "\xa0" in lines[near]:
            return near + 1, "holds a no-break space: retype it as a plain space"
    hint = ""
    if "alias" in f"{error.context} {error.problem}":
        hint = "; a pattern that starts with * needs quotes"
    elif "escape" in (error.problem or ""):
        hint = "; text with a backslash needs 'single quotes'"
    elif "${" in line and "flow" in (error.context or ""):
        hint = "; inside [ ] or { }, ${NAME} needs quotes"
    return number + 1, f"is not valid YAML: {error.problem}{hint}"


def size_problem(events: Iterable[yaml.Event]) -> tuple[int, str] | None:
    """Bounds nesting and aliases before a file is built up, since a few lines can stand for billions of values.

    Returns the first problem, with its line.
    """
    values = repeated = 0
    sizes: dict[str | None, int] = {}  # by anchor
    unclosed: list[tuple[str | None, int]] = []  # each collection's anchor, and how many values came before it
    for event in events:
        problem = None
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values))
            if len(unclosed) > _MAX_DEPTH:
                problem = "is nested too deeply"
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 0)
            repeated += sizes.get(event.anchor, 0)
            if any(anchor == event.anchor for anchor, _ in unclosed):
                problem = "refers to itself"
            elif repeated > _MAX_REPEATED_VALUES:
                problem = f"aliases repeat more than {_MAX_REPEATED_VALUES:,} values"
        if problem:
            return (event.start_mark.line if event.start_mark else 0) + 1, problem
        values += 1
    return None
