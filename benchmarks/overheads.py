"""What sampling, HTTP, telemetry and memories cost.

Usage: python -m benchmarks.overheads [MEASUREMENT ...]
"""

import json
import random
import statistics
import sys
import tempfile
import threading
import time
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise

import httpx

from benchmarks.direct import step_times
from benchmarks.server import server_process
from benchmarks.trials import Figures, elapsed, interleaved, report, send, time_workload
from benchmarks.workloads import DECODER, WORKLOADS, Workload, make_prompts, prose
from tokenmill.contracts import Request
from tokenmill.memory.archive import dump_archive, load_archive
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


def _fill(url: str, memory_id: str, count: int) -> None:
    """Import a memory whose episodes are twelve words each, from the text of the prompts."""
    words, chance = prose().split(), random.Random(0)
    send(url, [{"inputs": "Hello.", "parameters": {"memory_id": memory_id}}])
    address = f"{url}/memories/{memory_id}"
    archive = load_archive(
        httpx.get(f"{address}/state").content, httpx.get(address).json()["shape"]
    )
    episodes = [" ".join(chance.choices(words, k=12)) for _ in range(count)]
    data = dump_archive(replace(archive, episodes=episodes))
    httpx.put(f"{address}/state", content=data, timeout=300).raise_for_status()


def memory() -> Figures:
    work = WORKLOADS["single"]
    with (
        tempfile.TemporaryDirectory() as folder,
        _raw_server(backend="memory", data_dir=folder) as server,
    ):
        # Token ids make no episodes, so these do not pay for reading recalled ones.
        run = partial(time_workload, server.url, work, temperature=0)
        rules = {
            rule: partial(run, memory_id=rule, update_rule=rule) for rule in ("ema", "surprise")
        }
        times = interleaved({"plain": partial(run, use_memory=False), **rules}, TRIALS)
        for rule in rules:
            yield f"`{rule}`, stored, against no memory", _share(times["plain"], times[rule]), "90%"

        def ask(memory_id: str, trial: int) -> float:
            text = " ".join(prose().split()[24 * trial :][:24])
            options = {"temperature": 0, "memory_id": memory_id, "update_rule": "none"}
            body = {"inputs": text, "parameters": work.parameters | options}
            return elapsed(send(server.url, [body]))

        _fill(server.url, "full", 10_000)
        times = interleaved({name: partial(ask, name) for name in ("ema", "full")}, TRIALS)
    added = times["full"] / times["ema"] - 1
    yield "Time added by recall from 10,000 episodes, and reading them", f"{added:.1%}", "10%"


if __name__ == "__main__":
    report(sampling, http, telemetry, clocks, memory)
