"""The settings of a model that the gateway starts itself. Each type of upstream has its own."""

import re
import sys
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from gateway.config.addresses import is_http_url
from gateway.config.schema import Count, Model, Positive, Problems, Text

_RERANKING_FLAGS = frozenset(("--rerank", "--reranking"))


class LaunchedSettings(Model, frozen=True):
    def problems(self) -> Problems:
        for setting in own_settings(type(self)):
            value = getattr(self, setting)
            if "\0" in ("".join(value) if isinstance(value, tuple) else str(value)):
                yield (setting,), "must not hold a NUL character"


class GgufSettings(LaunchedSettings, frozen=True):
    """A model in one file, which the gateway can download."""

    file: Path | None = None
    download_url: Text | None = None
    sha256: Text | None = None
    md5: Text | None = None
    context_size: Positive | None = None
    gpu_layers: Annotated[int, Meta(ge=-1)] | None = None
    threads: Positive | None = None
    embeddings: bool | None = None
    device: Text | None = None

    def problems(self) -> Problems:
        yield from super().problems()
        if self.file is None:
            yield (), "needs `file`"
        for setting, checksum, digits in (("sha256", self.sha256, 64), ("md5", self.md5, 32)):
            if checksum and not re.fullmatch(f"[0-9a-fA-F]{{{digits}}}", checksum):
                yield (setting,), f"must be {digits} hexadecimal digits"
        if self.download_url and not is_http_url(self.download_url.replace(" ", "%20")):
            yield ("download_url",), "must be an http:// or https:// address"


class LlamaCppSettings(GgufSettings, frozen=True):
    reranking: bool | None = None
    args: tuple[str, ...] | None = None


class Gpt4AllSettings(GgufSettings, frozen=True):
    def problems(self) -> Problems:
        yield from super().problems()
        if self.gpu_layers and self.device is None and sys.platform != "darwin":
            yield ("gpu_layers",), "has no effect without `device`, such as gpu or cuda"


class TgiSettings(LaunchedSettings, frozen=True):
    model_id: Text | None = None
    quantize: Text | None = None
    dtype: Literal["float16", "bfloat16"] | None = None
    num_shard: Positive | None = None
    max_input_tokens: Positive | None = None
    max_total_tokens: Positive | None = None
    max_concurrent_requests: Positive | None = None
    max_best_of: Positive | None = None
    max_stop_sequences: Count | None = None
    args: tuple[str, ...] | None = None

    def problems(self) -> Problems:
        yield from super().problems()
        if self.model_id is None:
            yield (), "needs `model_id`"
        if self.dtype and self.quantize:
            yield ("dtype",), "cannot be used with `quantize`"
        if self.max_input_tokens and self.max_total_tokens and self.max_input_tokens >= self.max_total_tokens:
            yield ("max_input_tokens",), "must be below `max_total_tokens`"


def own_settings(kind: type[Model]) -> list[str]:
    """The settings that a class adds to those of every model."""
    return [name for name in kind.__struct_fields__ if name not in Model.__struct_fields__]


MODEL_CLASSES: dict[str, type[Model]] = {"llamacpp": LlamaCppSettings, "tgi": TgiSettings, "gpt4all": Gpt4AllSettings}
LAUNCH_SETTINGS = frozenset(name for kind in MODEL_CLASSES.values() for name in own_settings(kind))


def file_of(model: Model) -> Path | None:
    return model.file if isinstance(model, GgufSettings) else None


def only_embeds(model: Model) -> bool:
    return isinstance(model, GgufSettings) and bool(model.embeddings) and not only_reranks(model)


def only_reranks(model: Model) -> bool:
    if not isinstance(model, LlamaCppSettings):
        return False
    return bool(model.reranking) or not _RERANKING_FLAGS.isdisjoint(model.args or ())


def context_length_of(model: Model) -> int | None:
    """The context that the model's server will be started with, if the settings give one."""
    if isinstance(model, GgufSettings):
        return model.context_size
    return model.max_total_tokens if isinstance(model, TgiSettings) else None
