"""How busy the server keeps a GPU, and what Python costs for a step and for a streamed token.

It needs the pretend device, whose steps take a set time; see `make bench-host`.
"""

import gc
import logging
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import MistralConfig

from benchmarks.random_models import save_random
from benchmarks.trials import peer_process
from tokenmill.cli import YOUNG_OBJECTS
from tokenmill.cli.serve import Server
from tokenmill.settings import Settings

SECONDS, TRIALS = 6, 5
CHAT, TGI = "/v1/chat/completions", "/generate_stream"
# Mistral's vocabulary. Its depth and width change nothing on the host, since a step is one graph.
CONFIG = MistralConfig(
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=1,
    num_key_value_heads=1,
    sliding_window=None,
)


class Load(NamedTuple):
    streams: int
    path: str = CHAT
    overlap: bool = True


class Cost(NamedTuple):
    """Processor time includes the pretend device's own, and that of new requests."""

    busy_percent: float
    tokens_per_second: float
    step_ms: float  # of the engine's thread
    token_us: float  # of the event loop's


LOADS = [Load(32, overlap=False), Load(64, overlap=False), Load(64, TGI), Load(32), Load(64)]


@contextmanager
def _server_here(folder: Path, overlap: bool) -> Iterator[tuple[Server, threading.Thread]]:
    settings = Settings(
        model_id=str(folder),
        device="cuda",
        port=0,
        overlap_steps=overlap,
        max_batch_total_tokens=1 << 18,
    )
    thread = threading.Thread(target=(server := Server(settings)).run_until_stopped)
    thread.start()
    try:
        while thread.is_alive() and not server.llm.lifecycle.loaded:
            time.sleep(0.1)
        if "graphs" not in server.llm.info.runtime:
            raise RuntimeError(f"the server fell back to {server.llm.info.runtime}")
        yield server, thread
    finally:
        server.should_exit = True
        thread.join()


def _cost(server: Server, loop: threading.Thread, load: Load) -> Cost:
    engines = [thread for thread in threading.enumerate() if thread.name == "engine"]
    metrics = server.llm.metrics

    def counters() -> list[float]:
        steps = metrics.registry.get_sample_value("tokenmill_batch_size_count") or 0
        return [steps, metrics.generated_tokens, _seconds(loop), sum(map(_seconds, engines))]

    crowd = sys.executable, "benchmarks.crowd", server.url, load.path, str(load.streams)
    with peer_process(*crowd):
        before, began = counters(), time.perf_counter()
        torch.cuda.utilization()
        time.sleep(SECONDS)
        busy, seconds = torch.cuda.utilization(), time.perf_counter() - began
        steps, tokens, writing, stepping = (a - b for a, b in zip(counters(), before, strict=True))
    return Cost(busy, tokens / seconds, 1e3 * stepping / steps, 1e6 * writing / tokens)


def _seconds(thread: threading.Thread) -> float:
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident or 0))


def main() -> None:
    gc.set_threshold(YOUNG_OBJECTS)  # as the command does
    costs: dict[Load, list[Cost]] = {load: [] for load in LOADS}
    with tempfile.TemporaryDirectory() as scratch:
        # The log of each request is part of its cost.
        logging.basicConfig(filename=Path(scratch, "log"), level=logging.INFO)
        folder = save_random(CONFIG, Path(scratch))
        with _server_here(folder, True) as overlapping, _server_here(folder, False) as waiting:
            for load in LOADS * TRIALS:
                costs[load].append(_cost(*(overlapping if load.overlap else waiting), load))
    medians = {
        load: Cost(*map(statistics.median, zip(*each, strict=True))) for load, each in costs.items()
    }
    print("| Streams | Route | Overlap | Busy | Tokens/s | A step | A token |\n" + "|---" * 7 + "|")
    for (streams, path, overlap), (busy, rate, step, token) in medians.items():
        figures = f"{busy}% | {rate:,.0f} | {step:.1f} ms | {token:.0f} µs"
        print(f"| {streams} | `{path}` | {'yes' if overlap else 'no'} | {figures} |")
    shares = (f"{count} streams {medians[Load(count)].busy_percent}%" for count in (32, 64))
    print(f"device busy: {', '.join(shares)}")


if __name__ == "__main__":
    main()
