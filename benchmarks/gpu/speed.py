"""Speed over HTTP, beside transformers in process and the card's own bandwidth."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.bench import Bench, failure, serving, small_pools, title
from benchmarks.random_models import (
    is_encoder,
    model_class,
    random_prompts,
    random_texts,
    weight_shapes,
)
from benchmarks.streams import count_events
from benchmarks.trials import Figures, send
from tokenmill.kernels.groups import INT8_BYTES, int4_bytes

WORKING_BYTES = 4e9  # that a server needs beside its weights


@dataclass(frozen=True)
class Load:
    name: str
    clients: int
    prompt_tokens: int
    new_tokens: int  # 0 asks for embeddings, of so many `texts` for each client
    options: dict[str, Any] = field(default_factory=dict)
    goal: str = ""
    trials: int = 3
    texts: int = 1


ONE = Load("one stream", 1, 128, 128)
CROWD = Load("64 streams", 64, 128, 256, goal="5,000 tokens/s")
BRIEF_CROWD = Load("64 streams", 64, 128, 256, trials=1)
PROMPT = Load("a 4k prompt", 1, 4096, 1)
BEAMS = Load("4 beams", 1, 128, 64, {"num_beams": 4})
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
SAMPLED = Load("64 sampled streams with a penalty", 64, 128, 256, SAMPLING, trials=1)
THRONG = Load("256 streams", 256, 128, 256, trials=1)
TRANSLATIONS = [
    Load(f"5 beams, {clients} at once", clients, 48, 48, {"num_beams": 5}) for clients in (1, 32)
]
MEMORY = {"backend": "memory", "memory_embedder": "none", "memory_reranker": "none"}  # no downloads
REMEMBERED = Load("one stream", 1, 128, 128, {"memory_id": "m", "do_sample": False})
QUERY = Load("one text of 16 tokens", 1, 16, 0, trials=21)
DOCUMENTS = Load("texts of 256 tokens", 16, 256, 0, texts=64)


@dataclass(frozen=True)
class Case:
    """A server, and what is timed on it."""

    shape: str
    contexts: Sequence[int] = (128,)  # at which one stream decodes
    loads: Sequence[Load] = (BRIEF_CROWD, PROMPT)
    quantize: str = "none"
    settings: dict[str, Any] = field(default_factory=dict)
    suffix: str = ""

    @property
    def name(self) -> str:
        return title(self.shape, self.quantize) + self.suffix


# The most telling figures come first, in case the time runs out.
CASES = (
    Case("Mistral-7B", (128, 4096, 16384), (ONE, CROWD, SAMPLED, THRONG, PROMPT, BEAMS)),
    Case("Mistral-7B", quantize="int8"),
    Case("Mistral-7B", quantize="int4"),
    Case("Qwen3-30B-A3B"),
    Case("Qwen3.5-9B", loads=(BRIEF_CROWD, SAMPLED, PROMPT)),
    Case("Gemma-3-4B"),
    Case(
        "Mistral-7B", loads=[SAMPLED], settings={"overlap_steps": False}, suffix=" with no overlap"
    ),
    Case("BERT-base", (), (QUERY, DOCUMENTS)),
    Case("BART-large", (), TRANSLATIONS),
    Case("Mistral-7B", (), [REMEMBERED], settings=MEMORY, suffix=" with a memory"),
)
IN_TRANSFORMERS = {"Mistral-7B": (ONE, PROMPT), "BART-large": TRANSLATIONS}


def speed(bench: Bench) -> Figures:
    bandwidth = _bandwidth(bench)
    yield "The memory's bandwidth", f"{bandwidth / 1e9:.0f} GB/s", ""
    cases = [case for case in CASES if bench.wants(case.name)]
    with ExitStack() as stack:
        waiting = [
            stack.enter_context(bench.weightless(bench.config(case.shape), **_settings(case)))
            for case in cases
        ]
        if not bench.launcher:
            _compile_side_by_side(bench, cases)
        for case, (server, gate) in zip(cases, waiting, strict=True):
            config = bench.config(case.shape)
            stored, read = _weight_bytes(config, case.quantize)
            if stored + WORKING_BYTES > bench.free_bytes() and not bench.launcher:
                yield case.name, f"skipped, since its weights take {stored / 1e9:.0f} GB", ""
                continue
            gate.touch()
            try:
                with serving(server) as url:
                    for context in case.contexts:
                        rate = _decoding_rate(bench, url, config, context)
                        share = rate * (read + _history_bytes(config, context)) / bandwidth
                        figure = f"{rate:.0f} tokens/s, {share:.0%} of the bandwidth"
                        goal = "70%" * (case is CASES[0])
                        yield f"{case.name}, decoding at {context} tokens", figure, goal
                    for load in case.loads:
                        seconds = _seconds(partial(_serve, bench, url, config, load), load.trials)
                        yield f"{case.name}, {load.name}", _figure(bench, load, seconds), load.goal
            except Exception as error:
                yield failure(case.name, error)
    for shape, loads in IN_TRANSFORMERS.items():
        if bench.wants(name := f"{shape} in transformers"):
            yield from _in_transformers(bench, name, bench.config(shape), loads)


def _settings(case: Case) -> dict[str, Any]:
    return {"speculate": 0, "quantize": case.quantize} | case.settings


def _compile_side_by_side(bench: Bench, cases: Sequence[Case]) -> None:
    """Fill Triton's cache from short models of the same widths, since a start uses one core."""

    def start(config: Any, case: Case) -> None:
        with bench.weightless(config, **_settings(case), **small_pools(config)) as (server, gate):
            gate.touch()
            server.wait_for("Ready in")

    with bench.side_by_side() as threads:  # a failure will show again in the whole model
        for case in cases:
            if not case.settings:
                threads.submit(start, bench.config(case.shape, layers=1), case)


def _seconds(work: Callable[[], object], trials: int) -> float:
    times = []
    for _ in range(trials):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _bandwidth(bench: Bench) -> float:
    numbers = torch.ones(bench.sized(1 << 30), device="cuda")
    return numbers.nbytes / _seconds(lambda: float(numbers.sum()), trials=21)


def _weight_bytes(config: Any, quantize: str) -> tuple[float, float]:
    """Those that a server holds, and those that it reads for one token."""
    each = {"none": 2, "int8": INT8_BYTES, "int4": int4_bytes(None, torch.float16)}[quantize]
    stored = read = 0.0
    for name, shape in weight_shapes(config).items():
        size = math.prod(shape) * (each if ".layers." in name else 2)
        stored += size
        if "embed" not in name:
            read += size * (config.num_experts_per_tok / shape[0] if ".experts." in name else 1)
    return stored, read


def _history_bytes(config: Any, context: int) -> int:
    """Of the keys and values in the layers that see them all."""
    kinds = getattr(config, "layer_types", None)
    layers = kinds.count("full_attention") if kinds else config.num_hidden_layers
    return int(4 * layers * config.num_key_value_heads * config.head_dim * context)


def _decoding_rate(bench: Bench, url: str, config: Any, context: int) -> float:
    (prompt,) = random_prompts(config, 1, bench.sized(context))
    parameters = {"max_new_tokens": bench.sized(128), "ignore_eos": True, "details": True}
    (sample,) = send(url, [{"inputs": prompt, "parameters": parameters}])
    return 1000 / float(statistics.median(sample.reply["details"]["timings"]["token_ms"][1:]))


def _figure(bench: Bench, load: Load, seconds: float) -> str:
    if load.new_tokens <= 1 and load.clients == 1:
        return f"{1000 * seconds:.{0 if load.new_tokens else 1}f} ms"
    rate = bench.sized(load.clients) * bench.sized(load.new_tokens or load.texts) / seconds
    return f"{rate:,.0f} {'tokens' if load.new_tokens else 'texts'}/s"


def _serve(bench: Bench, url: str, config: Any, load: Load) -> None:
    clients, length = bench.sized(load.clients), bench.sized(load.prompt_tokens)
    if is_encoder(config):
        texts = [random_texts(bench.sized(load.texts), length) for _ in range(clients)]
        count_events(
            url, "/v1/embeddings", [{"input": x, "encoding_format": "base64"} for x in texts]
        )
        return
    parameters = {"max_new_tokens": bench.sized(load.new_tokens), "ignore_eos": True} | load.options
    prompts = random_prompts(config, clients, length)
    count_events(
        url, "/generate_stream", [{"inputs": x, "parameters": parameters} for x in prompts]
    )


def _in_transformers(bench: Bench, name: str, config: Any, loads: Sequence[Load]) -> Figures:
    with torch.device("cuda"):
        model = model_class(config).from_config(config, dtype=bench.dtype).eval()

    def run(load: Load) -> None:
        count = bench.sized(load.new_tokens)
        prompts = random_prompts(config, bench.sized(load.clients), bench.sized(load.prompt_tokens))
        ids = torch.tensor(prompts).to("cuda")
        limits = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        model.generate(ids, attention_mask=torch.ones_like(ids), **limits, **load.options).cpu()

    for load in loads:
        run(load)  # whole, since a library may plan its attention anew for each length
        seconds = _seconds(partial(run, load), trials=1)
        yield f"{name}, {load.name}", _figure(bench, load, seconds), ""
