"""What sampling, HTTP and telemetry cost.

Usage: python -m benchmarks.overheads [MEASUREMENT ...]
"""

import json
import statistics
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import httpx

from benchmarks.direct import step_times
from benchmarks.server import server_process
from benchmarks.trials import Figures, interleaved, report, time_workload
from benchmarks.workloads import DECODER, WORKLOADS, Workload, make_prompts
from tokenmill.contracts import Request
from tokenmill.service.model import load_model
from tokenmill.settings import Settings

TRIALS = 21
_raw_server = partial(server_process, DECODER, speculate=0, prefix_cache_tokens=0)


def _trials(workload: str) -> int:
    return TRIALS if workload == "single" else TRIALS // 3


def _share(base: float, other: float) -> str:
    return f"{base / other:.1%}"


def sampling() -> Figures:
    options = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "presence_penalty": 0.2}
    with _raw_server() as server:
        for name in ("single", "crowd"):
            run = partial(time_workload, server.url, WORKLOADS[name])
            times = interleaved({"greedy": run, "sampled": partial(run, **options)}, _trials(name))
            yield f"Top-p and penalties against greedy, `{name}`", _share(*times.values()), "93%"


def http() -> Figures:
    backend = load_model(Settings(model_id=DECODER, speculate=0, prefix_cache_tokens=0)).backend

    def direct(work: Workload, trial: int) -> float:
        requests = [Request(ids, work.new_tokens) for ids in make_prompts(work, trial)]
        return sum(step_times(backend, requests))

    with _raw_server() as server:
        for name in ("single", "crowd"):
            work = WORKLOADS[name]
            served = partial(time_workload, server.url, work)
            times = interleaved({"direct": partial(direct, work), "served": served}, _trials(name))
            yield f"HTTP against stepping the engine, `{name}`", _share(*times.values()), "90%"


class _Collector(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(200)
        self.end_headers()


def telemetry() -> Figures:
    """Too small to show between two noisy servers, so one server times its own telemetry."""
    with HTTPServer(("127.0.0.1", 0), _Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{collector.server_port}/v1/traces"
        command = (sys.executable, "-m", "benchmarks.timed_telemetry")
        with _raw_server(command=command, otlp_endpoint=endpoint) as server:
            busy = sum(time_workload(server.url, WORKLOADS["crowd"], trial) for trial in range(5))
            server.process.terminate()
            spent = float(server.wait_for(r"Telemetry took (\S+) s")[1])
        collector.shutdown()
    yield "Time in timings, metrics, logs and traces, `crowd`", f"{spent / busy:.1%}", "2%"


def clocks() -> Figures:
    body = {"inputs": "Once upon", "parameters": {"max_new_tokens": 200, "min_new_tokens": 200}}
    with (
        _raw_server() as server,
        httpx.stream("POST", f"{server.url}/generate_stream", json=body) as response,
    ):
        frames = [(time.perf_counter(), line) for line in response.iter_lines() if line]
    errors = [
        abs(1000 * (after - before) - json.loads(line[5:])["latency_ms"])
        for (before, _), (after, line) in pairwise(frames)
    ]
    yield "`latency_ms` against the client's clock", f"{statistics.median(errors):.2f} ms off", ""


def main() -> None:
    report(sampling, http, telemetry, clocks)


if __name__ == "__main__":
    main()
