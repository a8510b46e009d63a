"""The operation that multiplies rows by a layer's weights, through its format's product."""

from .experts import RUN_FIELDS
from .instructions import Frame, Instruction, row_address
from .simd import floats_at, ints_at, load, store
from .target import LANES, PANEL
from .tiles import multiply_panel


def matmul(op: Instruction, frame: Frame, task: int) -> None:
    """One panel of columns, for every row or for one expert's pairs. `op.y` is the residual.

    `op.repeat` counts the panels, and `op.size` the groups of one.
    """
    run, panel = divmod(task, op.repeat)
    first, rows, place = 0, frame.rows, panel  # the place is the panel's among all experts'
    if op.experts:
        plan = ints_at(row_address(frame, op.routes, 0) + 4 + 4 * RUN_FIELDS * run)
        first, rows, place = plan[1], plan[2], plan[0] * op.repeat + panel
    weights, column = op.weight + place * op.panel_bytes, panel * PANEL
    x = row_address(frame, op.x, first)
    out = row_address(frame, op.out, first) + 4 * column
    multiply_panel(op.product, rows, x, op.x.stride, weights, op.size, out, op.out.stride)
    if op.gains or op.bias or op.y.width:
        for row in range(rows):
            result = floats_at(out + row * op.out.stride)
            for i in range(0, PANEL, LANES):
                part = load(result, i)
                if op.gains:
                    part = part * load(floats_at(op.gains), place * PANEL + i)
                if op.bias:
                    part = part + load(floats_at(op.bias), place * PANEL + i)
                if op.y.width:
                    part = part + load(floats_at(row_address(frame, op.y, row)), column + i)
                store(result, i, part)
