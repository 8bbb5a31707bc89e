"""OpenTelemetry traces. The SDK is imported only if the standard variables ask for them.

A whole cluster may be given those variables, so where they cannot be followed the gateway says so and still serves.
"""

import logging
import os
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from gateway.config.schema import Config
from gateway.pipeline.features import Feature
from gateway.pipeline.state import Gateway

if TYPE_CHECKING:
    from gateway.tracing.sender import Sender

log = logging.getLogger(__name__)

_SWITCHES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_TRACES_EXPORTER")
_PROTOCOL = "http/protobuf"


class Tracing(Feature):
    def __init__(self, gateway: Gateway) -> None:
        self._sender = start_tracing(lambda: gateway.config, gateway.node)
        if self._sender:
            gateway.observers.append(self._sender.observe)

    async def close(self) -> None:
        if self._sender:
            await self._sender.close()


def start_tracing(config: Callable[[], Config], node: str) -> "Sender | None":
    switch = next(filter(_setting, _SWITCHES), None)
    exporters = [name.strip() for name in (_setting("OTEL_TRACES_EXPORTER") or "otlp").split(",")]
    if switch is None or _setting("OTEL_SDK_DISABLED") == "true" or exporters == ["none"]:
        return None
    protocol = _setting("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _setting("OTEL_EXPORTER_OTLP_PROTOCOL") or _PROTOCOL
    if "otlp" not in exporters:
        problem = "OTEL_TRACES_EXPORTER must be otlp"
    elif protocol != _PROTOCOL:
        problem = f"the OTLP protocol must be {_PROTOCOL} (usually on port 4318), not {protocol}"
    else:
        try:
            sender: Sender = import_module("gateway.tracing.sender").Sender(config, node)
        except ImportError:
            problem = f"{switch} is set, but they need the `otel` extra: pip install 'llm-audit-gateway[otel]'"
        except (ValueError, OSError) as error:
            problem = f"an OTEL_ variable cannot be used: {error}"
        else:
            log.info("Sending traces over OTLP, since %s is set", switch)
            return sender
    log.warning("No traces are sent: %s", problem)
    return None


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
