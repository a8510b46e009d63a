"""OpenTelemetry spans, written from the latency streamer's stamps once a request is over."""

import time
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from .latency import CallRecord

EXPORT_SECONDS = 3  # a collector that is down must not hold up a shutdown


def _exporter(endpoint: str) -> SpanExporter:
    """gRPC, as in TGI, unless the address is one of OTLP over HTTP."""
    url = endpoint if "://" in endpoint else f"http://{endpoint}"
    parts = urlsplit(url)
    if parts.path.strip("/") or parts.port == 4318:
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        url = parts._replace(path=parts.path.rstrip("/") or "/v1/traces").geturl()
        return http.OTLPSpanExporter(url, timeout=EXPORT_SECONDS)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

    return grpc.OTLPSpanExporter(url, timeout=EXPORT_SECONDS)


class Tracing:
    """The exporter of one span for each call, with its queue, prefill and decode inside."""

    def __init__(self, endpoint: str, service_name: str) -> None:
        self._provider = TracerProvider(resource=Resource.create({"service.name": service_name}))
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("tokenmill")

    def close(self) -> None:
        self._provider.shutdown()

    def observe_call(self, call: CallRecord) -> None:
        if not call.generates:
            return
        now, epoch = time.monotonic(), time.time_ns() - time.monotonic_ns()

        def wall(moment: float) -> int:
            return epoch + int(moment * 1e9)

        request = self._tracer.start_span(
            f"{call.method} {call.route}",
            TraceContextTextMapPropagator().extract({"traceparent": call.traceparent or ""}),
            SpanKind.SERVER,
            {
                "http.route": call.route,
                "http.response.status_code": call.status,
                "tokenmill.request_id": call.id,
                "gen_ai.usage.input_tokens": sum(job.prompt_tokens for job in call.jobs),
                "gen_ai.usage.output_tokens": sum(job.latency.tokens for job in call.jobs),
            },
            start_time=wall(call.arrived),
        )
        if call.failure:
            request.set_status(StatusCode.ERROR, call.failure)
        inside = set_span_in_context(request)
        for clock in (job.latency for job in call.jobs):
            for name, start, end in (
                ("queue", clock.queued, clock.started),
                ("prefill", clock.started, clock.first_token),
                ("decode", clock.first_token, clock.last_token),
            ):
                if start:
                    span = self._tracer.start_span(name, inside, start_time=wall(start))
                    span.end(wall(end or now))
        request.end(wall(now))
