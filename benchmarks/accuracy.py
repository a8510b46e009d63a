"""How far each CPU weight format strays from transformers in float32, on English prose.

Usage: python -m benchmarks.accuracy [MODEL ...]. The Q4_K_M files are those that `compare` makes.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.direct import step_times
from benchmarks.peers import CACHE
from benchmarks.workloads import EXPERTS, prose, tokenizer_of
from tokenmill.backends.base import Backend
from tokenmill.contracts import Request
from tokenmill.kernels.cpu.formats import FASTEST, FORMATS
from tokenmill.runtime.sampler import PromptScores
from tokenmill.service.model import load_model
from tokenmill.settings import Settings

TOKENS, PASSAGE = 4096, 512
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
MODELS |= {"gpt2": "openai-community/gpt2", "distilgpt2": "distilbert/distilgpt2"}
MODELS["granite"] = EXPERTS
COLUMNS = ("int8", "rotated int8", "int4", "Q4_K_M")


def _logprobs(backend: Backend[Any], ids: list[int]) -> Tensor:
    """The whole distribution after each token but the last, of which a reply shows only the top."""
    logits, score = [], PromptScores.score

    def keep(scores: PromptScores, hidden: Tensor, logits_of: Any, *others: Any) -> None:
        logits.append(logits_of(slice(0, len(hidden))).clone())
        score(scores, hidden, logits_of, *others)

    with patch.object(PromptScores, "score", keep):
        step_times(backend, [Request(ids, 1, prompt_logprobs=True)])
    return torch.cat(logits)[: len(ids) - 1].log_softmax(1)


def _gguf_file(model: str) -> Path:
    return CACHE / f"{model.partition('/')[2]}-Q4_K_M.gguf"


def _load(model: str, weights: str) -> Backend[Any]:
    settings = Settings(
        model_id=str(_gguf_file(model)) if weights == "Q4_K_M" else model,
        device="cpu",
        quantize="int4" if weights == "int4" else "auto",
    )
    int8 = FORMATS[weights] if weights.endswith("int8") else FASTEST
    with patch("tokenmill.kernels.cpu.recorder.FASTEST", int8):
        return load_model(settings).backend


@torch.inference_mode()
def divergences(
    model: str,
    formats: Sequence[str],
    tokens: int = TOKENS,
    length: int = PASSAGE,
    oracle: Any = None,
) -> dict[str, float]:
    """Each format's mean KL divergence, for one of MODELS, in passages of that length.

    `oracle` is transformers' model in float32, if the caller has loaded it.
    """
    name = MODELS[model]
    ids = tokenizer_of(name)(prose(), verbose=False).input_ids
    passages = [ids[start : start + length] for start in range(0, tokens, length)]
    oracle = oracle or AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact = [oracle(torch.tensor([each])).logits[0, :-1].log_softmax(1) for each in passages]
    del oracle
    means = dict.fromkeys(formats, 0.0)
    for weights in formats:
        backend = _load(name, weights)
        for passage, expected in zip(passages, exact, strict=True):
            terms = expected.exp() * (expected - _logprobs(backend, passage))
            means[weights] += float(terms.sum(1).mean()) / len(passages)
    return means


def main() -> None:
    headings = [*COLUMNS, *(f"{each}, as one passage" for each in COLUMNS[:2])]
    print("| Model |", " | ".join(headings), "|\n" + "|---" * (len(headings) + 1) + "|")
    for model in sys.argv[1:] or MODELS:
        means = divergences(model, COLUMNS if _gguf_file(MODELS[model]).exists() else COLUMNS[:-1])
        if AutoConfig.from_pretrained(MODELS[model]).max_position_embeddings > TOKENS:
            deep = divergences(model, COLUMNS[:2], length=TOKENS)
            means |= zip(headings[-2:], deep.values(), strict=True)
        cells = [f"{means[heading]:.4f}" if heading in means else "" for heading in headings]
        print(f"| {MODELS[model]} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
