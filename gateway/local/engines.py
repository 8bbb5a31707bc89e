"""What differs between the servers that the gateway can start: their command lines and their environments."""

import importlib.util
import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name
from typing import ClassVar

from gateway.config.schema import Launch, Model, Problems, Upstream
from gateway.local.gguf import read_metadata
from gateway.local.process import free_port
from gateway.local.settings import (
    GgufSettings,
    LaunchedSettings,
    LlamaCppSettings,
    TgiSettings,
    only_reranks,
    own_settings,
)

_POOLING_BY_LAST_TOKEN = 3
_TGI_WRAPPERS = Path(__file__).with_name("tgi_wrappers")
# Flags that take a secret, and how to give it instead.
_SECRET_FLAGS = {
    "--api-key": "set the upstream's `api_key`",
    "--hf-token": "set HF_TOKEN in `launch.env`",
    "-hft": "set HF_TOKEN in `launch.env`",
    "--ngrok-authtoken": "run the tunnel by itself",
}
_SHOWS_A_SECRET = "would show a secret to this machine's users: {}"


class Engine:
    adapter: ClassVar[str]  # speaks to the running server
    command: ClassVar[tuple[str, ...]]
    advice: ClassVar[str]  # for when the command is not there
    flags: ClassVar[dict[str, str]]  # by setting
    host_flag = "--host"
    key_variable = "API_KEY"
    # Where the key can fail to reach the server: a route that then answers without it.
    guarded_route: ClassVar[str | None] = None

    def argument_problems(self, model: Model) -> Problems:
        settings = {flag: name for name, flag in self.flags.items() if getattr(model, name) is not None}
        for position, argument in enumerate(_extra_arguments(model)):
            flag = argument.partition("=")[0]
            if flag in (self.host_flag, "--port", "--api-key", "--api-key-file"):
                yield ("args", position), "is chosen by the gateway"
            elif flag in ("--hf-token", "-hft"):
                yield ("args", position), _SHOWS_A_SECRET.format(_SECRET_FLAGS[flag])
            elif flag in settings:
                yield ("args", position), f"is already given by `{settings[flag]}`"

    def arguments(self, model: Model) -> list[str]:
        arguments = []
        for setting, flag in self.flags.items():
            value = getattr(model, setting)
            if value is not None and value is not False:
                arguments += [flag] if value is True else [flag, str(value)]
        return [*arguments, *_extra_arguments(model)]

    def arguments_from_file(self, model: Model) -> list[str]:
        """Defaults that depend on what the model's file holds. It may block, and `arguments` follow them."""
        return []

    def with_key(self, environment: dict[str, str], key: str) -> dict[str, str]:
        """The environment of a server that is to demand this key. No command line may show it."""
        return environment | {self.key_variable: key}

    def environment(self, port: int) -> dict[str, str]:
        """Defaults, which the gateway's environment and `launch.env` override."""
        return {}

    def missing(self) -> str | None:
        """What has to be installed before the default command can work."""
        return None


class LlamaCppEngine(Engine):
    adapter = "gateway.upstreams.llamacpp:LlamaCpp"
    command = ("llama-server",)
    advice = "install llama.cpp, or set `launch.command` to the path of its llama-server"
    flags: ClassVar = {
        "file": "--model",
        "context_size": "--ctx-size",
        "gpu_layers": "--n-gpu-layers",
        "threads": "--threads",
        "embeddings": "--embeddings",
        "reranking": "--reranking",
        "device": "--device",
    }
    key_variable = "LLAMA_API_KEY"

    def arguments_from_file(self, model: Model) -> list[str]:
        """An input to embed or rank must fit in one batch, which is otherwise 512 tokens whatever the context."""
        if not (isinstance(model, GgufSettings) and (model.embeddings or only_reranks(model)) and model.file):
            return []
        size = _context_in(self.arguments(model)) or _longest_unsplit_input(model.file)
        return ["--batch-size", str(size), "--ubatch-size", str(size)] if size else []


class TgiEngine(Engine):
    adapter = "gateway.upstreams.tgi.adapter:Tgi"
    command = ("text-generation-launcher",)
    advice = "install Text Generation Inference, or set `launch.command` to the path of its launcher"
    flags: ClassVar = {
        setting: f"--{setting.replace('_', '-')}" for setting in own_settings(TgiSettings) if setting != "args"
    }
    host_flag = "--hostname"
    guarded_route = "/tokenize"

    def with_key(self, environment: dict[str, str], key: str) -> dict[str, str]:
        """The launcher would copy API_KEY to its router's command line, so a wrapper gives it to the router alone."""
        path = os.pathsep.join((str(_TGI_WRAPPERS), environment.get("PATH", os.defpath)))
        kept = {name: value for name, value in environment.items() if name != "API_KEY"}
        return kept | {"PATH": path, "TGI_ROUTER_API_KEY": key}

    def environment(self, port: int) -> dict[str, str]:
        # With the launcher's fixed defaults, two models could not run side by side.
        return {
            "MASTER_PORT": str(free_port()),
            "PROMETHEUS_PORT": str(free_port()),
            "SHARD_UDS_PATH": os.path.join(tempfile.gettempdir(), f"text-generation-server-{port}"),
        }


class Gpt4AllEngine(Engine):
    adapter = "gateway.upstreams.gpt4all:Gpt4All"
    command = (sys.executable, "-P", "-m", "gateway.local.gpt4all_server")
    advice = "correct or remove `launch.command`"
    flags: ClassVar = {
        "file": "--model",
        "context_size": "--context-size",
        "gpu_layers": "--gpu-layers",
        "threads": "--threads",
        "device": "--device",
    }

    def missing(self) -> str | None:
        if importlib.util.find_spec("gpt4all") is None:
            return "the gpt4all package is not installed: run pip install 'llm-audit-gateway[gpt4all]'"
        return None


ENGINES: dict[str, Engine] = {"llamacpp": LlamaCppEngine(), "tgi": TgiEngine(), "gpt4all": Gpt4AllEngine()}


def launch_problems(config: Upstream) -> Problems:
    """What is wrong with the settings of an upstream whose servers the gateway starts."""
    engine = ENGINES.get(config.type)
    if engine is None:
        yield ("launch",), f"works only with the types {', '.join(ENGINES)}"
        return
    for setting in ("url", "headers"):
        if getattr(config, setting):
            yield (setting,), "cannot be used where the gateway starts the server itself"
    if config.allow is not None:
        yield ("allow",), "cannot add names here: only those in `models` can be started"
    if not config.models:
        yield (), "needs `models`"
    yield from _command_problems(config.launch or Launch())
    for name, model in config.models.items():
        assert isinstance(model, LaunchedSettings)
        for where, problem in (*model.problems(), *engine.argument_problems(model)):
            yield ("models", name, *where), problem
    yield from _shared_file_problems(config.models)
    for where, problem in resolve_name(engine.adapter).config_problems(config):
        if where:  # the rest is the missing `url`
            yield where, problem


def exposed_secrets(command: list[str]) -> list[str]:
    """A sentence for each flag whose secret `ps` shows."""
    flags = sorted({argument.partition("=")[0] for argument in command} & _SECRET_FLAGS.keys())
    return [f"`{flag}` {_SHOWS_A_SECRET.format(_SECRET_FLAGS[flag])}" for flag in flags]


def _command_problems(launch: Launch) -> Problems:
    if "\0" in "".join((*launch.command, *launch.env, *launch.env.values(), str(launch.directory))):
        yield ("launch",), "must not hold a NUL character"
    for name in launch.env:
        if not name or "=" in name:
            yield ("launch", "env", name), "is not the name of a variable"


def _shared_file_problems(models: dict[str, Model]) -> Problems:
    first_given: dict[object, str] = {}
    for name, model in models.items():
        if isinstance(model, GgufSettings) and model.file:
            for setting in ("download_url", "sha256", "md5"):
                value = getattr(model, setting)
                if value and first_given.setdefault((model.file, setting), value) != value:
                    yield ("models", name, setting), "differs from that of another model with the same `file`"


def _extra_arguments(model: Model) -> tuple[str, ...]:
    return model.args or () if isinstance(model, LlamaCppSettings | TgiSettings) else ()


def _context_in(arguments: list[str]) -> int | None:
    given = [value for flag, value in pairwise(arguments) if flag in ("-c", "--ctx-size")]
    return int(given[-1]) if given and given[-1].isdecimal() else None


def _longest_unsplit_input(file: Path) -> int | None:
    """The context that the model was trained for, unless the server can feed it an input in pieces."""
    try:
        metadata = read_metadata(file)
    except (OSError, ValueError):
        return None  # the server will say what is wrong
    architecture = metadata.get("general.architecture")
    is_causal = metadata.get(f"{architecture}.attention.causal", True)
    if is_causal and metadata.get(f"{architecture}.pooling_type") == _POOLING_BY_LAST_TOKEN:
        return None  # these have long contexts, and a batch of that size would take gigabytes
    length = metadata.get(f"{architecture}.context_length")
    return length if type(length) is int else None
