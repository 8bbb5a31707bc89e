"""Traces, as an OTLP receiver on loopback gets them from the real command."""

import os
import subprocess
import sys

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from gateway.tracing import start_tracing
from testbed.harness import free_port, until
from testbed.scripted import USAGE, failure

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SECRET = [{"role": "user", "content": "SECRET"}]


def attributes(holder):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in holder.attributes}


async def test_a_request_and_its_attempts_are_spans_of_the_callers_trace(serve, scripted, start_gateway):
    received = []

    async def receive(request):
        received.append((request.headers.get("x-token"), await request.read()))
        return web.Response(content_type="application/x-protobuf")

    collector = web.Application()
    collector.router.add_post("/v1/traces", receive)
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": await serve(collector),
        "OTEL_EXPORTER_OTLP_HEADERS": "x-token=abc",
        "OTEL_SERVICE_NAME": "front",
        "OTEL_BSP_SCHEDULE_DELAY": "600000",  # so that only the stop sends them
    }
    broken, working = await scripted(default=failure(500, "Cannot say SECRET")), await scripted()
    models = {"chat": {"name": "behind"}}
    gateway = await start_gateway(
        broken.config("first", models=models), working.config("second", type="mistral", models=models), env=env
    )
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=1", "x-conversation-id": "work"}
    moved = await gateway.chat(None, headers, model="chat", messages=SECRET, user="SECRET", stream=True)
    unsampled = await gateway.chat(None, {"traceparent": f"00-{TRACE}-{PARENT}-00"}, model="chat")
    working.default = broken.default
    failed = await gateway.chat(None, {"traceparent": "nonsense"}, model="chat", messages=SECRET)
    refused = await gateway.chat(model="chat", messages="SECRET")
    assert [each.status for each in (moved, unsampled, refused)] == [200, 200, 400]
    assert await gateway.stop() == 0

    ((token, sent),) = received
    assert token == "abc" and b"SECRET" not in sent
    (resource,) = ExportTraceServiceRequest.FromString(sent).resource_spans
    assert attributes(resource.resource)["service.name"] == "front"

    def spans_of(reply):
        return [span for span in resource.scope_spans[0].spans if attributes(span)["gateway.request.id"] == reply.id]

    *attempts, request = spans_of(moved)
    assert (request.name, request.kind, request.trace_state) == ("chat chat", Span.SPAN_KIND_SERVER, "vendor=1")
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, PARENT)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "mistral_ai",
        "gen_ai.conversation.id": "work",
    }
    names = ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens")
    *others, answering = ([attributes(span).get(name) for name in names] for span in (request, *attempts))
    assert (answering, others) == ([USAGE["prompt_tokens"], USAGE["completion_tokens"]], [[None, None]] * len(attempts))
    assert expected.items() <= attributes(request).items() and request.status.code == Status.STATUS_CODE_UNSET
    rows = await gateway.attempts(moved.id)
    assert [(attributes(span)["gateway.upstream"], attributes(span).get("error.type")) for span in attempts] == [
        (row["upstream"], row["error_code"]) for row in rows
    ]
    assert attempts[0].status.code == Status.STATUS_CODE_ERROR and len(attempts) > 1
    for span in attempts:
        assert (span.name, span.kind, span.parent_span_id) == ("chat behind", Span.SPAN_KIND_CLIENT, request.span_id)
    times = [time for span in attempts for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [request.start_time_unix_nano, *times, request.end_time_unix_nano]
    assert times == sorted(times)

    assert spans_of(unsampled) == []
    request = spans_of(failed)[-1]
    assert not request.parent_span_id and attributes(request)["error.type"] == "server_error"
    assert [attributes(span)["gateway.outcome"] for span in spans_of(refused)] == ["rejected"]


async def test_a_dead_collector_harms_nothing(scripted, start_gateway):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "OTEL_EXPORTER_OTLP_HEADERS": "Bearer SECRET",
        "OTEL_BSP_SCHEDULE_DELAY": "10",
        "OTEL_BSP_MAX_QUEUE_SIZE": "4",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2",
    }
    gateway = await start_gateway((await scripted()).config(), env=env)
    assert {(await gateway.chat()).status for _ in range(20)} == {200}
    await until(lambda: gateway.log.count("Traces:") > 1)
    assert await gateway.stop() == 0
    assert gateway.log.count("Traces:") <= 3 and "SECRET" not in gateway.log


def test_nothing_is_imported_while_they_are_off():
    check = (
        "import sys; import gateway.server.lifecycle; from gateway.tracing import start_tracing;"
        "assert start_tracing(None, 'node') is None and 'opentelemetry' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True, env={"PATH": os.environ["PATH"]})


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "True", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_TRACES_EXPORTER", "zipkin", "must be otlp"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", "must be http/protobuf"),
        ("OTEL_SERVICE_NAME", "front", "pip install 'llm-audit-gateway[otel]'"),
    ],
)
def test_variables_that_leave_them_off(monkeypatch, caplog, name, value, warning):
    monkeypatch.setitem(sys.modules, "gateway.tracing.sender", None)  # as without the extra
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv(name, value)
    assert start_tracing(None, "node") is None
    assert warning in caplog.text if warning else not caplog.text
