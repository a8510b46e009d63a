"""The memory's threads, apart so that neither a hung database nor an import holds up other work."""

from functools import partial

import torch

from ..workers import Workers

THREADS = 4  # for each owner's turns


class Threads:
    """Three pools: for arithmetic, for short queries, and for whole memories."""

    def __init__(self) -> None:
        # More threads in torch would start a second OpenMP pool, which slows the engine's.
        self.arithmetic, self.queries, self.bulk = (
            Workers("memory", share, partial(torch.set_num_threads, 1))
            for share in (THREADS, THREADS, 1)
        )

    def close(self) -> None:
        for workers in (self.arithmetic, self.queries, self.bulk):
            workers.close()
