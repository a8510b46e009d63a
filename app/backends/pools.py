"""How the memory for KV is divided among a network's kinds of cache."""

from ..contracts import CacheCosts, Limits
from ..errors import StartupError
from ..models.network import PoolSizes
from ..runtime.states import SPARE_STATES
from ..runtime.windows import longest_chunk

TYPICAL_TOKENS = 4096  # of a job, for whom the pools should run out together
TYPICAL_STATES = 4  # its own two, and two snapshots
MOST_SNAPSHOTS = 1024
CONTEXTS = 16  # of cells, where they take no memory because no layer attends to everything


def window_slack(limits: Limits) -> int:
    """The window cells that one job's step takes, beside its rows' windows."""
    chunk = min(limits.step_tokens, longest_chunk(limits.costs.window))
    return max(chunk, limits.rows) + 2 * limits.draft_tokens + 2


def divide(budget: int, free: int, limits: Limits, fixed: bool, rewind: int = 0) -> PoolSizes:
    """Pools that fit `budget` bytes, with at most `limits.cells`, or just those if `fixed`.

    What the settings demand, or one job needs, may take all that is `free`.
    """
    costs, typical = limits.costs, min(limits.context, TYPICAL_TOKENS)
    for_windows = min(typical, 2 * costs.window) * costs.window_cell
    for_states = TYPICAL_STATES * costs.state
    if fixed:
        bounded = max(budget - limits.cells * costs.cell, 0)
    else:  # up to half stays for one whole context
        share = 1 - typical * costs.cell / (for_windows + for_states + typical * costs.cell)
        bounded = int(min(share * budget, max(budget / 2, budget - limits.context * costs.cell)))
    jobs = bounded / max(for_windows + for_states, 1)
    states = window_cells = 0
    if costs.state:
        least = 2 * (2 + rewind) + SPARE_STATES
        states = max(least, min(int(jobs * TYPICAL_STATES), 2 * limits.rows + MOST_SNAPSHOTS))
    left = budget - states * costs.state
    if costs.window:
        least = costs.window + window_slack(limits) + rewind
        window_cells = max(least, int(jobs * for_windows) // costs.window_cell)
        window_cells = min(window_cells, limits.cells)
    cells = limits.cells if fixed else _cells(left, window_cells, limits)
    sizes = PoolSizes(cells, min(window_cells, cells), states)
    if cells < 4 or _bytes(sizes, costs) > free:
        raise StartupError(
            f"a KV pool of {max(cells, 4)} tokens does not fit in {max(free, 0) / 1e9:.2f} "
            "GB of free memory; lower MAX_BATCH_TOTAL_TOKENS, or give the process more memory"
        )
    return sizes


def _cells(room: int, window_cells: int, limits: Limits) -> int:
    """The most that fit beside the window cells, of which there need be no more than of them."""
    costs = limits.costs
    alike = room // max(costs.cell + costs.window_cell, 1)
    if alike < window_cells:
        return alike
    if not costs.cell:
        return min(limits.cells, max(CONTEXTS * limits.context, window_cells))
    return min(limits.cells, (room - window_cells * costs.window_cell) // costs.cell)


def _bytes(sizes: PoolSizes, costs: CacheCosts) -> int:
    windows = sizes.window_cells * costs.window_cell
    return sizes.cells * costs.cell + windows + sizes.states * costs.state
