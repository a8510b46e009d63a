"""Decoding one stream reads every weight once a token. How near is that to the memory's speed?

It runs on random weights, on the GPU if there is one. The larger shapes need 9 GB on a CPU.
Usage: python -m benchmarks.bandwidth [shape_1b] [shape_7b] [shape_experts]
"""

import math
import statistics
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, MistralConfig, Qwen3MoeConfig

from benchmarks.direct import step_times
from benchmarks.trials import Figures, interleaved, report
from tokenmill.backends.decoder import DecoderBackend
from tokenmill.contracts import Request, Sampling
from tokenmill.models.checkpoint import Checkpoint
from tokenmill.models.sources import Weights
from tokenmill.settings import Settings

PROBE_BYTES = 2 << 30  # far more than any cache holds


class RandomCheckpoint(Checkpoint):
    """A config with random weights, which are never on a disk."""

    def shapes(self) -> dict[str, torch.Size]:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(self.config)
        return {name: tensor.shape for name, tensor in model.state_dict().items()}

    def open_weights(self) -> Weights:
        @cache
        def random(shape: torch.Size) -> Tensor:
            return 0.02 * torch.randn(shape, dtype=torch.bfloat16) + (len(shape) == 1)

        return Weights({name: (x, partial(random, x)) for name, x in self.shapes().items()})


def _measure(name: str, config: Any) -> Figures:
    settings = Settings(speculate=0, max_total_tokens=256, max_batch_total_tokens=256)
    checkpoint = RandomCheckpoint(name, Path(), config, {})
    backend = DecoderBackend(checkpoint, settings)
    read_shapes = [
        (config.num_experts_per_tok, *shape[1:]) if ".experts." in key else shape
        for key, shape in checkpoint.shapes().items()
        if "embed_tokens" not in key
    ]
    bytes_per_token = sum(map(math.prod, read_shapes)) * backend.network.kernels.weight_bytes(None)
    probe = torch.ones(PROBE_BYTES // 4, device=backend.network.kernels.device)

    def read(trial: int) -> float:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            float(probe.sum())
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def decode(trial: int) -> float:
        return statistics.median(
            step_times(backend, [Request([trial + 1] * 8, 16, search=Sampling(trial, 1.0))])[1:]
        )

    times = interleaved({"read": read, "decode": decode}, 5)
    peak, reached = PROBE_BYTES / times["read"], bytes_per_token / times["decode"]
    figure = f"{1 / times['decode']:.1f} tokens/s, {reached / peak:.0%} of {peak / 1e9:.0f} GB/s"
    yield f"{name}, {backend.description}", figure, "80%"


def shape_1b() -> Figures:
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    return _measure("Llama-3.2-1B", config)


def shape_7b() -> Figures:
    return _measure("Mistral-7B", MistralConfig())


def shape_experts() -> Figures:
    config = Qwen3MoeConfig(num_hidden_layers=12, head_dim=128, norm_topk_prob=True)
    return _measure("12 of Qwen3-30B-A3B's 48 layers", config)


def main() -> None:
    report(shape_1b, shape_7b, shape_experts)


if __name__ == "__main__":
    main()
