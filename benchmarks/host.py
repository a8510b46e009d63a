"""The server's own time for a step and for a streamed token, which on a GPU bounds its speed.

Usage: python -m benchmarks.host [steps] [streams]
`steps` needs a CUDA device; the pretend one will do: python -m tests.cuda.pretend --shapes ...
"""

import gc
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
from transformers import MistralConfig

from benchmarks.random_models import random_prompts, save_random
from benchmarks.server import server_process
from benchmarks.streams import count_events
from benchmarks.trials import Figures, report, send
from tokenmill.cli import YOUNG_OBJECTS
from tokenmill.cli.serve import Server
from tokenmill.kernels.transfers import Transfers
from tokenmill.settings import Settings

ROWS, PROMPT_TOKENS, NEW_TOKENS, TRIALS = 64, 512, 256, 5
# Mistral's vocabulary. Its depth and width change nothing on the host, since a step is one graph.
CONFIG = MistralConfig(
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=1,
    num_key_value_heads=1,
)
OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "with a repetition penalty": {"repetition_penalty": 1.1},
    "sampled, with all three penalties": {
        "temperature": 0.7,
        "top_p": 0.9,
        "repetition_penalty": 1.1,
        "frequency_penalty": 0.1,
        "presence_penalty": 0.1,
    },
}


def _spread(seconds: list[float], scale: float, unit: str) -> str:
    return f"{scale * statistics.median(seconds):.3g} {unit}, at best {scale * min(seconds):.3g}"


@contextmanager
def _server_here(folder: Path) -> Iterator[str]:
    gc.set_threshold(YOUNG_OBJECTS)  # as the command does
    server = Server(Settings(model_id=str(folder), device="cuda", port=0))
    thread = threading.Thread(target=server.run_until_stopped)
    thread.start()
    try:
        while thread.is_alive() and not server.llm.lifecycle.loaded:
            time.sleep(0.1)
        yield server.url
    finally:
        server.should_exit = True
        thread.join()


def steps() -> Figures:
    """From one step's read-back to the next one's upload, during which a GPU has nothing to do."""
    move, receive, received, gaps = torch.Tensor.to, Transfers.receive, list[float](), list[float]()

    def timed_receive(transfers: Transfers) -> None:
        receive(transfers)
        received[:] = [time.perf_counter()]

    def timed_move(*arguments: Any, **options: Any) -> Any:
        if received:
            gaps.append(time.perf_counter() - received.pop())
        return move(*arguments, **options)

    times: dict[str, list[float]] = {name: [] for name in OPTIONS}
    with (
        tempfile.TemporaryDirectory() as folder,
        _server_here(save_random(CONFIG, Path(folder))) as url,
        patch.object(Transfers, "receive", timed_receive),
        patch.object(torch.Tensor, "to", timed_move),
    ):
        for name, options in [*OPTIONS.items()] * TRIALS:
            prompts, gaps[:] = random_prompts(CONFIG, ROWS, PROMPT_TOKENS), []
            parameters = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True} | options
            send(url, [{"inputs": prompts, "parameters": parameters}])
            times[name].append(statistics.median(gaps))
    for name, medians in times.items():
        yield f"A step of {ROWS} rows, {name}", _spread(medians, 1e3, "ms"), "2 ms"


def streams() -> Figures:
    """The processor time of the event loop's thread, from a request's first byte to its last."""
    common = {"ignore_eos": True}
    bodies: dict[str, dict[str, Any]] = {
        "/generate_stream": {"inputs": "a", "parameters": common | {"max_new_tokens": NEW_TOKENS}},
        "/v1/chat/completions": common
        | {
            "messages": [{"role": "user", "content": "a"}],
            "max_tokens": NEW_TOKENS,
            "stream": True,
        },
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        server_process(save_random(CONFIG, Path(folder)), device="cpu", threads=1) as server,
    ):
        process = psutil.Process(server.process.pid)

        def busy() -> float:
            (loop,) = (thread for thread in process.threads() if thread.id == process.pid)
            return loop.user_time + loop.system_time

        for path, body in bodies.items():
            costs = []
            for _ in range(TRIALS):
                before, (events, _) = busy(), count_events(server.url, path, [body] * ROWS)
                costs.append((busy() - before) / events)
            yield (
                f"A token of {ROWS} streams on `{path}`",
                _spread(costs, 1e6, "µs"),
                "80 µs",
            )


if __name__ == "__main__":
    report(steps, streams)
