"""The longest that one key's stream waits for a token, beside another key's largest request.

On a tiny model the server's own work shows; on a real one, a step's arithmetic is added to it.
Usage: python -m benchmarks.fairness [tiny] [real]
"""

import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import Any

import httpx
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.server import server_process
from benchmarks.trials import Figures, report
from benchmarks.workloads import DECODER, tokenizer_of

SECONDS = 8  # for which the neighbour streams
HEAD_START = 10  # seconds for the large request, since some costs grow with its length
MARGIN = 1  # by which the neighbour's stream ends before the large request
TRIALS = 3
_BEAMS: dict[str, Any] = {"num_beams": 64, "min_new_tokens": 4000, "max_new_tokens": 4000}
HOGS: dict[str, tuple[int, dict[str, Any]]] = {
    "16 prompts with 64 beams": (16, _BEAMS),
    "64 beams with 48,000 `mask_tokens`": (1, _BEAMS | {"mask_tokens": [*range(1000, 49_000)]}),
    "64 beams with a regex": (1, _BEAMS | {"grammar": {"type": "regex", "value": "[a-z ]+"}}),
}


@contextmanager
def hogging(url: str, prompts: int, parameters: dict[str, Any]) -> Iterator[None]:
    def send() -> None:
        body = {"inputs": ["The harbour"] * prompts, "parameters": parameters}
        with suppress(httpx.TimeoutException):
            headers = {"authorization": "Bearer a"}
            httpx.post(f"{url}/generate", json=body, headers=headers, timeout=HEAD_START + SECONDS)
            raise RuntimeError("the large request ended early")

    (thread := threading.Thread(target=send)).start()
    time.sleep(HEAD_START)
    yield
    thread.join()


def worst_gap(url: str) -> float:
    """In seconds, the wait for the first token included. A wait is given up near SECONDS."""
    body = {"inputs": "Snow is", "parameters": {"min_new_tokens": 8000, "max_new_tokens": 8000}}
    headers, times = {"authorization": "Bearer b"}, [time.perf_counter()]
    try:
        with httpx.stream(
            "POST", f"{url}/generate_stream", json=body, headers=headers, timeout=SECONDS - MARGIN
        ) as response:
            for _ in filter(None, response.raise_for_status().iter_lines()):
                times.append(time.perf_counter())
                if times[-1] - times[0] > SECONDS - MARGIN:
                    break
    except httpx.TimeoutException:
        times.append(time.perf_counter())
    return max(after - before for before, after in pairwise(times))


def _measure(name: str, model: str) -> Figures:
    with server_process(model, api_key="a:a,b:b", speculate=0) as server:
        for hog, request in HOGS.items():
            gaps = []
            for _ in range(TRIALS):
                with hogging(server.url, *request):
                    gaps.append(worst_gap(server.url))
            yield f"Worst gap beside {hog}, {name}", f"{1000 * statistics.median(gaps):.0f} ms", ""


def tiny() -> Figures:
    tokenizer = tokenizer_of(DECODER)
    sizes: dict[str, float] = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"initializer_range": 0.2}  # so that the beams differ
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=8192, **sizes
    )
    with tempfile.TemporaryDirectory() as folder:
        for part in (LlamaForCausalLM(config), tokenizer):
            part.save_pretrained(folder)
        yield from _measure("one tiny layer", folder)


def real() -> Figures:
    return _measure("SmolLM2-135M", DECODER)


def main() -> None:
    report(tiny, real)


if __name__ == "__main__":
    main()
