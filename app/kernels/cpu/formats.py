"""The weight formats of the CPU kernels. Each `Linear` names one."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from . import matmul
from .instructions import Operation
from .target import GROUP, PANEL


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """A layout of weights, with the two operations that multiply by it."""

    name: str
    pack: Callable[[Tensor], Tensor]  # to [panels, groups, bytes]
    weight_bytes: float  # for each weight, scales included
    panel: int  # columns in one task of the product
    quantize: Operation  # rounds the activations
    quantized_width: Callable[[int], int]  # floats that a row then takes, for a number of groups
    multiply: Operation


INT8 = WeightFormat(
    "int8",
    matmul.pack_weight,
    weight_bytes=1 + 2 / GROUP,
    panel=PANEL,
    quantize=Operation.QUANTIZE,
    quantized_width=lambda groups: groups * GROUP // 2 + 1,
    multiply=Operation.MATMUL,
)
FORMATS = {each.name: each for each in (INT8,)}
