"""The layers that hold a network's large weights, each with what LoRA adapters add to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from ..kernels.interface import Activation, Batch, Cache, Kernels, Linear, LowRank
from ..kernels.matrices import Table
from ..kernels.recurrent import Convolution, Recurrence, States


@dataclass(frozen=True, slots=True)
class Pass:
    """What every layer needs during one forward pass."""

    kernels: Kernels
    caches: Mapping[int, Cache]  # by the number of the layer that fills it
    batch: Batch
    states: Mapping[Convolution | Recurrence, States] = field(default_factory=dict)
    layer_inputs: Tensor | None = None  # see `LayerInputs` and `AddedInput`


@dataclass(frozen=True, slots=True)
class Projection:
    """A linear layer. It is several products side by side where its rows differ in format."""

    products: Sequence[Linear]
    updates: LowRank | None = None

    @property
    def outputs(self) -> int:
        return sum(product.outputs for product in self.products)

    def __call__(self, run: Pass, x: Tensor, residual: Tensor | None = None) -> Tensor:
        assert residual is None or len(self.products) == 1
        kernels = run.kernels
        y = reduce(
            kernels.concatenate, [kernels.linear(x, each, residual) for each in self.products]
        )
        if self.updates:
            kernels.add_low_rank(y, x, self.updates, run.batch)
        return y


@dataclass(frozen=True, slots=True)
class Head:
    """The output layer, which turns hidden states into logits."""

    product: Linear
    updates: LowRank | None = None
    divisors: Tensor | None = None  # [hidden] or one: `Transformer` divides the input by them
    softcap: float = 0.0

    def __call__(self, run: Pass, hidden: Tensor) -> Tensor:
        logits = run.kernels.logits(hidden, self.product)
        if self.updates:
            run.kernels.add_low_rank(logits, hidden, self.updates, run.batch)
        if self.softcap:
            return run.kernels.activate(logits, Activation("softcap", False, self.softcap))
        return logits


@dataclass(frozen=True, slots=True)
class TableUpdates:
    """What all adapters add to a table of token vectors, with their ranks side by side."""

    down: Tensor  # float32 [vocabulary, ranks]
    up: Tensor  # float32 [ranks, hidden]
    owners: Tensor  # [ranks]: the adapter that each belongs to

    def __call__(self, ids: Tensor, adapters: Tensor) -> Tensor:
        low = self.down.index_select(0, ids).masked_fill_(adapters[:, None] != self.owners, 0)
        ranks = torch.arange(len(self.up), device=ids.device).expand(low.shape)
        # Unlike a matrix product, this sums each row in one order whatever the number of rows.
        return torch.nn.functional.embedding_bag(ranks, self.up, mode="sum", per_sample_weights=low)


@dataclass(frozen=True, slots=True)
class Embedding:
    """The tables of token vectors and, if the model has them, of position vectors."""

    tokens: Table  # [vocabulary, hidden]
    scale: float = 1.0
    positions: Tensor | None = None  # [context, hidden]
    token_types: Tensor | None = None  # [types, hidden]: which text of a pair a token is in
    updates: TableUpdates | None = None
    input_scale: float = 1.0  # unlike `scale`, also of the vectors that are given in place of ids

    def look_up(self, ids: Tensor, dtype: torch.dtype, adapters: Tensor | None = None) -> Tensor:
        x = self.tokens.index_select(0, ids).to(dtype)
        if self.updates and adapters is not None:
            x += self.updates(ids, adapters)
        return x if self.scale == 1 else x * self.scale
