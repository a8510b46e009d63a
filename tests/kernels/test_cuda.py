"""The CUDA path. Without a GPU, Triton's interpreter runs the kernel and steps run ungraphed."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from tests.kernels.cases import attend
from tests.serving import serve, together
from tokenmill.kernels.interface import Attention
from tokenmill.kernels.reference import ReferenceKernels

pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ATTENTIONS = {
    "grouped": {},
    "window": {"window": 20},
    "biased": {"causal": False, "bias": torch.linspace(-2, 2, 6 * 9, device=DEVICE).view(6, 9)},
    "cross": {"causal": False, "cross": True},
}


def cuda_kernels(dtype=torch.float32):
    from tokenmill.kernels.cuda.kernels import CudaKernels

    return CudaKernels(DEVICE, dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 1e-2)])
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention_equals_the_reference(kind, dtype, tolerance):
    attention, shapes = Attention(6, 2, 20, 0.2, **ATTENTIONS[kind]), [(1, 1), (1, 130), (37, 90)]
    expected = attend(ReferenceKernels(DEVICE, dtype), attention, shapes)
    torch.testing.assert_close(
        attend(cuda_kernels(dtype), attention, shapes), expected, atol=tolerance, rtol=0
    )


def test_it_compiles_for_a100_and_h100():
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-m", "tests.kernels.compile_ahead"], env=variables, check=True)


@pytest.mark.parametrize("variant", ["mistral-window", "t5"])
def test_padded_steps_give_the_reference_answers(shared, checkpoint, monkeypatch, variant):
    cases = [
        ([5, 6, 7 + i] * (i + 1), {"num_beams": 3 if i else 1, "max_new_tokens": 4})
        for i in range(3)
    ]
    plain = shared(checkpoint(variant), quantize="none")
    expected = [plain.ids(ids, **options) for ids, options in cases]
    monkeypatch.setattr("tokenmill.backends.paged.choose_kernels", lambda *_: cuda_kernels())
    with serve(checkpoint(variant), max_batch_total_tokens=200) as client:
        assert "Triton" in client.get("/info").json()["runtime"]
        assert (
            together(*(partial(client.ids, ids, **options) for ids, options in cases)) == expected
        )


@pytest.mark.parametrize("broken", [lambda queries, *_: queries, lambda *_: 1 / 0])
def test_a_fast_path_that_fails_its_check_is_given_up(monkeypatch, caplog, broken):
    kernels, attention = cuda_kernels(), Attention(2, 1, 8, 0.3)
    monkeypatch.setattr("tokenmill.kernels.cuda.kernels.attend", broken)
    kernels.self_check([attention])
    assert "Using the reference kernels" in caplog.text
    expected = attend(ReferenceKernels(DEVICE), attention, [(3, 9)])
    torch.testing.assert_close(attend(kernels, attention, [(3, 9)]), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fast_path_passes_its_check_on_mistrals_shape(dtype):
    (kernels := cuda_kernels(dtype)).self_check([Attention(32, 8, 128, 128**-0.5)])
    assert kernels.fast
