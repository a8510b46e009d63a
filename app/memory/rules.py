"""The vector memory: how it is read, and how `ema` and `surprise` write to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..contracts import Floats

LARGEST_ENTRY = 1e6  # far above any hidden state, and far from overflowing when squared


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
