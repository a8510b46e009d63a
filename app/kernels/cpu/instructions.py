"""The format of a recorded forward pass: what `recorder` writes and the compiled code reads."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .simd import kernel
from .target import LANES, PANEL


class Tasks(IntEnum):
    """What an instruction has `repeat` tasks for, each."""

    ROWS = 0
    PASS = 1
    RUNS = 2  # of one expert's pairs, as `routes` plans them
    SPANS = 3
    PARTITIONS = 4  # of the spans' keys
    SOURCE_PARTITIONS = 5
    ADAPTER_TILES = 6
    BANDS = 7  # of rows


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


# An activation's rows lie at: arena + arena_rows * buffer + column + row * stride, all in bytes.
OPERAND = np.dtype([("buffer", "i8"), ("column", "i8"), ("stride", "i8"), ("width", "i8")])
# Fields that an operation does not use are 0. Those of the first line are addresses.
_WHOLE = """function weight bias gains cache product pair_product
    tasks repeat size centered activation_kind gated half cells heads kv_heads causal looks_ahead
    window reach panel_bytes rotated zero experts chosen sigmoid normalized groups chosen_groups
    state_bytes query_column key_column value_column"""
INSTRUCTION = np.dtype(
    [(name, OPERAND) for name in ("x", "y", "routes", "out")]
    + [(name, "i8") for name in _WHOLE.split()]
    + [("epsilon", "f4"), ("scale", "f4"), ("cap", "f4")],
    align=True,
)


class FrameFields(NamedTuple):
    """What changes from one run of a program to the next: counts, and addresses of arrays."""

    rows: int
    arena: int
    arena_rows: int
    first_row: int  # among those
    positions: int
    cells: int
    table: int
    spans: int
    span_count: int
    partitions: int
    partition_count: int
    source_partitions: int
    source_partition_count: int
    partials: int
    arrivals: int  # a counter for each partition and KV head, which is 0 between instructions
    adapter_tiles: int
    adapter_tile_count: int
    windows: int  # 0 if layers with a window have no cells of their own
    states: int
    ahead: int  # 0 if no row sees a later one
    scratch: int = 0  # each thread has a frame of its own, which differs only in this


FRAME = np.dtype([(name, "i8") for name in FrameFields._fields], align=True)
Instruction: TypeAlias = Any
Operand: TypeAlias = Any
Frame: TypeAlias = Any
Operation = Callable[[Instruction, Frame, int], None]  # runs the task with that number


def row_stride(width: int) -> int:
    """Floats from one row to the next, with room for kernels to overrun by a vector or a panel."""
    return -(-width // PANEL) * PANEL + LANES


@kernel
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@kernel
def band_count(rows: int) -> int:
    """Bands are short enough for the caches, and tall enough to repay reading the weights again."""
    return (rows + 191) // 192


@kernel
def row_address(frame: Frame, operand: Operand, row: int) -> int:
    address: int = frame.arena + frame.arena_rows * operand.buffer + operand.column
    return address + int((frame.first_row + row) * operand.stride)
