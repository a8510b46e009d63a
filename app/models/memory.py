"""The matrix memory that a checkpoint can carry: its first state, and its read and write rules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..contracts import Floats
from ..errors import StartupError
from .checkpoint import Checkpoint
from .hub import MEMORY_FILES

LARGEST_ENTRY = 1e6  # far above any hidden state, and far from overflowing when squared

_RATES = ("update_alpha", "surprise_momentum", "surprise_lr")


@dataclass(frozen=True, slots=True)
class State:
    """A matrix and its momentum: two float32 [memory_size, hidden], never changed in place."""

    matrix: Tensor
    momentum: Tensor


def is_sound(state: State) -> bool:
    return all(part.abs().max() < LARGEST_ENTRY for part in (state.matrix, state.momentum))


@dataclass(frozen=True, slots=True)
class VectorMemory:
    """The rules for reading and writing a `State`. A job reads before, and writes after."""

    initial: State
    embed: Callable[[Sequence[int]], Tensor]  # to float32 [tokens, hidden], on the model's device
    fingerprint: str  # of the model's weights
    max_norm: float  # 0 is no cap
    update_alpha: float = 0.1
    surprise_momentum: float = 0.9
    surprise_lr: float = 0.01

    def query(self, prompt: Sequence[int], embeddings: Floats | None) -> Tensor:
        """[1, hidden]: the embedding at the prompt's last position."""
        if prompt or embeddings is None:
            return self.embed(prompt[-1:])
        return torch.from_numpy(embeddings[-1:]).to(self.embed([0]).device)

    def read(self, state: State, query: Tensor) -> Floats:
        _, vector = _attend(state.matrix, query[0].cpu())
        if 0 < self.max_norm < (norm := float(vector.norm())):
            vector *= self.max_norm / norm
        return vector[None].numpy()

    def written(self, state: State, rule: str, queries: Tensor, hidden: Tensor) -> State:
        """The state after one write for each row of `queries` and `hidden`, in order."""
        if rule == "ema":
            kept = (1 - self.update_alpha) ** torch.arange(len(hidden), -1, -1, dtype=torch.float64)
            added = self.update_alpha * kept[1:] @ hidden.double()
            return State(
                torch.add(added.float(), state.matrix, alpha=float(kept[0])), state.momentum
            )
        device, width = queries.device, queries.shape[1]
        matrix, momentum = state.matrix.to(device, copy=True), state.momentum.to(device, copy=True)
        for query, target in zip(queries, hidden.to(device), strict=True):
            weights, read = _attend(matrix, query)
            error = (read - target) * (2 / width)
            # The gradient has rank two: one term through the rows read, one through their weights.
            scores = weights * (matrix @ error - read @ error) * width**-0.5
            left, right = torch.stack([weights, scores], dim=1), torch.stack([error, query])
            matrix += momentum.addmm_(
                left, right, beta=self.surprise_momentum, alpha=-self.surprise_lr
            )
        return State(matrix.cpu(), momentum.cpu())


def _attend(matrix: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    weights = (matrix @ query * len(query) ** -0.5).softmax(0)
    return weights, weights @ matrix


def learning_rates(config: Any) -> dict[str, float]:
    rates = {name: value for name in _RATES if (value := getattr(config, name, None)) is not None}
    for name, value in rates.items():
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise StartupError(f"{name} in config.json must be from 0 to 1, got {value!r}")
    return rates


def has_own_memory(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint was made to read a memory's vector."""
    return (
        hasattr(checkpoint.config, "memory_size") or (checkpoint.folder / MEMORY_FILES[0]).exists()
    )


def initial_state(checkpoint: Checkpoint) -> State:
    size = getattr(checkpoint.config, "memory_size", 512)
    if not isinstance(size, int) or size < 1:
        raise StartupError(f"memory_size in config.json must be 1 or more, got {size!r}")
    shape = (size, checkpoint.config.get_text_config().hidden_size)
    matrix, momentum = (_read(checkpoint.folder / name, shape) for name in MEMORY_FILES)
    if matrix is None:  # rows of zeros could never come to differ
        matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / math.sqrt(
            shape[1]
        )
    return State(matrix, torch.zeros(shape) if momentum is None else momentum)


def _read(path: Path, shape: tuple[int, int]) -> Tensor | None:
    if not path.exists():
        return None
    try:
        value = torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise StartupError(f"{path} is not plain tensors; save it again with torch.save") from error
    if isinstance(value, dict) and len(value) == 1:
        (value,) = value.values()
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise StartupError(f"{path} must hold a dense tensor, or a state dict with just one")
    if value.shape != shape:
        raise StartupError(f"{path} is {list(value.shape)}, but the config calls for {list(shape)}")
    tensor = value.detach().float().contiguous()
    if not is_sound(State(tensor, tensor)):
        raise StartupError(f"{path} has numbers that are huge or not finite")
    return tensor
