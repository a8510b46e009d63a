import http.server
import json
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests import faulty
from tests.operations.test_connections import send
from tests.serving import body, serve, wait_until
from tokenmill import cli

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def test_each_token_is_timed_once_and_an_abort_adds_nothing(serve_faulty):
    names = ("time_to_first_token_seconds_count", "inter_token_seconds_count")
    with serve_faulty() as client:
        before, backend = (
            [client.metric(f"tokenmill_{name}") for name in names],
            client.llm.model.backend,
        )
        for count in (1, 5):
            gaps = client.details([5], max_new_tokens=count)["timings"]["token_ms"]
            assert len(gaps) == count
            assert min(gaps) >= 1000 * faulty.STEP_SECONDS
        with send(client, "/generate", body([faulty.HANGS])):
            backend.hanging.wait()
        wait_until(lambda: client.metric("tgi_request_failure", err="dropped"))
        backend.released.set()
        client.wait_idle()
        assert [client.metric(f"tokenmill_{name}") for name in names] == [
            before[0] + 2,
            before[1] + 4,
        ]
        assert (client.metric("tgi_request_count"), client.metric("tgi_request_success")) == (4, 3)


def test_frames_are_stamped_within_what_the_clients_clock_allows(serve_faulty):
    with serve_faulty() as client:
        began, stamped = time.monotonic(), 0.0
        with client.stream("POST", "/generate_stream", json=body([5])) as response:
            for count, line in enumerate(filter(None, response.iter_lines()), 1):
                stamped += json.loads(line[6:])["latency_ms"] / 1000
                assert count * faulty.STEP_SECONDS <= stamped <= time.monotonic() - began


@pytest.mark.slow
def test_promtool_accepts_the_metrics(small):
    small.refusal("")
    text = small.get("/metrics").text
    assert 'tgi_request_failure{err="validation"}' in text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


@pytest.fixture(params=["grpc", "http"])
def collector(request):
    exports = []

    class Grpc(otlp_grpc.TraceServiceServicer):
        def Export(self, request, _):  # noqa: N802
            exports.append(request)
            return otlp.ExportTraceServiceResponse()

    class Http(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            exports.append(otlp.ExportTraceServiceRequest.FromString(data))
            self.send_response(200)
            self.end_headers()

    if request.param == "grpc":
        server = grpc.server(ThreadPoolExecutor(1))
        otlp_grpc.add_TraceServiceServicer_to_server(Grpc(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"127.0.0.1:{port}", exports
        server.stop(0)
    else:
        with http.server.HTTPServer(("127.0.0.1", 0), Http) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}/v1/traces", exports
            server.shutdown()


def test_spans_join_the_callers_trace(checkpoint, collector):
    endpoint, exports = collector
    with serve(checkpoint("mistral"), otlp_endpoint=endpoint) as client:
        client.post(
            "/generate", json=body("a"), headers={"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
        )
    scopes = [scope for e in exports for each in e.resource_spans for scope in each.scope_spans]
    *phases, whole = [
        span for scope in scopes for span in scope.spans if span.trace_id.hex() == TRACE
    ]
    assert (whole.name, whole.parent_span_id.hex()) == ("POST /generate", "00f067aa0ba902b7")
    assert [(s.name, s.parent_span_id) for s in phases] == [
        (n, whole.span_id) for n in ("queue", "prefill", "decode")
    ]
    moments = [moment for s in phases for moment in (s.start_time_unix_nano, s.end_time_unix_nano)]
    moments = [whole.start_time_unix_nano, *moments, whole.end_time_unix_nano]
    assert moments == sorted(moments)


@pytest.mark.parametrize("flags", [[], ["--chat"]])
def test_bench_reports_and_fails_loudly(real, capsys, monkeypatch, flags):
    monkeypatch.setattr(cli, "configure_logging", lambda *_, **__: None)
    command = ["bench", f"{real.url}/v1", "--requests", "3", "--max-tokens", "4", *flags]
    assert cli.run([*command, "--prompt-words", "5", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["completed"], list(figures["inter_token_ms"])) == (3, ["p50", "p95", "p99"])
    assert figures["tokens_per_second"] * figures["seconds"] == pytest.approx(12, rel=0.02)
    assert cli.run([*command, "--model", "other"]) == 1
    assert "3 x 404" in capsys.readouterr().out
    assert cli.run(["bench", str(real.url), "--model", "other", "--concurrency", "40"]) == 1
    assert "160 x 404" in capsys.readouterr().out
