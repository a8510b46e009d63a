"""tokenmill over HTTP against other engines in process: a table, and a chart of it.

Usage: python -m benchmarks.compare --peers PYTHON [--chart FILE] [WORKLOAD ...]
"""

import argparse
import json
import subprocess
from functools import partial
from pathlib import Path

from benchmarks.server import server_process
from benchmarks.trials import interleaved, time_workload
from benchmarks.workloads import WORKLOADS, make_prompts

ENGINES = ("tokenmill", "llama.cpp", "ctranslate2", "openvino", "transformers")
Times = dict[str, float]


def measure(name: str, python: str, trials: int) -> Times:
    work, pipe = WORKLOADS[name], subprocess.PIPE
    with (
        server_process(work.model, speculate=0, prefix_cache_tokens=0) as server,
        subprocess.Popen(
            [python, "-m", "benchmarks.peers", name], stdin=pipe, stdout=pipe, text=True
        ) as peers,
    ):

        def time_peer(peer: str, trial: int) -> float:
            assert peers.stdout
            print(json.dumps([peer, make_prompts(work, trial)]), file=peers.stdin, flush=True)
            return float(peers.stdout.readline())

        contestants = {peer: partial(time_peer, peer) for peer in work.peers}
        return interleaved(
            contestants | {"tokenmill": partial(time_workload, server.url, work)}, trials
        )


def ratio(times: Times) -> float:
    return min(time for name, time in times.items() if name != "tokenmill") / times["tokenmill"]


def draw(results: dict[str, Times], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.9 + 0.34 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(results), [ratio(times) for times in results.values()], color="#0b6e66")
    axes.bar_label(bars, fmt="%.2f×", padding=4)
    axes.axvline(1, color="#f08c1e")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("tokenmill's speed, where the fastest other engine's is 1")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--peers", required=True, help="a Python that has the other engines")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    print("| Workload |", " | ".join(ENGINES), "| Ratio |\n" + "|---" * (len(ENGINES) + 2) + "|")
    results = {}
    for name in options.workloads:
        results[name] = times = measure(name, options.peers, options.trials)
        cells = [f"{times[engine]:.2f}" if engine in times else "" for engine in ENGINES]
        print(f"| `{name}` |", " | ".join(cells), f"| **{ratio(times):.2f}** |", flush=True)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
