"""Log-probabilities and embeddings from a crowded server, against transformers' in float32."""

import shutil
import threading
from collections.abc import Callable
from concurrent.futures import as_completed
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.gpu.bench import FAILED, Bench, failure, serving, small_pools, title
from benchmarks.random_models import (
    is_encoder,
    model_class,
    random_prompts,
    random_texts,
    save_random,
)
from benchmarks.trials import Figures, send
from tokenmill.kernels.low_bit import to_int4

# A shape, its layers and QUANTIZE. Few layers fit any card in float32. The slowest come first.
CASES = (
    ("Qwen3-30B-A3B", 2, "none"),
    ("Qwen3.5-9B", 4, "none"),
    ("Gemma-4-31B", 2, "none"),
    ("gpt-oss-20b", 2, "none"),
    ("Mistral-7B", 4, "int4"),
    ("Mistral-7B", 4, "int8"),
    ("Mistral-7B", 4, "none"),
    ("Qwen3-8B", 4, "none"),
    ("T5-large", 4, "none"),
    ("BART-large", 4, "none"),
    ("BERT-base", 12, "none"),
)
# The mean error may be twice that of transformers in 16 bits, or this much. For int4, whose own
# rounding would hide a fault, transformers gets the rounded weights too.
FLOORS = {"none": 0.002, "int4": 0.002, "int8": 0.1}

Oracle = Callable[[Any], Any]  # gives a model of transformers the same work
_one_model = threading.Lock()  # in this process, for its memory and for torch's default type


def correctness(bench: Bench) -> Figures:
    with bench.side_by_side() as threads:
        names = {
            threads.submit(_compare, bench, shape, layers, quantize): name
            for shape, layers, quantize in CASES
            if bench.wants(name := title(shape, quantize))
        }
        for done in as_completed(names):
            try:
                error, most = done.result()
            except Exception as reason:
                yield failure(names[done], reason)
            else:
                verdict = "" if error <= most else f", {FAILED}"
                yield f"{names[done]}: mean error", f"{error:.4f}{verdict}", f"{most:.4f}"


def _compare(bench: Bench, shape: str, layers: int, quantize: str) -> tuple[float, float]:
    """The mean error, and its limit."""
    with _one_model:
        config = bench.config(shape, layers)
        folder = save_random(config, bench.folder(), "cuda")
        bench.free_bytes()
    with (
        bench.process(folder, quantize=quantize, **small_pools(config)) as server,
        serving(server) as url,
    ):
        ours, oracle = (
            _embedded(bench, url, folder) if is_encoder(config) else _generated(bench, url, config)
        )
    with _one_model:
        exact, narrow = (
            oracle(_model(folder, config, dtype, quantize))
            for dtype in (torch.float32, bench.dtype)
        )
        bench.free_bytes()
    shutil.rmtree(folder)
    return abs(ours - exact).mean(), max(FLOORS[quantize], 2 * abs(narrow - exact).mean())


@torch.no_grad()
def _model(folder: Path, config: Any, dtype: torch.dtype, quantize: str) -> Any:
    model = model_class(config).from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    model = model.to("cuda").eval()
    for name, weight in model.named_parameters():
        if quantize == "int4" and name.endswith("_proj.weight"):
            weight.copy_(to_int4(weight, weight.device).to_dense())
    return model


def _generated(bench: Bench, url: str, config: Any) -> tuple[Any, Oracle]:
    """The longest prompt exceeds a step and a window."""
    lengths = (1, 17, 130, 500) if config.is_encoder_decoder else (1, 17, 130, 700, 2500)
    prompts = [random_prompts(config, 1, bench.sized(length))[0] for length in lengths]
    count = bench.sized(48)
    parameters = {"max_new_tokens": count + 1, "ignore_eos": True, "num_beams": 1, "details": True}
    samples = send(
        url, [{"inputs": ids, "parameters": parameters} for ids in prompts], len(prompts)
    )
    tokens = [
        sample.reply["details"]["tokens"][:count] for sample in samples
    ]  # BART forces its last
    outputs = [[token["id"] for token in row] for row in tokens]
    ours = np.array([token["logprob"] for row in tokens for token in row])
    return ours, partial(_logprobs, prompts, outputs)


@torch.inference_mode()
def _logprobs(prompts: list[list[int]], outputs: list[list[int]], model: Any) -> Any:
    found = []
    for prompt, output in zip(prompts, outputs, strict=True):
        if model.config.is_encoder_decoder:
            decoded = _on_card([model.config.decoder_start_token_id, *output[:-1]])
            logits = model(_on_card(prompt), decoder_input_ids=decoded).logits
        else:
            logits = model(_on_card(prompt + output[:-1]), logits_to_keep=len(output)).logits
        found += logits[0].float().log_softmax(1).gather(1, _on_card(output).T)[:, 0].tolist()
    return np.array(found)


def _embedded(bench: Bench, url: str, folder: Path) -> tuple[Any, Oracle]:
    """The vectors are scaled so that their numbers are near 1."""
    texts = [random_texts(1, bench.sized(length))[0] for length in (1, 17, 130, 500)]
    (sample,) = send(url, [{"input": texts}], path="/v1/embeddings")

    def scaled(vectors: Any) -> Any:
        return vectors / np.sqrt(np.square(vectors).mean(1, keepdims=True))

    @torch.inference_mode()
    def oracle(model: Any) -> Any:
        tokens = transformers.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
        means = [model(_on_card(ids)).last_hidden_state[0].float().mean(0) for ids in tokens]
        return scaled(np.array([mean.tolist() for mean in means]))

    return scaled(np.array([each["embedding"] for each in sample.reply["data"]])), oracle


def _on_card(ids: list[int]) -> torch.Tensor:
    return torch.tensor([ids]).to("cuda")
