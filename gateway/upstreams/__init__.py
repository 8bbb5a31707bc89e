"""What backends speak. Each type is a line here or a provider's row; an adapter is imported only if it is used."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from gateway.config.schema import Upstream
from gateway.upstreams.providers.table import PROVIDERS

if TYPE_CHECKING:
    from gateway.upstreams.base import Adapter

_LAUNCHED = "gateway.local.adapter:Launched"
TYPES = {
    "anthropic": "gateway.upstreams.anthropic.adapter:Anthropic",
    "gpt4all": _LAUNCHED,
    "llamacpp": "gateway.upstreams.llamacpp:LlamaCpp",
    "ollama": "gateway.upstreams.ollama.adapter:Ollama",
    "replicate": "gateway.upstreams.replicate.adapter:Replicate",
    "tgi": "gateway.upstreams.tgi.adapter:Tgi",
    "vertex": "gateway.upstreams.clouds.vertex:Vertex",
    "whispercpp": "gateway.upstreams.whispercpp:WhisperCpp",
    **dict.fromkeys(PROVIDERS, "gateway.upstreams.openai:OpenAi"),
}


def is_launched(upstream: Upstream) -> bool:
    """Whether the gateway starts this upstream's servers itself."""
    return upstream.launch is not None or TYPES.get(upstream.type) == _LAUNCHED


def adapter_class(upstream: Upstream) -> "type[Adapter]":
    adapter: type[Adapter] = resolve_name(_LAUNCHED if is_launched(upstream) else TYPES[upstream.type])
    return adapter
