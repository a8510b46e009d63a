"""Usage: python -m benchmarks.gpu.weightless GATE [the server's flags]

A server that draws its weights on the card, which takes no disk and almost no time. It imports what
it needs, and then waits for the file GATE, so that it can get ready during another's turn.
"""

import sys
import time
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.random_models import weight_shapes
from tokenmill import cli
from tokenmill.models.checkpoint import Checkpoint
from tokenmill.models.sources import Weights


def drawn(name: str, shape: torch.Size) -> Tensor:
    """The embeddings outweigh what layers add, or all tokens would choose the same experts."""
    if len(shape) < 2:
        return torch.ones(shape)
    deviation = 1 if "embed" in name else 0.005
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, deviation)


class DrawnWeights(Weights):
    def fingerprint(self) -> str:
        return "drawn"  # they differ at each reading


def weights_of(checkpoint: Checkpoint) -> Weights:
    shapes = weight_shapes(checkpoint.config).items()
    return DrawnWeights({name: (shape, partial(drawn, name, shape)) for name, shape in shapes})


if __name__ == "__main__":
    for module in ("tokenmill.main", "tokenmill.kernels.cuda.kernels", "transformers.generation"):
        import_module(module)
    gate = Path(sys.argv.pop(1))
    while not gate.exists():
        time.sleep(0.1)
    with patch.object(Checkpoint, "open_weights", weights_of):
        cli.main()
