"""The compiled rounding of weights, against the same steps in torch."""

import pytest
import torch
from torch.nn.functional import pad

pytest.importorskip("numba")
from tokenmill.kernels.cpu.formats import INT8, ROTATED
from tokenmill.kernels.cpu.rotated import WEIGHT_OFFSET
from tokenmill.kernels.cpu.target import GROUP, PANEL
from tokenmill.kernels.matrices import hadamard


def unpacked(kind, weights):
    """The whole numbers as [rows, groups, GROUP], and the scales as [rows, groups, 1]."""
    codes, scales = kind.pack([weights], threads=2)[0].split(PANEL * GROUP, dim=2)
    codes = (codes - WEIGHT_OFFSET * (kind is ROTATED)).view(torch.int8)
    codes = codes.unflatten(2, (-1, PANEL, 4 if kind is ROTATED else 2)).permute(0, 3, 1, 2, 4)
    scales = scales.contiguous().view(torch.bfloat16).transpose(1, 2).flatten(0, 1)
    return codes.flatten(3).flatten(0, 1).float(), scales[..., None].float()


@pytest.mark.parametrize("kind", [INT8, ROTATED], ids=lambda kind: kind.name)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 1), (64, 128), (4099, 200)])
def test_each_weight_goes_to_its_nearest_step(kind, dtype, shape):
    # Sums of these are exact in any order. A transposed matrix is not contiguous.
    weights = (torch.randint(-250, 250, shape[::-1]).T * 2.0**-9).to(dtype)
    weights[3::7] = 0
    groups = pad(weights.float(), (0, -shape[1] % GROUP, 0, -shape[0] % PANEL))
    groups = groups.unflatten(1, (-1, GROUP))
    groups = groups @ hadamard() / 8 if kind is ROTATED else groups
    steps = (groups.abs().amax(2, keepdim=True) / 127).clamp(min=1e-30).bfloat16().float()
    codes, scales = unpacked(kind, weights)
    assert torch.equal(scales, steps)
    assert torch.equal(codes, (groups / steps).round())


@pytest.mark.parametrize("kind", [INT8, ROTATED], ids=lambda kind: kind.name)
@pytest.mark.parametrize("bits", [0x7F800000, 0x7FC00000, -1], ids=["inf", "nan", "all ones"])
def test_a_weight_that_is_no_number_spoils_its_own_scale(kind, bits):
    weights = torch.randn(PANEL, 2 * GROUP)
    weights.view(torch.int32)[2, GROUP + 5] = bits
    assert (~unpacked(kind, weights)[1].isfinite()).nonzero().tolist() == [[2, 1, 0]]
