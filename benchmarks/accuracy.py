"""How far each CPU weight format strays from transformers in float32, on English prose.

Usage: python -m benchmarks.accuracy
"""

from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.direct import step_times
from benchmarks.workloads import prose, tokenizer_of
from tokenmill.backends.base import Backend
from tokenmill.contracts import Request
from tokenmill.kernels.cpu.formats import FORMATS
from tokenmill.runtime.scoring import PromptScores
from tokenmill.service.model import load_model
from tokenmill.settings import Settings

PASSAGE = 512  # tokens


def _logprobs(backend: Backend[Any], ids: list[int]) -> Tensor:
    """The whole distribution after each token but the last, of which a reply shows only the top."""
    logits, score = [], PromptScores.score

    def keep(scores: PromptScores, rows: Tensor, to_logits: Callable[[Tensor], Tensor]) -> None:
        logits.append(to_logits(rows).clone())
        score(scores, rows, to_logits)

    with patch.object(PromptScores, "score", keep):
        step_times(backend, [Request(ids, 1, prompt_logprobs=True)])
    return torch.cat(logits)[: len(ids) - 1].log_softmax(1)


@torch.inference_mode()
def divergences(size: str, formats: Sequence[str], tokens: int = 4096) -> dict[str, float]:
    """Each format's mean KL divergence, for the SmolLM2 of this size."""
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    ids = tokenizer_of(name)(prose(), verbose=False).input_ids
    passages = [ids[start : start + PASSAGE] for start in range(0, tokens, PASSAGE)]
    oracle = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact = [oracle(torch.tensor([each])).logits[0, :-1].log_softmax(1) for each in passages]
    del oracle
    means = dict.fromkeys(formats, 0.0)
    for weights in formats:
        with patch("tokenmill.kernels.cpu.recorder.FASTEST", FORMATS[weights]):
            backend = load_model(Settings(model_id=name, device="cpu")).backend
        for passage, expected in zip(passages, exact, strict=True):
            terms = expected.exp() * (expected - _logprobs(backend, passage))
            means[weights] += float(terms.sum(1).mean()) / len(passages)
    return means


if __name__ == "__main__":
    print("| Model |", " | ".join(FORMATS), "|\n" + "|---" * (len(FORMATS) + 1) + "|")
    for size in ("135M", "360M", "1.7B"):
        cells = [f"{mean:.4f}" for mean in divergences(size, [*FORMATS]).values()]
        print(f"| SmolLM2-{size} |", " | ".join(cells), "|", flush=True)
