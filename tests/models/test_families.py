"""Every family, in float32, against transformers on the same random weights."""

import shutil
from pathlib import Path

import pytest
import torch

from tests import oracle, tiny
from tests.models.logits import PROMPT, assert_same_logprobs, served
from tokenmill.models import families


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_logits_tokens_and_beams_equal_transformers(checkpoint, variant):
    folder = checkpoint(variant)
    backend = "decoder" if variant in tiny.DECODERS else "seq2seq"
    with served(folder, quantize="none") as client:
        chosen = client.get("/info").json()["backend"]
        assert chosen == ("transformers" if variant in tiny.OTHERS else backend)
        assert_same_logprobs(client, folder, 2e-4)
        assert client.ids(PROMPT, num_beams=1) == oracle.generate(folder, PROMPT)[0][0]
        oracle.assert_same_beams(client, folder, PROMPT, num_beams=3)


@pytest.mark.parametrize(
    "variant",
    [
        "mistral-window",
        "qwen3",
        "phi3",
        "t5-gated",
        "mbart",
        "bart",
        "gemma2",
        "gemma3",
        "gpt2",
        "granite",
        "ministral3",
    ],
)
@pytest.mark.parametrize("weights", ["int8", "rotated int8"])
def test_int8_stays_close(checkpoint, variant, weights, monkeypatch):
    formats = pytest.importorskip("tokenmill.kernels.cpu.formats")
    monkeypatch.setattr("tokenmill.kernels.cpu.recorder.FASTEST", formats.FORMATS[weights])
    with served(checkpoint(variant)) as client:
        assert "int8" in client.get("/info").json()["runtime"]
        # Rounding is relative, and the random Gemmas' logits are spread twice as wide.
        most = 0.6 if "gemma" in variant else 0.3
        coarser = formats.IN_PAIRS and weights == "rotated int8"  # as only towers are rounded
        assert_same_logprobs(client, checkpoint(variant), most * (1.5 if coarser else 1))


def test_rmsnorm_is_detected_from_the_weights_and_keeps_its_scales(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("bart"), tmp_path / "rms")
    network = oracle.reference.__wrapped__(folder)
    for parent in list(network.modules()):
        for name, norm in parent.named_children():
            if isinstance(norm, torch.nn.LayerNorm):
                setattr(parent, name, torch.nn.RMSNorm(tiny.WIDTH, eps=1e-6))
                getattr(parent, name).weight = norm.weight
    tiny.edit_weights(
        folder,
        lambda weights: {
            name.replace(".weight", ".scale") if "norm" in name else name: tensor
            for name, tensor in weights.items()
            if not ("norm" in name and name.endswith(".bias"))
        },
    )
    with served(folder, quantize="none") as client:
        assert_same_logprobs(client, network, 2e-4)
        oracle.assert_same_beams(client, network, PROMPT, num_beams=4)


def test_each_request_forces_its_own_language(shared, checkpoint):
    folder = checkpoint("m2m_100")
    client = shared(folder, quantize="none")
    for code in ("▁w1", "▁w2"):
        expected = oracle.generate(
            folder, PROMPT, forced_bos_token_id=tiny.token(code), num_beams=5, early_stopping=True
        )
        assert client.ids(PROMPT, forced_bos_token=code) == expected[0][0]
    assert "forced_bos_token" in client.refusal(PROMPT, forced_bos_token="xx_Latn")


def test_a_new_family_is_one_file(checkpoint, monkeypatch):
    folder = Path(__file__).with_name("new_family")
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(folder)])
    with served(checkpoint("gemma"), quantize="none") as client:
        assert client.get("/info").json()["backend"] == "decoder"
        assert_same_logprobs(client, checkpoint("gemma"), 2e-4)
