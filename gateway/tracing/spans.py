"""A finished record as spans, in OpenTelemetry's conventions for generative AI.

Erasure cannot reach a collector. So no span has content, an upstream's wording of an error, or who the end user is.
"""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.audit.reading.filters import FAILURES
from gateway.audit.record import AttemptRecord, Record
from gateway.audit.recorder import label
from gateway.core.fields import without_nulls

# For any other route, the operation is the end of its path, as in `embeddings`.
_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/messages": "chat",
    "/v1/responses": "chat",
    "/v1/responses/compact": "chat",
    "/v1/completions": "text_completion",
    "/goinfer/completion": "text_completion",
    "/infill": "text_completion",
}
# Where the conventions' name for a provider is not its `type`.
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
_PROPAGATOR = TraceContextTextMapPropagator()
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def trace(tracer: Tracer, record: Record, upstream_types: Mapping[str, str]) -> None:
    is_tool = record.endpoint.startswith("/mcp/")
    operation = "execute_tool" if is_tool else _OPERATIONS.get(record.endpoint) or _last_word(record.endpoint)
    start = _nanoseconds(record.started_at)
    end = _after(start, record.duration_ms or 0)

    def common(model: str | None, upstream: str | None) -> dict[str, Any]:
        kind = None if is_tool else upstream_types.get(upstream or "")
        return {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": kind and _PROVIDERS.get(kind, kind),
            "gen_ai.tool.name" if is_tool else "gen_ai.request.model": model,
            "gateway.request.id": record.id,
            "gateway.upstream": upstream,
            "gateway.key": record.key_name,
            "gateway.team": record.team,
        }

    name = f"{operation} {record.model}" if record.model else operation
    attributes = without_nulls(common(record.model, record.upstream) | _of_request(record))
    span = tracer.start_span(name, _parent(record), SpanKind.SERVER, attributes, start_time=start)
    if not span.is_recording():
        return
    if record.outcome in FAILURES or (record.status or 0) >= 500:
        span.set_status(StatusCode.ERROR)
        cause = record.attempts[-1].error_code if record.attempts else None
        span.set_attribute("error.type", cause or record.outcome)
    within = set_span_in_context(span, Context())
    for number, attempt in enumerate(record.attempts, 1):
        began = _after(start, (attempt.clock - record.clock) * 1000)
        attributes = without_nulls(common(attempt.upstream_model, attempt.upstream) | _of_attempt(attempt, number))
        name = f"{operation} {attempt.upstream_model}"
        child = tracer.start_span(name, within, SpanKind.CLIENT, attributes, start_time=began)
        if attempt.outcome in FAILURES:
            child.set_status(StatusCode.ERROR, attempt.error)
            child.set_attribute("error.type", attempt.error_code or attempt.outcome)
        child.end(end if attempt.duration_ms is None else min(end, _after(began, attempt.duration_ms)))
    span.end(end)


def _last_word(route: str) -> str:
    return [part for part in route.split("/") if not part.startswith("{")][-1]


def _of_request(record: Record) -> dict[str, Any]:
    first_chunk = record.first_token_ms if record.stream else None
    return {
        "gen_ai.request.stream": record.stream,
        "gen_ai.conversation.id": record.conversation_name,
        "gen_ai.response.model": record.upstream_model if record.outcome == "ok" else None,
        "gen_ai.response.finish_reasons": [record.finish_reason] if record.finish_reason else None,
        "gen_ai.response.time_to_first_chunk": first_chunk and first_chunk / 1000,
        "http.route": record.endpoint,
        "http.response.status_code": record.status,
        "gateway.outcome": record.outcome,
        "gateway.cost": record.cost,
        "gateway.queue_ms": record.queue_ms,
        "gateway.guards": sorted({finding.guard for finding in record.findings}) or None,
    }


def _of_attempt(attempt: AttemptRecord, number: int) -> dict[str, Any]:
    """Tokens are counted here alone: the conventions put them on the call of a model, and collectors add them up."""
    usage = attempt.usage
    return {
        "gen_ai.usage.input_tokens": usage and usage.prompt,
        "gen_ai.usage.output_tokens": usage and usage.completion,
        "gen_ai.usage.cache_read.input_tokens": usage and usage.cached,
        "gateway.usage_estimated": usage and usage.is_estimated,
        "http.response.status_code": attempt.status,
        "gateway.outcome": attempt.outcome,
        "gateway.attempt.number": number,
        "gateway.attempt.private": attempt.private,
        "gateway.attempt.cost": attempt.cost,
        "gateway.attempt.resumed_at": attempt.resumed_at,
        "gateway.attempt.upstream_request_id": label(attempt.upstream_request_id),
    }


def _parent(record: Record) -> Context:
    """A malformed `traceparent` starts a new trace."""
    parent, state = record.trace_context or ("", None)
    return _PROPAGATOR.extract({"traceparent": parent, "tracestate": state or ""}, Context())


def _nanoseconds(timestamp: str) -> int:
    return (datetime.fromisoformat(timestamp).replace(tzinfo=UTC) - _EPOCH) // timedelta(microseconds=1) * 1000


def _after(nanoseconds: int, milliseconds: float) -> int:
    return nanoseconds + round(milliseconds * 1e6)
