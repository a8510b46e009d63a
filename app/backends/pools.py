"""How the memory for KV is divided among a network's kinds of cache."""

from ..contracts import CacheCosts, Limits
from ..errors import StartupError
from ..models.network import PoolSizes
from ..runtime.states import SPARE_STATES
from ..runtime.windows import longest_chunk

TYPICAL_TOKENS = 4096  # of a job, for whom the pools should run out together
TYPICAL_STATES = 4  # its own two, and two snapshots
MOST_SNAPSHOTS, DRAFT_SNAPSHOTS = 1024, 16  # a draft model loads first, and must leave room
CONTEXTS = 16  # of cells, where they take no memory because no layer attends to everything


def window_slack(limits: Limits) -> int:
    """The window cells that one job's step takes, beside its rows' windows."""
    chunk = min(limits.step_tokens, longest_chunk(limits.costs.window))
    return max(chunk, limits.rows, limits.longest_span) + 2 * limits.draft_tokens + 2


def divide(budget: int, free: int, limits: Limits, fixed: bool, rewind: int = 0) -> PoolSizes:
    """Pools that fit `budget` bytes, with at most `limits.cells`, or just those if `fixed`.

    What the settings demand, or one job needs, may take all that is `free`. Only a draft model
    has a `rewind`.
    """
    costs, typical = limits.costs, min(limits.context, TYPICAL_TOKENS)
    fewest_states = (2 * (2 + rewind) + SPARE_STATES) * bool(costs.state)
    if costs.state:
        budget = max(budget, min(free, fewest_states * costs.state + typical * costs.cell))
    windows_a_job = min(typical, 2 * costs.window)
    bounded_a_job = windows_a_job * costs.window_cell + TYPICAL_STATES * costs.state
    if fixed:
        jobs = (free - limits.cells * costs.cell) * budget / max(free * bounded_a_job, 1)
    else:  # up to half stays for one whole context
        beside_context = max(budget / 2, budget - limits.context * costs.cell)
        jobs = budget / (bounded_a_job + typical * costs.cell)
        jobs = min(jobs, beside_context / max(bounded_a_job, 1))
    states = window_cells = 0
    if costs.state:
        most = 2 * limits.rows + (fewest_states + DRAFT_SNAPSHOTS if rewind else MOST_SNAPSHOTS)
        states = max(fewest_states, min(int(jobs * TYPICAL_STATES), most))
    if costs.window:
        fewest = 2 * costs.window + window_slack(limits) + rewind
        window_cells = min(max(fewest, int(jobs * windows_a_job)), limits.cells)
    cells = limits.cells if fixed else _cells(budget - states * costs.state, window_cells, limits)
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
