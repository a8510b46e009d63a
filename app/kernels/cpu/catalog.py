"""Every function of the CPU kernels that is compiled by itself, and the loop of a compiler."""

import os
import threading
from collections.abc import Iterable

from . import attention, experts, low_rank, recurrent, rows
from .caching import Native
from .disentangled import ATTEND
from .executor import EXECUTOR, function_of
from .matmul import matmul
from .packing import PACKERS
from .products import EMITTERS, product_of
from .ranking import MIX_IN, PASSES

# What every network needs, whatever its family and its weights. The slowest to compile go first.
COMMON = [
    PASSES,
    function_of(attention.attend),
    EXECUTOR,
    *map(function_of, (rows.activate, attention.store_cell, rows.norm, matmul)),
]
_OTHER_OPERATIONS = (
    *(recurrent.recur, recurrent.convolve, low_rank.add_low_rank),
    *(experts.choose, experts.sort_pairs, experts.dispatch, experts.gather_pairs, experts.combine),
    *(rows.quantize, rows.quantize_rotated, rows.quantize_blocks),
    *(rows.gather, rows.concatenate, rows.add, rows.gate, rows.rotate),
)
EVERYTHING: list[Native] = [
    *COMMON,
    *map(product_of, EMITTERS),
    *map(function_of, _OTHER_OPERATIONS),
    *PACKERS.values(),
    ATTEND,
    MIX_IN,
]


def assist(names: Iterable[str]) -> None:
    """All that one of `compilers`' processes does."""

    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    functions = {each.name: each for each in EVERYTHING}
    for name in names:
        functions[name].compile_unless_claimed()
    os._exit(0)  # the interpreter's clean-up would only take time
