"""Start-up, idleness, and how time and memory grow with the work.

Usage: python -m benchmarks.footprint [MEASUREMENT ...]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import httpx
import psutil

from benchmarks.server import ServerProcess, server_process
from benchmarks.trials import Figures, interleaved, report, time_workload
from benchmarks.workloads import DECODER, WORKLOADS, Workload, make_prompts

IDLE_SECONDS, SPIN_SECONDS = 10, 120
FEW_ROWS, MANY_ROWS = 500, 5000


def _peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) / 1000


def _import_torch(trial: int) -> float:
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return time.monotonic() - began


def _start(first_tokens: list[float], cold: bool, trial: int) -> float:
    """Seconds until `/health` answers 200. A chat's first token then adds its own to the list."""
    chat = {"messages": [{"role": "user", "content": "Name a large city."}], "max_tokens": 1}
    with tempfile.TemporaryDirectory() as empty, httpx.Client() as client:
        variables = os.environ | ({"NUMBA_CACHE_DIR": empty} if cold else {})
        began = time.monotonic()
        with server_process(DECODER, environment=variables) as server:
            client.get(f"{server.url}/health").raise_for_status()
            ready = time.monotonic()
            client.post(f"{server.url}/v1/chat/completions", json=chat).raise_for_status()
            first_tokens.append(time.monotonic() - ready)
    return ready - began


def start() -> Figures:
    for name, cold, goal in (("Ready", False, "2.2×"), ("Ready, with no kernels", True, "8×")):
        first_tokens: list[float] = []
        contestants = {"torch": _import_torch, "ours": partial(_start, first_tokens, cold)}
        torch, ours = interleaved(contestants, 3 if cold else 5).values()  # type: ignore[arg-type]
        yield name, f"{ours:.1f} s, {ours / torch:.2f}× the {torch:.2f} s of `import torch`", goal
        yield "A chat's first token after that", f"{1000 * median(first_tokens):.0f} ms", "100 ms"


def idle() -> Figures:
    with server_process(DECODER) as server:
        time_workload(server.url, WORKLOADS["single"], 0)
        process = psutil.Process(server.process.pid)
        time.sleep(1)
        share = process.cpu_percent(IDLE_SECONDS)
        yield "Idle memory", f"{process.memory_info().rss / 1e6:.0f} MB", "1 GB"
        yield "Idle CPU", f"{share:.1f}% of a core", "none"


def neighbours() -> Figures:
    """`single`, while another process keeps each core busy."""
    spin = f"import time\nwhile time.process_time() < {SPIN_SECONDS}: pass"
    with ExitStack() as stack:
        one, two = (stack.enter_context(server_process(DECODER, threads=n)) for n in (1, 2))
        for _ in os.sched_getaffinity(0):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)

        def cpu_seconds(server: ServerProcess, trial: int) -> float:
            times = psutil.Process(server.process.pid).cpu_times
            before = sum(times()[:2])
            time_workload(server.url, WORKLOADS["single"], trial)
            return float(sum(times()[:2]) - before)

        used = interleaved({"one": partial(cpu_seconds, one), "two": partial(cpu_seconds, two)}, 5)
    share = f"{used['two'] / used['one']:.2f}× the processor time of one"
    yield "Two threads on contended cores", share, "under 1.5×"


def _growth(small: Workload, large: Workload) -> str:
    with (
        server_process(DECODER, speculate=0, prefix_cache_tokens=0) as first,
        server_process(DECODER, speculate=0, prefix_cache_tokens=0) as second,
    ):
        runs = {"small": (first.url, small), "large": (second.url, large)}
        times = interleaved({key: partial(time_workload, *run) for key, run in runs.items()}, 3)
        added = _peak_megabytes(second.process.pid) - _peak_megabytes(first.process.pid)
    return f"{times['large'] / times['small']:.1f}× the time, {added:+.0f} MB at the peak"


def growth() -> Figures:
    crowd, long = WORKLOADS["crowd"], WORKLOADS["long"]
    few, many = (replace(crowd, prompts=count, together=count) for count in (8, 80))
    yield "80 clients against 8", _growth(few, many), "10×, and 324 MB of KV"
    short, longer = (replace(long, prompt_tokens=count) for count in (400, 4000))
    # 106M multiplications for each token, and 34,560 for each pair of tokens.
    yield "A prompt of 4,000 tokens against 400", _growth(short, longer), "15.5×, and 84 MB of KV"


def _run_batch(work: Workload, rows: int, trial: int) -> tuple[float, float]:
    """Seconds for each row once the model is loaded, and the peak memory in MB."""
    prompts = cycle(make_prompts(work, trial))
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "in.jsonl")
        source.write_text("\n".join(json.dumps({"inputs": x}) for x in islice(prompts, rows)))
        command = [sys.executable, "-m", "tokenmill", "batch", str(source), f"{folder}/out.jsonl"]
        command += [f"--model-id={DECODER}", "--speculate=0", "--prefix-cache-tokens=0", "--raw"]
        command += [f"--parameters={json.dumps(work.parameters)}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert process.stderr
            log = process.stderr.read()
            peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1000
    return float(re.findall(r"rows in ([\d.]+) s", log)[0]) / rows, peak


def batch() -> Figures:
    work = WORKLOADS["crowd"]
    with server_process(DECODER, speculate=0, prefix_cache_tokens=0) as server:
        times = interleaved(
            {
                "served": lambda trial: time_workload(server.url, work, trial) / work.prompts,
                "batch": lambda trial: _run_batch(work, 64, trial)[0],
            },
            3,
        )
    yield "`tokenmill batch` against `crowd`", f"{times['served'] / times['batch']:.2f}×", "1×"
    brief = replace(work, prompt_tokens=16, new_tokens=4)
    few, many = (_run_batch(brief, rows, 0)[1] for rows in (FEW_ROWS, MANY_ROWS))
    what = f"Its peak memory for {FEW_ROWS:,} and {MANY_ROWS:,} rows"
    yield what, f"{few:.0f} and {many:.0f} MB", "flat"


def main() -> None:
    report(start, idle, neighbours, growth, batch)


if __name__ == "__main__":
    main()
