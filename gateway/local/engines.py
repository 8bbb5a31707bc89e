"""What differs between the servers that the gateway can start: their settings and their command lines."""

import importlib.util
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from typing import ClassVar
from urllib.parse import urlsplit

from gateway.config.reader import Where
from gateway.config.schema import LAUNCH_SETTINGS, Model
from gateway.local.process import free_port

Problems = Iterator[tuple[Where, str]]

_FILE_SETTINGS = ("file", "download_url", "sha256", "md5")


class Engine:
    adapter: ClassVar[str]  # speaks to the running server
    command: ClassVar[tuple[str, ...]]
    advice: ClassVar[str]  # for when the command is not there
    required: ClassVar[str]
    flags: ClassVar[dict[str, str]]  # by setting
    other_settings: ClassVar[tuple[str, ...]]
    host_flag = "--host"
    key_variable = "API_KEY"

    def problems(self, model: Model) -> Problems:
        if getattr(model, self.required) is None:
            yield (), f"needs `{self.required}`"
        for setting in LAUNCH_SETTINGS:
            value = getattr(model, setting)
            if value is not None and setting not in (*self.flags, *self.other_settings):
                yield (setting,), "does not apply to this type of upstream"
            elif "\0" in (f"{value}" if setting != "args" else "".join(value or ())):
                yield (setting,), "must not hold a NUL character"
        for setting, digits in (("sha256", 64), ("md5", 32)):
            if (value := getattr(model, setting)) and not re.fullmatch(f"[0-9a-fA-F]{{{digits}}}", value):
                yield (setting,), f"must be {digits} hexadecimal digits"
        if model.download_url and not _is_web_address(model.download_url):
            yield ("download_url",), "must be an http:// or https:// address"
        settings = {flag: name for name, flag in self.flags.items() if getattr(model, name) is not None}
        for position, argument in enumerate(model.args or ()):
            flag = argument.partition("=")[0]
            if flag in (self.host_flag, "--port", "--api-key", "--api-key-file"):
                yield ("args", position), "is chosen by the gateway"
            elif flag in ("--hf-token", "-hft"):
                yield ("args", position), "would show a secret to this machine's users: set HF_TOKEN in `launch.env`"
            elif flag in settings:
                yield ("args", position), f"is already given by `{settings[flag]}`"

    def arguments(self, model: Model) -> list[str]:
        arguments = []
        for setting, flag in self.flags.items():
            value = getattr(model, setting)
            if value is not None and value is not False:
                arguments += [flag] if value is True else [flag, str(value)]
        return [*arguments, *(model.args or ())]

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
    required = "file"
    flags: ClassVar = {
        "file": "--model",
        "context_size": "--ctx-size",
        "gpu_layers": "--n-gpu-layers",
        "threads": "--threads",
        "embeddings": "--embeddings",
        "device": "--device",
    }
    other_settings = (*_FILE_SETTINGS, "args")
    key_variable = "LLAMA_API_KEY"

    def arguments(self, model: Model) -> list[str]:
        batch = []
        if model.embeddings and model.context_size:
            # An input must fit in one batch, which is otherwise 512 tokens whatever the context.
            batch = ["--batch-size", str(model.context_size), "--ubatch-size", str(model.context_size)]
        return [*batch, *super().arguments(model)]


class TgiEngine(Engine):
    adapter = "gateway.upstreams.tgi.adapter:Tgi"
    command = ("text-generation-launcher",)
    advice = "install Text Generation Inference, or set `launch.command` to the path of its launcher"
    required = "model_id"
    flags: ClassVar = {
        setting: f"--{setting.replace('_', '-')}" for setting in LAUNCH_SETTINGS[LAUNCH_SETTINGS.index("model_id") :]
    }
    other_settings = ("args",)
    host_flag = "--hostname"

    def problems(self, model: Model) -> Problems:
        yield from super().problems(model)
        if model.dtype and model.quantize:
            yield ("dtype",), "cannot be used with `quantize`"
        if model.max_input_tokens and model.max_total_tokens and model.max_input_tokens >= model.max_total_tokens:
            yield ("max_input_tokens",), "must be below `max_total_tokens`"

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
    required = "file"
    flags: ClassVar = {
        "file": "--model",
        "context_size": "--context-size",
        "gpu_layers": "--gpu-layers",
        "threads": "--threads",
        "device": "--device",
    }
    other_settings = (*_FILE_SETTINGS, "embeddings")

    def problems(self, model: Model) -> Problems:
        yield from super().problems(model)
        if model.gpu_layers and model.device is None and sys.platform != "darwin":
            yield ("gpu_layers",), "has no effect without `device`, such as gpu or cuda"

    def missing(self) -> str | None:
        if importlib.util.find_spec("gpt4all") is None:
            return "the gpt4all package is not installed: run pip install 'llm-audit-gateway[gpt4all]'"
        return None


ENGINES: dict[str, Engine] = {"llamacpp": LlamaCppEngine(), "tgi": TgiEngine(), "gpt4all": Gpt4AllEngine()}


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False
