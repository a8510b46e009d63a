"""`tokenmill serve`, which says at its end how much processor time its telemetry took."""

import sys
import time
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

from tokenmill import cli, main
from tokenmill.telemetry.latency import LatencyStreamer
from tokenmill.telemetry.metrics import Metrics
from tokenmill.telemetry.tracing import Tracing

spent: list[float] = []


def time_calls(owner: object, name: str) -> None:
    function = getattr(owner, name)

    def timed(*arguments: Any, **options: Any) -> Any:
        start = time.thread_time()
        result = function(*arguments, **options)
        spent.append(time.thread_time() - start)
        return result

    setattr(owner, name, timed)


time_calls(LatencyStreamer, "put")  # which calls `Metrics.observe_token`
time_calls(Metrics, "observe_step")
time_calls(Metrics, "observe_call")
time_calls(Tracing, "observe_call")
time_calls(OTLPSpanExporter, "export")
time_calls(main, "log_call")
cli.run(sys.argv[1:])
print(f"Telemetry took {sum(spent)} s", flush=True)
