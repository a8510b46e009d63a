"""The weight formats of the CPU kernels. Each `Linear` names one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..low_bit import BLOCK, FITTED, LAYOUTS, Layout, LowBit, groups_in
from ..matrices import WEIGHTS_AT_ONCE, Matrix, in_parallel, row_runs
from .instructions import Operation
from .low_bit import ROUNDED_BLOCK_BYTES, low_bit_product
from .packing import write_int8
from .panels import group_bytes, write_panels
from .rotated import ROUNDED_BYTES, rotated_pair_product, rotated_product
from .rows import quantize, quantize_blocks, quantize_rotated
from .simd import Builder
from .target import BYTE_PRODUCTS, GROUP, IN_PAIRS, PAIRS_PAY, PANEL
from .tiles import GROUP_BYTES, Product, float_product, int8_product
from .unpacking import zero_of


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """A layout of weights as [panels, groups, bytes], and how to multiply by it."""

    name: str
    group: int  # inputs
    group_bytes: int
    write: Callable[[Any, Tensor], None]  # some rows of a matrix, into their panels
    product: Callable[[Builder, Product], None]  # emits the code that multiplies by one panel
    rounding: Operation | None = None  # of the activations
    rounded_width: Callable[[int], int] = int  # floats that a row then takes, for so many inputs
    settings: Mapping[str, int] = field(default_factory=dict)  # of that operation
    pair_product: Callable[[Builder, Product], None] | None = None  # by two panels, if that pays

    @property
    def weight_bytes(self) -> float:
        return self.group_bytes / (self.group * PANEL)

    def pack(self, matrices: Sequence[Matrix], threads: int = 1) -> Tensor:
        """[matrices, panels, groups, bytes], for matrices of one shape."""
        first = matrices[0]
        outputs, inputs = first.shape
        groups = groups_in(first) if isinstance(first, LowBit) else -(-inputs // self.group)
        shape = len(matrices), -(-outputs // PANEL), groups, self.group_bytes
        packed = torch.empty(shape, dtype=torch.uint8)

        def write(job: tuple[int, slice]) -> None:
            place, rows = job
            panels = packed[place, rows.start // PANEL : rows.stop // PANEL]
            self.write(matrices[place][rows], panels)

        # A code takes a quarter of a float's room, and longer steps wait less for the GIL.
        runs = [*row_runs(first, PANEL, WEIGHTS_AT_ONCE * (4 if self.name in LAYOUTS else 1))]
        in_parallel(write, [(n, rows) for n in range(len(matrices)) for rows in runs], threads)
        return packed


def _write_floats(matrix: Matrix, panels: Tensor) -> None:
    part = pad(matrix.to_dense().float(), (0, 0, 0, -matrix.shape[0] % PANEL))
    panels.view(torch.float32)[:] = part.view(len(panels), PANEL, -1).transpose(1, 2)


def _low_bit(layout: Layout, rotated: bool = False) -> WeightFormat:
    """Times int8 activations, with a scale for each block. Those are rounded two at a time."""
    return WeightFormat(
        low_bit_name(layout, rotated),
        layout.group,
        group_bytes(layout),
        lambda matrix, panels: write_panels(layout, matrix.read(), panels),
        partial(low_bit_product, layout),
        quantize_blocks,
        lambda inputs: (inputs // BLOCK + 1) * ROUNDED_BLOCK_BYTES // 4,
        {"rotated": rotated, "zero": zero_of(layout), "size": layout.span},
    )


def low_bit_name(layout: Layout, rotated: bool) -> str:
    return "rotated " * rotated + layout.name


# For routers, where a near-tie changes the answer more than any other rounding would.
FLOAT32 = WeightFormat("float32", 1, 4 * PANEL, _write_floats, float_product)
# Times int16 activations, with a scale for each row.
INT8 = WeightFormat(
    "int8",
    GROUP,
    GROUP_BYTES,
    partial(write_int8, rotated=False),
    int8_product,
    quantize,
    lambda inputs: inputs // 2 + 1,
)
# Times int8 activations, with a scale for each group. It pays where bytes multiply natively.
ROTATED = WeightFormat(
    "rotated int8",
    GROUP,
    GROUP_BYTES,
    partial(write_int8, rotated=True),
    rotated_product,
    quantize_rotated,
    lambda inputs: inputs // GROUP * ROUNDED_BYTES // 4,
    pair_product=rotated_pair_product if PAIRS_PAY else None,
)
_LOW_BIT = [*map(_low_bit, LAYOUTS.values()), _low_bit(FITTED, rotated=True)]
FORMATS = {each.name: each for each in (FLOAT32, INT8, ROTATED, *_LOW_BIT)}
FASTEST = ROTATED if BYTE_PRODUCTS else INT8  # of the 8-bit formats
# Multiplied in pairs, bytes save a fifth of a tall product's time, for a little more rounding.
FASTEST_FOR_TOWERS = ROTATED if BYTE_PRODUCTS or IN_PAIRS else INT8
