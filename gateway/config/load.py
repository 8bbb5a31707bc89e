"""From a file's bytes to a checked `Config`."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import yaml
from msgspec.structs import replace

from gateway.config.outline import outline_problem
from gateway.config.reader import INVALID, Reader
from gateway.config.schema import BUILT_IN_TEMPLATES, Audit, Config, Key, Model, Upstream
from gateway.core.errors import UserError

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class ConfigError(UserError):
    def __init__(self, source: str, problems: list[tuple[int, str]]) -> None:
        super().__init__("\n".join(f"{source}, line {line}: {problem}" for line, problem in sorted(set(problems))))
        self.problems = problems


def load_config(path: Path, listen: str | None = None) -> tuple[Config, str]:
    """The file's configuration, with `listen` in place of its own if given, and the file's SHA-256."""
    data = _read(path)
    return parse_config(data, str(path), path.absolute().parent, listen), hashlib.sha256(data).hexdigest()


def parse_config(data: bytes, source: str, folder: Path, listen: str | None = None) -> Config:
    # These need the adapters, and so aiohttp, which the commands that only read the log can do without.
    from gateway.config.rules import problems_of
    from gateway.upstreams import adapter_class

    reader = Reader(folder)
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
    return replace(config, upstreams=tuple(adapter_class(each).with_defaults(each) for each in config.upstreams))


def load_audit(path: Path) -> Audit:
    """The `audit` section alone, and without `seal_key`, so that reading the log needs none of the file's secrets."""
    return _load_audit(path, skipped={"seal_key"})


def load_seal_key(path: Path) -> str | None:
    return _load_audit(path, skipped=set(Audit.__struct_fields__) - {"seal_key"}).seal_key


def _load_audit(path: Path, skipped: set[str]) -> Audit:
    folder = path.absolute().parent
    reader = Reader(folder, skipped={Audit: skipped})
    node = (reader.entries(_compose(_read(path), str(path)), ()) or {}).get("audit")
    audit = reader.read(node, Audit | None, ("audit",)) if node else None
    if reader.problems:
        raise ConfigError(str(path), reader.problems)
    return _anchored(audit or Audit(), folder)


def load_outline(path: Path) -> Config:
    """What managing keys needs, which is none of the file's secrets: the keys' rules, the teams, and some names."""
    folder = path.absolute().parent
    skipped: dict[type, set[str]] = {
        Config: set(Config.__struct_fields__) - {"node", "audit", "upstreams", "keys", "managed_keys", "teams"},
        Upstream: set(Upstream.__struct_fields__) - {"name", "type"},
        Key: {"key", "key_sha256"},
        Audit: {"seal_key"},
    }
    reader = Reader(folder, skipped=skipped)
    config: Config = reader.read(_compose(_read(path), str(path)), Config, ())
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


def _read(path: Path) -> bytes:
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
        if problem := outline_problem(yaml.parse(text, _Loader)):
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
