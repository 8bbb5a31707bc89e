"""Takes finished records off the request's way. A thread makes their spans, and the SDK's own thread sends those."""

import asyncio
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from gateway import __version__
from gateway.audit.record import Record
from gateway.config.schema import Config
from gateway.tracing.spans import trace

log = logging.getLogger(__name__)

_MAX_WAITING = 5000
_ROUND_SECONDS = 0.1
_FLUSH_SECONDS = 3
_SECONDS_BETWEEN_WARNINGS = 60


class Sender:
    def __init__(self, config: Callable[[], Config], node: str) -> None:
        self._config = config
        self._warnings = _RareWarnings()
        logging.getLogger("opentelemetry").addHandler(self._warnings)
        logging.getLogger("opentelemetry").propagate = False
        own = {"service.name": "llm-audit-gateway", "service.version": __version__, "service.instance.id": node}
        resource = Resource.create(own).merge(OTELResourceDetector().detect())  # the variables win
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("gateway", __version__)
        self._waiting: deque[Record] = deque()
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="spans", daemon=True)
        self._thread.start()

    def observe(self, record: Record) -> None:
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(record)
        else:
            self._warnings.say("requests end faster than their spans can be made, so some have none")

    async def close(self) -> None:
        """Send what is left, but do not let a dead collector hold up the stop."""
        self._is_closing.set()
        await asyncio.to_thread(self._thread.join, _FLUSH_SECONDS)
        if self._thread.is_alive():
            log.warning("Traces: the collector did not take the last spans within %d s", _FLUSH_SECONDS)

    def _run(self) -> None:
        while not self._is_closing.wait(_ROUND_SECONDS):
            self._make_spans()
        self._make_spans()
        self._provider.shutdown()

    def _make_spans(self) -> None:
        if not self._waiting:
            return
        types = {upstream.name: upstream.type for upstream in self._config().upstreams}
        while self._waiting:
            record = self._waiting.popleft()
            try:
                trace(self._tracer, record, types)
            except Exception as error:  # one odd record must not end all tracing
                self._warnings.say(f"{record.id} has no spans ({type(error).__name__})")


class _RareWarnings(logging.Handler):
    """The SDK complains of each try and each dropped span, which would drown the process log."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said_at = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "opentelemetry.util.re":  # it quotes the header, which is a secret
            log.warning("Traces: a header in OTEL_EXPORTER_OTLP_HEADERS is malformed")
        elif record.name != "opentelemetry.trace.span":  # which quotes a client's malformed `tracestate`
            self.say(record.getMessage())

    def say(self, trouble: str) -> None:
        if time.monotonic() > self._said_at + _SECONDS_BETWEEN_WARNINGS:
            self._said_at = time.monotonic()
            log.warning("Traces: %s", trouble)
