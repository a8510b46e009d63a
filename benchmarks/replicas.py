"""Two one-thread replicas on Ray Serve against one. Run it as root, with the model downloaded.

Usage: python -m benchmarks.replicas
"""

import os
import sys
from dataclasses import replace
from functools import partial

from benchmarks.ray_cluster import ISOLATED, URL, is_isolated, ray_serve
from benchmarks.trials import Figures, interleaved, report, time_workload
from benchmarks.workloads import DECODER, WORKLOADS


def replicas() -> Figures:
    work = replace(WORKLOADS["crowd"], prompts=64, together=32)
    counts = {"/one": 1, "/two": 2}
    with ray_serve(counts, model_id=DECODER, speculate=0, prefix_cache_tokens=0):
        times = interleaved({path: partial(time_workload, URL + path, work) for path in counts}, 3)
    for path, count in counts.items():
        yield (
            f"Replicas: {count}",
            f"{work.prompts * work.new_tokens / times[path]:.0f} tokens/s",
            "",
        )
    yield "Two against one", f"{times['/one'] / times['/two']:.2f}×", ""


def main() -> None:
    if not is_isolated():
        os.environ["HF_HUB_OFFLINE"] = "1"
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, "-m", "benchmarks.replicas"])
    report(replicas)


if __name__ == "__main__":
    main()
