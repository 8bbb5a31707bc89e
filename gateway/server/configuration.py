"""Loads the whole file: `config` reads it, and is handed here what only the folders above it know."""

import hashlib
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from msgspec.structs import replace

from gateway.config.load import read_config, read_file
from gateway.config.reader import ModelSettings, suggest
from gateway.config.rules import Checks, problems_of
from gateway.config.schema import Config, Launch, Model, Problems, Upstream
from gateway.upstreams import TYPES, adapter_class, is_launched


def load_config(path: Path, listen: str | None = None) -> tuple[Config, str]:
    """The file's configuration, with `listen` in place of its own if given, and the file's SHA-256."""
    data = read_file(path)
    return parse_config(data, str(path), path.absolute().parent, listen), hashlib.sha256(data).hexdigest()


def parse_config(data: bytes, source: str, folder: Path, listen: str | None = None) -> Config:
    config = read_config(data, source, folder, listen, _MODELS, partial(problems_of, checks=_CHECKS))
    return replace(config, upstreams=tuple(adapter_class(each).with_defaults(each) for each in config.upstreams))


def _upstream_problems(upstream: Upstream) -> Problems:
    if upstream.credentials:
        yield from resolve_name("gateway.upstreams.clouds:credentials_problems")(upstream)
    if upstream.type in TYPES:
        adapter = adapter_class(upstream)
        yield from adapter.config_problems(upstream)
        if not adapter.has_two_apis(upstream):
            apis = {("models", name, "api"): model.api for name, model in upstream.models.items()}
            for where in (where for where, api in (apis | {("api",): upstream.api}).items() if api):
                yield where, "does not apply to this type of upstream. `type: openai` with a `url` takes it"
    else:
        yield ("type",), f"is not a type of upstream{suggest(upstream.type, TYPES)}"


def _model_class(type_name: str | None, has_launch: bool) -> tuple[type[Model], str | None]:
    if type_name not in TYPES:
        return Model, None  # the type is the mistake, and is reported
    if not is_launched(Upstream(name="", type=type_name, launch=Launch() if has_launch else None)):
        return Model, "has no effect unless the upstream has `launch`"
    classes = resolve_name("gateway.local.settings:MODEL_CLASSES")
    return classes.get(type_name, Model), "does not apply to this type of upstream"


# Modules are named, so that only a file which uses launching, Jinja or RE2 loads them.
_MODELS = ModelSettings(_model_class, lambda name: name in resolve_name("gateway.local.settings:LAUNCH_SETTINGS"))
_CHECKS = Checks(
    upstream=_upstream_problems,
    template=lambda path: resolve_name("gateway.prompts.templates:reload_template")(path),
    pattern=lambda pattern: resolve_name("gateway.guards.patterns:problem_with")(pattern),
)
