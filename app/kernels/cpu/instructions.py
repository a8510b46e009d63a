"""The format of a recorded forward pass: what `recorder` writes and the compiled code reads."""

from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .simd import kernel
from .target import LANES, PANEL


class Operation(IntEnum):
    """What an instruction does."""

    QUANTIZE = 0
    MATMUL = 1
    NORM = 2
    ACTIVATE = 3
    ROTATE = 4
    STORE = 5
    ATTEND = 6
    QUANTIZE_ROTATED = 7
    QUANTIZE_BLOCKS = 8
    GATHER = 9
    CONCATENATE = 10
    LOW_RANK = 11
    CHOOSE = 12
    SORT_PAIRS = 13
    DISPATCH = 14
    GATHER_PAIRS = 15
    COMBINE = 16
    GATE = 17
    CONVOLVE = 18
    RECUR = 19


class ActivationKind(IntEnum):
    """The activation functions, by number."""

    SILU = 0
    RELU = 1
    GELU = 2
    GELU_TANH = 3
    SOFTCAP = 4
    SIGMOID = 5
    IDENTITY = 6
    CLAMPED_SWIGLU = 7


# An activation's rows lie at: arena + rows * buffer + column + row * stride, all in bytes.
OPERAND = np.dtype([("buffer", "i8"), ("column", "i8"), ("stride", "i8"), ("width", "i8")])
# Fields that an operation does not use are 0. Those of the first line are addresses. An operation
# on rows has `repeat` tasks for each, which is more than 1 where it works on an expert's pairs.
_WHOLE = """weight bias gains cache product
    operation repeat size centered activation_kind gated half cells heads kv_heads causal cross
    window reach panel_bytes rotated zero experts chosen sigmoid normalized groups chosen_groups
    state_bytes query_column key_column value_column"""
INSTRUCTION = np.dtype(
    [(name, OPERAND) for name in ("x", "y", "routes", "out")]
    + [(name, "i8") for name in _WHOLE.split()]
    + [("epsilon", "f4"), ("scale", "f4"), ("cap", "f4")],
    align=True,
)
Instruction: TypeAlias = Any
Operand: TypeAlias = Any


class Frame(NamedTuple):
    """What changes from one run of a program to the next: counts, and addresses of arrays."""

    rows: int
    arena: int
    positions: int
    cells: int
    table: int
    spans: int
    span_count: int
    source_spans: int
    source_span_count: int
    adapter_tiles: int
    adapter_tile_count: int
    scratch: int
    scratch_bytes: int  # for each thread
    windows: int  # 0 if layers with a window have no cells of their own
    states: int


def row_stride(width: int) -> int:
    """Floats from one row to the next, with room for kernels to overrun by a vector or a panel."""
    return -(-width // PANEL) * PANEL + LANES


@kernel
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@kernel
def row_address(frame: Frame, operand: Operand, row: int) -> int:
    address: int = frame.arena + frame.rows * operand.buffer + operand.column
    return address + int(row * operand.stride)
