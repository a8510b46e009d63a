"""The check at start-up passes right kernels, and gives up ones that are 2% wrong."""

from dataclasses import replace

import pytest
import torch

from tests.cuda.test_kernels import cuda_kernels
from tests.kernels.cases import expert_weights, mixture
from tests.serving import serve
from tokenmill.kernels.interface import Activation, Attention, Norm, Rotary
from tokenmill.kernels.ranking import Ranking

pytestmark = pytest.mark.gpu


def parts(kernels):
    angles = torch.randn(9, 16).cuda()
    return [
        Norm(torch.ones(1, 64).cuda(), 1e-5),
        Activation("silu", gated=True),
        Attention(2, 1, 32, 32**-0.5, window=4096),
        Rotary(torch.stack([angles.cos(), angles.sin()], dim=1), 32),
        kernels.pack(torch.randn(40, 64), torch.randn(40)),
        mixture(kernels, *expert_weights(3, "floats")),
    ]


def too_large(right):
    return lambda *operands, **named: right(*operands, **named) * 1.02


def attending(change):
    return lambda right: lambda x, cache, shape, batch: right(x, cache, change(shape), batch)


class Unfiltered(Ranking):
    def keep_nucleus(self, scores, masses):
        pass


class DrawsEarly(Ranking):
    def draw(self, scores, uniforms):
        return super().draw(scores[:, :8192], uniforms)


@pytest.mark.parametrize("int8", [False, True])
def test_right_kernels_are_kept(dtype, int8):
    kernels = cuda_kernels(dtype, int8)
    assert kernels.checked(parts(kernels)) is kernels


@pytest.mark.parametrize(
    ("operation", "spoil"),
    [
        *[(name, too_large) for name in ("norm", "activate", "attend", "linear", "logits")],
        ("rotate_and_store", too_large),
        ("mix_experts", too_large),
        ("attend", attending(lambda shape: replace(shape, scale=shape.scale * 1.02))),
        ("attend", attending(lambda shape: replace(shape, window=0))),
        ("attend", lambda right: lambda x, *_: x * torch.nan),
        ("ranking", lambda right: lambda _: Unfiltered()),
        ("ranking", lambda right: lambda _: DrawsEarly()),
        ("norm", lambda right: lambda *_: 1 / 0),
    ],
)
def test_wrong_kernels_are_given_up(monkeypatch, caplog, operation, spoil):
    kernels = cuda_kernels("float16")
    monkeypatch.setattr(kernels, operation, spoil(getattr(kernels, operation)))
    assert "Triton" not in kernels.checked(parts(kernels)).description
    assert "Using the reference kernels" in caplog.text


@pytest.mark.parametrize("quantize", ["none", "int8"])
def test_a_server_whose_kernels_fail_answers_rightly_without_them(
    shared, checkpoint, monkeypatch, quantize
):
    monkeypatch.setattr("tokenmill.kernels.cuda.rows.activate", lambda x, _: x)
    folder, prompt = checkpoint("mistral"), [5, 6, 7]
    expected = shared(folder, quantize="none").tokens(prompt, max_new_tokens=3)
    options = {"dtype": "float32", "quantize": quantize, "max_batch_total_tokens": 99}
    with serve(folder, device="cuda", **options) as client:
        assert "Triton" not in client.get("/info").json()["runtime"]
        near = pytest.approx(
            [x["logprob"] for x in expected], abs=0.1 if quantize == "int8" else 1e-4
        )
        assert [x["logprob"] for x in client.tokens(prompt, max_new_tokens=3)] == near
