"""What backends speak. Each type is one adapter and one line here; an adapter is imported only if it is used."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from gateway.config.schema import Upstream

if TYPE_CHECKING:
    from gateway.upstreams.base import Adapter

TYPES = {
    "llamacpp": "gateway.upstreams.llamacpp:LlamaCpp",
    "openai": "gateway.upstreams.openai:OpenAi",
    "replicate": "gateway.upstreams.replicate:Replicate",
    "tgi": "gateway.upstreams.tgi:Tgi",
}


def adapter_class(upstream: Upstream) -> "type[Adapter]":
    adapter: type[Adapter] = resolve_name(TYPES[upstream.type])
    return adapter
