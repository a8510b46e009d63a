"""The operations that networks are written in.

Activations are 2-D, [rows, width], one row for each token of any job. Keys and values live in
one-token *cells*, and attention reads them through a table of cell numbers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from ..contracts import Ints
from .ranking import Ranking
from .transfers import Transfers

ActivationName = Literal["silu", "relu", "gelu", "gelu_tanh"]


@dataclass(frozen=True, slots=True)
class Batch:
    """Where the rows of one forward pass belong.

    A span is consecutive rows that read the same cells: (first row, rows, start in `table`, keys).
    Its rows are the last positions of those keys, unless it is one of `source_spans`.
    """

    positions: Ints  # [rows]
    cells: Ints  # [rows]: where each row's key and value go
    table: Ints
    spans: Ints  # [spans, 4]
    source_spans: Ints  # [spans, 4]: the encoder's cells, for cross-attention


class Matrix(Protocol):
    """A layer's weights as their source holds them, [outputs, inputs]. A plain tensor is one."""

    def to_dense(self) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class Stacked:
    """Matrices with the same inputs, one below the other."""

    parts: Sequence[Matrix]

    def to_dense(self) -> Tensor:
        return torch.cat([part.to_dense() for part in self.parts])


@dataclass(frozen=True, slots=True)
class Linear:
    """A linear layer, packed for the kernels that run it."""

    weight: Tensor
    bias: Tensor | None
    outputs: int
    format: str = "dense"  # names the layout of `weight`, and so the product that reads it
    scales: Tensor | None = None  # for a format that keeps them apart from `weight`


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMSNorm or a LayerNorm."""

    scale: Tensor  # [groups, width]: each group of a row is normalized by itself
    epsilon: float
    bias: Tensor | None = None
    centered: bool = False  # LayerNorm rather than RMSNorm


@dataclass(frozen=True, slots=True)
class Activation:
    """An activation function."""

    name: ActivationName
    gated: bool  # the input is [gate, up], and the output half as wide


@dataclass(frozen=True, slots=True)
class Rotary:
    """A rotary position embedding (RoPE)."""

    table: Tensor  # float32 [positions, 2, rotated dimensions / 2]: cosines, then sines
    head_size: int


@dataclass(frozen=True, slots=True)
class Attention:
    """The shape and the masking of one attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool = True
    cross: bool = False  # read `source_spans`
    window: int = 0  # keys that a query sees, itself included; 0 is all
    # float32 [heads, 2 * reach + 1], by key position minus query position, clamped to the reach.
    bias: Tensor | None = None


# One layer's cells: [kv_heads, cells, ...], in the layout of the kernels that made it.
Cache = Tensor
Forward = Callable[[Tensor, Batch], Tensor]
Part = Linear | Norm | Activation | Rotary | Attention


@dataclass(frozen=True, slots=True)
class StepBounds:
    """What no pass exceeds."""

    rows: int
    table: int  # entries in its `Batch.table`


class Kernels(ABC):
    """The operations of one kind of device.

    No operation changes its input, except that `linear` may add into `residual`. Inputs may be
    column slices of other activations.
    """

    device: torch.device
    dtype: torch.dtype  # of activations
    description: str
    weight_bytes: float  # for each packed weight
    step_tokens = 512  # prompt tokens in a step: enough to run efficiently, few enough to stream
    attention_share = 0.0  # of a GPU's free memory, where attention takes more with more keys

    @abstractmethod
    def pack(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        """Make a layer, in the weight format that suits these kernels and this matrix."""

    def pack_head(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        """Make the output layer, which `logits` runs."""
        return self.pack(matrix, bias)

    @abstractmethod
    def new_cache(self, cells: int, attention: Attention) -> Cache: ...

    @abstractmethod
    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    @abstractmethod
    def rotate(self, x: Tensor, rotary: Rotary, batch: Batch) -> Tensor:
        """Turn each head's two halves by the row's position."""

    @abstractmethod
    def store(self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch) -> None: ...

    @abstractmethod
    def attend(
        self, queries: Tensor, cache: Cache, attention: Attention, batch: Batch
    ) -> Tensor: ...

    def rotate_and_store(
        self, x: Tensor, values: Tensor, rotary: Rotary, cache: Cache, batch: Batch
    ) -> Tensor:
        """Rotate `x`, which is queries and then keys. Store the keys, and return the queries."""
        turned, queries = self.rotate(x, rotary, batch), x.shape[1] - values.shape[1]
        self.store(turned[:, queries:], values, cache, batch)
        return turned[:, :queries]

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        return self.linear(hidden, head)

    def ranking(self, vocabulary: int) -> Ranking:
        return Ranking()

    def capture(self, forward: Forward) -> Forward:
        """Make a fixed sequence of these operations ready to run; some kernels run no other way.

        `forward` may slice columns but do no other tensor work. A result lasts until the next call.
        """
        return forward

    def capture_step(self, forward: Forward, width: int, bounds: StepBounds) -> Forward:
        """As `capture`, for a pass with a row of that width for each row of a staged batch."""
        return self.capture(forward)

    def stage(self, batch: Batch, transfers: Transfers) -> Batch:
        """Put what a step needs of its batch on the way to the device."""
        return batch

    def checked(self, parts: Iterable[Part]) -> "Kernels":
        """These kernels if they prove right on a network's parts, or else slower ones."""
        return self
