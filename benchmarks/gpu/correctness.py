"""Log-probabilities from a crowded server, against those of transformers in float32."""

from typing import Any

import numpy as np
import torch

from benchmarks.gpu.bench import Bench
from benchmarks.random_models import random_prompts
from benchmarks.trials import Figures, send

LAYERS = 4  # few enough for float32 on any card
# The mean error may be twice that of transformers in 16 bits, or this much.
FLOORS = {"none": 0.002, "int8": 0.1}


def correctness(bench: Bench) -> Figures:
    for name, kinds in {
        "Mistral": ("none", "int8"),
        "Qwen3": ("none",),
        "T5": ("none",),
        "BART": ("none",),
    }.items():
        config = bench.config(name, LAYERS)
        folder = bench.checkpoint(config)
        lengths = (1, 17, 130, 500) if config.is_encoder_decoder else (1, 17, 130, 700, 5000)
        prompts = [random_prompts(config, 1, bench.sized(length))[0] for length in lengths]
        count = bench.sized(24)
        parameters = {
            "max_new_tokens": count + 1,
            "ignore_eos": True,
            "num_beams": 1,
            "details": True,
        }
        bodies = [{"inputs": ids, "parameters": parameters} for ids in prompts]
        for quantize in kinds:
            with bench.server(folder, quantize=quantize, max_batch_total_tokens=8192) as url:
                samples = send(url, bodies, len(bodies))
            # BART's last token is forced.
            tokens = [sample.reply["details"]["tokens"][:count] for sample in samples]
            outputs = [[token["id"] for token in row] for row in tokens]
            ours = np.array([token["logprob"] for row in tokens for token in row])
            exact, narrow = (
                _logprobs(bench.model(folder, config, dtype), prompts, outputs)
                for dtype in (torch.float32, bench.dtype)
            )
            error = abs(ours - exact).mean()
            most = max(FLOORS[quantize], 2 * abs(narrow - exact).mean())
            yield f"{name}'s shape, QUANTIZE={quantize}: mean error", f"{error:.4f}", f"{most:.4f}"
            if not error <= most:
                raise RuntimeError(f"{name}'s log-probabilities are wrong")


@torch.inference_mode()
def _logprobs(model: Any, prompts: list[list[int]], outputs: list[list[int]]) -> Any:
    found = []
    for prompt, output in zip(prompts, outputs, strict=True):
        if model.config.is_encoder_decoder:
            decoded = _on_card([model.config.decoder_start_token_id, *output[:-1]])
            logits = model(_on_card(prompt), decoder_input_ids=decoded).logits
        else:
            logits = model(_on_card(prompt + output[:-1]), logits_to_keep=len(output)).logits
        found += logits[0].float().log_softmax(1).gather(1, _on_card(output).T)[:, 0].tolist()
    return np.array(found)


def _on_card(ids: list[int]) -> torch.Tensor:
    return torch.tensor([ids]).to("cuda")
