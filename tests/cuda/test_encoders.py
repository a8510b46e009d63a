"""Encoders on the card give the vectors and scores that they give on the CPU."""

import numpy as np
import pytest

from tests.cuda.test_answers import ON_A_GPU, SMALL
from tests.encoders import models
from tokenmill import LLM
from tokenmill.backends import encoder

pytestmark = pytest.mark.gpu
TEXTS = models.TEXTS[1:4]  # the longest has tall tiles, and the others have short ones
PRETENDED = ["mpnet", "modernbert", "deberta", "qwen3"]
VARIANTS = [*models.OURS, *models.CAUSAL] if ON_A_GPU else PRETENDED
ON_CARD = {"device": "cuda", "dtype": "float32"}


@pytest.mark.parametrize("variant", [*VARIANTS, "electra"])
def test_vectors(variant, tmp_path, monkeypatch):
    monkeypatch.setitem(encoder.STEP_WORK, "cuda", 1)  # a step for each layer
    two_layers = {} if variant == "distilbert" else {"num_hidden_layers": 2}
    folder = models.save(variant, tmp_path, **two_layers)
    models.write_modules(folder, models.pooling("mean_tokens", "max_tokens"))
    with LLM(folder, device="cpu", quantize="none") as cpu, LLM(folder, **ON_CARD) as gpu:
        assert ("transformers" if variant == "electra" else "Triton") in gpu.info.runtime
        np.testing.assert_allclose(gpu.embed(TEXTS), cpu.embed(TEXTS), atol=2e-3)


def test_a_reranker_beside_a_pool_that_fills_the_card(checkpoint, beside):
    settings = SMALL | ON_CARD | {"dtype": "float16", "max_batch_total_tokens": None}
    reranker = beside["rerank_model_id"]
    with LLM(
        checkpoint("mistral"), rerank_model_id=reranker, enforce_eager=True, **settings
    ) as gpu:
        assert "cuda" in gpu.info.models[1].runtime
        scores = models.in_given_order(gpu.rerank("tea", TEXTS))
    with LLM(reranker, device="cpu", quantize="none") as cpu:
        assert scores == pytest.approx(models.in_given_order(cpu.rerank("tea", TEXTS)), abs=0.01)
