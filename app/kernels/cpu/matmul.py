"""Linear layers, one panel of columns at a time, in any weight format."""

from .emit import GROUP_BYTES
from .instructions import Frame, Instruction, Operation, row_address
from .nibbles import BLOCK_BYTES, nibble_tile
from .rotated import rotated_tile
from .simd import floats_at, kernel, load, store
from .target import BYTE_TILE_ROWS, LANES, NIBBLE_TILE_ROWS, PANEL, TILE_ROWS
from .tiles import weight_tile


@kernel
def matmul(op: Instruction, frame: Frame, panel: int) -> None:
    """One panel of columns for every row. `op.y` is the residual.

    `op.size` counts the groups of a panel, or its blocks.
    """
    rotated, int4 = op.operation == Operation.MATMUL_ROTATED, op.operation == Operation.MATMUL_INT4
    weights = op.weight + panel * op.size * (BLOCK_BYTES if int4 else GROUP_BYTES)
    column = panel * PANEL
    height = NIBBLE_TILE_ROWS if int4 else BYTE_TILE_ROWS if rotated else TILE_ROWS
    for first in range(0, frame.rows, height):
        rows = min(height, frame.rows - first)
        x, out = row_address(frame, op.x, first), row_address(frame, op.out, first) + 4 * column
        if int4:
            nibble_tile(rows, x, op.x.stride, weights, op.size, out, op.out.stride)
        elif rotated:
            rotated_tile(rows, x, op.x.stride, weights, op.size, out, op.out.stride)
        else:
            weight_tile(rows, x, op.x.stride, weights, op.size, out, op.out.stride)
        if op.bias or op.y.width:
            for row in range(first, first + rows):
                result = floats_at(row_address(frame, op.out, row))
                for i in range(column, column + PANEL, LANES):
                    part = load(result, i)
                    if op.bias:
                        part = part + load(floats_at(op.bias), i)
                    if op.y.width:
                        part = part + load(floats_at(row_address(frame, op.y, row)), i)
                    store(result, i, part)
