"""Speed over HTTP, beside transformers in process and the card's own bandwidth."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.bench import Bench
from benchmarks.random_models import random_prompts
from benchmarks.streams import count_events
from benchmarks.trials import Figures, send

TRIALS = 3


@dataclass(frozen=True)
class Load:
    name: str
    clients: int
    prompt_tokens: int
    new_tokens: int
    options: dict[str, Any] = field(default_factory=dict)
    goal: str = ""


ONE = Load("one stream", 1, 128, 128)
CROWD = Load("64 streams", 64, 128, 256, goal="5,000 tokens/s")
PROMPT = Load("a 4k prompt", 1, 4096, 1)
BEAMS = Load("4 beams", 1, 128, 64, {"num_beams": 4})
PENALIZED = Load("64 streams with a penalty", 64, 128, 256, {"repetition_penalty": 1.1})
THRONG = Load("256 streams", 256, 128, 256)
TRANSLATIONS = [
    Load(f"5 beams, {clients} at once", clients, 48, 48, {"num_beams": 5}) for clients in (1, 32)
]
REMEMBERED = Load("one stream with a memory", 1, 128, 128, {"memory_id": "m", "do_sample": False})


def speed(bench: Bench) -> Figures:
    """The most telling figures come first, in case the time runs out."""
    bandwidth = _bandwidth(bench)
    yield "The memory's bandwidth", f"{bandwidth / 1e9:.0f} GB/s", ""
    config = bench.config("Mistral", 32)
    folder = bench.checkpoint(config)
    with bench.server(folder, speculate=0) as url:
        for context in (128, 4096, 16384):
            rate = _decoding_rate(bench, url, config, context)
            share = rate * _bytes_per_token(folder, config, bench.sized(context)) / bandwidth
            figure = f"{rate:.0f} tokens/s, {share:.0%} of the bandwidth"
            yield f"Mistral-7B, decoding at {context} tokens", figure, "70%"
        for load in (ONE, CROWD, PENALIZED, THRONG, PROMPT, BEAMS):
            yield _served(bench, url, "Mistral-7B", config, load)
    yield from _in_transformers(bench, folder, "Mistral-7B", config, [ONE, CROWD, PROMPT, BEAMS])
    with bench.server(folder, speculate=0, quantize="int8") as url:
        for load in (ONE, PROMPT):
            yield _served(bench, url, "Mistral-7B in int8", config, load)
    with bench.server(folder, speculate=0, backend="memory") as url:
        yield _served(bench, url, "Mistral-7B", config, REMEMBERED)
    config = bench.config("BART", 12)
    folder = bench.checkpoint(config)
    with bench.server(folder) as url:
        for load in TRANSLATIONS:
            yield _served(bench, url, "BART-large", config, load)
    yield from _in_transformers(bench, folder, "BART-large", config, TRANSLATIONS)


def _seconds(work: Callable[[], object], trials: int = TRIALS) -> float:
    times = []
    for _ in range(trials):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _bandwidth(bench: Bench) -> float:
    numbers = torch.ones(bench.sized(1 << 30), device="cuda")
    return numbers.nbytes / _seconds(lambda: float(numbers.sum()), trials=21)


def _bytes_per_token(folder: Path, config: Any, context: int) -> int:
    """All weights but the embeddings, and the history's keys and values, at two bytes each."""
    weights = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    pairs = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return int(weights + 2 * (context * pairs - config.vocab_size * config.hidden_size))


def _decoding_rate(bench: Bench, url: str, config: Any, context: int) -> float:
    (prompt,) = random_prompts(config, 1, bench.sized(context))
    parameters = {"max_new_tokens": bench.sized(128), "ignore_eos": True, "details": True}
    (sample,) = send(url, [{"inputs": prompt, "parameters": parameters}])
    return 1000 / float(statistics.median(sample.reply["details"]["timings"]["token_ms"][1:]))


def _figure(bench: Bench, load: Load, seconds: float) -> str:
    if load.new_tokens == 1:
        return f"{1000 * seconds:.0f} ms"
    return f"{bench.sized(load.clients) * bench.sized(load.new_tokens) / seconds:,.0f} tokens/s"


def _served(bench: Bench, url: str, name: str, config: Any, load: Load) -> tuple[str, str, str]:
    parameters = {"max_new_tokens": bench.sized(load.new_tokens), "ignore_eos": True} | load.options

    def run() -> None:
        prompts = random_prompts(config, bench.sized(load.clients), bench.sized(load.prompt_tokens))
        bodies = [{"inputs": ids, "parameters": parameters} for ids in prompts]
        count_events(url, "/generate_stream", bodies)

    return f"{name}, {load.name}", _figure(bench, load, _seconds(run)), load.goal


def _in_transformers(
    bench: Bench, folder: Path, name: str, config: Any, loads: list[Load]
) -> Figures:
    model = bench.model(folder, config, bench.dtype)

    def run(load: Load) -> None:
        count = bench.sized(load.new_tokens)
        prompts = random_prompts(config, bench.sized(load.clients), bench.sized(load.prompt_tokens))
        ids = torch.tensor(prompts).to("cuda")
        limits = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        model.generate(ids, attention_mask=torch.ones_like(ids), **limits, **load.options).cpu()

    for load in loads:
        run(load)  # whole, since a library may plan its attention anew for each length
        seconds = _seconds(partial(run, load), trials=1)
        yield f"{name}, {load.name}, in transformers", _figure(bench, load, seconds), ""
