"""The operations that networks are written in.

Activations are 2-D, [rows, width], one row for each token of any job. Keys and values live in
one-token *cells*, and attention reads them through a table of cell numbers.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from ..contracts import Ints
from . import disentangled
from .low_bit import Layout
from .matrices import Matrix, Table
from .ranking import Ranking
from .recurrent import Convolution, Recurrence, States
from .transfers import Transfers

ActivationName = Literal[
    "silu", "relu", "gelu", "gelu_tanh", "sigmoid", "identity", "softcap", "clamped_swiglu"
]
SWIGLU_SLOPE = 1.702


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
    # [rows]: the number of each row's LoRA adapter, where 0 is none. None is all zeros.
    adapters: Ints | None = field(default=None, kw_only=True)
    # [rows, 2], where layers with a window have cells of their own: each row's cell, and its
    # span's start in `table`. Only the keys in the window are there, so that may be negative.
    windows: Ints | None = field(default=None, kw_only=True)
    states: Ints | None = field(default=None, kw_only=True)  # [rows, len(StateField)]
    # [rows]: how many later rows of its span each sees, in layers that look ahead. None is zeros.
    # The last key that a row sees is never before that of the row above it.
    ahead: Ints | None = field(default=None, kw_only=True)
    # The rows whose results are read, unless all are. The others need only fill the caches.
    wanted: range | None = field(default=None, kw_only=True)
    # Each span is a whole text, so its results need not equal those of one that runs in chunks.
    whole: bool = field(default=False, kw_only=True)

    def cells_for(self, windowed: bool) -> Ints:
        return self.windows[:, 0] if windowed and self.windows is not None else self.cells


@dataclass(frozen=True, slots=True)
class Linear:
    """A linear layer, packed for the kernels that run it.

    That of a mixture holds all its experts' layers, along a first dimension of each tensor.
    """

    weight: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    format: str = "dense"  # names the layout of `weight`, and so the product that reads it
    scales: Tensor | None = None  # for a format that keeps them apart from `weight`
    order: Tensor | None = None  # int32: the input that each of the weight's columns multiplies
    input_gains: Tensor | None = None  # from `pack_balanced`: what divides each of its columns

    def expert(self, number: int) -> "Linear":
        bias, scales, order = (
            None if each is None else each[number] for each in (self.bias, self.scales, self.order)
        )
        return replace(self, weight=self.weight[number], bias=bias, scales=scales, order=order)


@dataclass(frozen=True, slots=True)
class LoraUpdate:
    """What a LoRA adapter adds to a layer's output, from `column` on: `x @ down.T @ up.T`."""

    down: Tensor  # A: [rank, inputs]
    up: Tensor  # B, times the adapter's scaling: [outputs, rank]
    column: int = 0


@dataclass(frozen=True, slots=True)
class LowRank:
    """The updates of all adapters to one layer, packed for the kernels that run them."""

    down: Tensor
    others: Sequence[Tensor]  # whatever else those kernels keep
    ranks: int  # the most that one product with `down` gives


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMSNorm or a LayerNorm."""

    scale: Tensor  # [groups, width]: each group of a row is normalized by itself
    epsilon: float
    bias: Tensor | None = None
    centered: bool = False  # LayerNorm rather than RMSNorm
    gain: float = 1.0  # of the result, with any residual in it


@dataclass(frozen=True, slots=True)
class Activation:
    """An activation function.

    `softcap` is cap * tanh(x / cap). `clamped_swiglu` limits the gate to `cap` and `up` to ±`cap`,
    and is then gate * sigmoid(SWIGLU_SLOPE * gate) * (up + 1).
    """

    name: ActivationName
    gated: bool  # the input is [gate, up], and the output half as wide
    cap: float = 0.0


@dataclass(frozen=True, slots=True)
class Router:
    """What chooses each row's experts, and weighs them.

    Scores are the softmax of its logits, or their sigmoids. A softmax over only the best logits
    is the same as normalizing the chosen scores.
    """

    layer: Linear  # in float32, from `pack_router`
    chosen: int  # experts for each row
    normalized: bool = True  # the chosen scores are made to add up to 1
    sigmoid: bool = False
    bias: Tensor | None = None  # float32 [experts]: added to the sigmoids, for choosing only
    scale: float = 1.0  # of the weights
    # Experts come only from the groups whose two best add up to most.
    groups: int = 1
    chosen_groups: int = 1


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture of feed-forward networks, of which each row takes a few."""

    router: Router
    ups: Sequence[Linear]  # from `pack_experts`: side by side, where their formats differ
    down: Linear
    activation: Activation


@dataclass(frozen=True, slots=True)
class Rotary:
    """A rotary position embedding (RoPE)."""

    table: Tensor  # float32 [positions, 2, rotated dimensions / 2]: cosines, then sines
    head_size: int
    query_gains: Tensor | None = None  # float32 [positions]: a factor for the queries alone


@dataclass(frozen=True, slots=True)
class Attention:
    """The shape and the masking of one attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool = True
    cross: bool = False  # read `source_spans`
    window: int = 0  # a query sees only keys at a distance below this, on either side; 0 is all
    # float32 [heads, 2 * reach + 1], by key position minus query position, clamped to the reach.
    bias: Tensor | None = None
    softcap: float = 0.0  # scores become softcap * tanh(score / softcap); 0 leaves them
    sinks: Tensor | None = None  # float32 [heads]: the score of one more key, whose value is 0
    looks_ahead: bool = False  # though causal, by `Batch.ahead`


# One layer's cells: [kv_heads, cells, ...], in the layout of the kernels that made it.
Cache = Tensor
Forward = Callable[[Tensor, Batch], Tensor]
Part = Linear | Norm | Activation | Rotary | Attention | Experts | Convolution | Recurrence


@dataclass(frozen=True, slots=True)
class StepBounds:
    """What no pass exceeds."""

    rows: int
    table: int  # entries in its `Batch.table`
    drafts: int = 0  # rows of one span


class Kernels(ABC):
    """The operations of one kind of device.

    No operation changes its input, except that `linear` and `mix_experts` may add into
    `residual`, and `add_low_rank` adds into `y`. Inputs may be column slices of other activations.
    """

    device: torch.device
    dtype: torch.dtype  # of activations
    low_bits = 0  # of the narrowest codes that a layer has been packed in, if any has
    step_tokens = 512  # prompt tokens in a step: enough to run efficiently, few enough to stream
    thread_safe = True  # other kernels may run on another thread meanwhile
    attention_share = 0.0  # of a GPU's free memory, where attention takes more with more keys

    @property
    @abstractmethod
    def description(self) -> str:
        """The weights' format and the device, for the log and /info."""

    @abstractmethod
    def weight_bytes(self, layout: Layout | None) -> float:
        """What a weight takes once it is packed, if it comes in this layout or else as a float."""

    @abstractmethod
    def pack(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        """Make a layer, in the weight format that suits these kernels and this matrix."""

    def pack_balanced(self, weight: Tensor, bias: Tensor | None, sizes: Tensor) -> Linear:
        """As `pack`, knowing each input's root mean square on a sample."""
        return self.pack(weight, bias)

    def pack_head(self, matrix: Matrix, bias: Tensor | None) -> Linear:
        """Make the output layer, which `logits` runs."""
        return self.pack(matrix, bias)

    def tied_table(self, head: Linear) -> Table | None:
        """The output layer's own weights as an embedding, if they have lost nothing in packing."""
        return None

    @abstractmethod
    def pack_router(self, weight: Tensor, bias: Tensor | None = None) -> Linear: ...

    @abstractmethod
    def pack_experts(self, matrices: Sequence[Matrix], biases: Tensor | None = None) -> Linear:
        """Make one layer of every expert. Only the order of their columns may differ."""

    @abstractmethod
    def pack_updates(self, adapters: Sequence[Sequence[LoraUpdate]], outputs: int) -> LowRank:
        """Pack what adapters 1, 2 and so on add to a layer with that many outputs."""

    @abstractmethod
    def new_cache(self, cells: int, attention: Attention) -> Cache: ...

    def cell_bytes(self, attention: Attention) -> int:
        """What one token's keys and values take in such a layer's cache."""
        return self.new_cache(2, attention).nbytes - self.new_cache(1, attention).nbytes

    def new_states(self, count: int, part: Convolution | Recurrence, drafts: int) -> States:
        """A layer's states, each with a tail for so many drafted rows."""
        shape = (count, *part.state_shape(drafts))
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    @abstractmethod
    def linear(self, x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor: ...

    @abstractmethod
    def mix_experts(
        self,
        x: Tensor,
        experts: Experts,
        batch: Batch,
        residual: Tensor | None = None,
        routed_by: Tensor | None = None,
    ) -> Tensor:
        """Route each row, and add up its experts' weighted outputs and the residual.

        The router reads `routed_by`, or else `x`.
        """

    @abstractmethod
    def add_low_rank(self, y: Tensor, x: Tensor, updates: LowRank, batch: Batch) -> None:
        """Add each row's own adapter's update to `y`, a layer's whole output for the input `x`."""

    @abstractmethod
    def concatenate(self, left: Tensor, right: Tensor) -> Tensor: ...

    @abstractmethod
    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """Normalize, and then add the residual."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, name: ActivationName = "sigmoid") -> Tensor:
        """Multiply by that function of the gates, of which a row has one, or one a column."""

    @abstractmethod
    def rotate(self, x: Tensor, rotary: Rotary, batch: Batch, queries: int = 0) -> Tensor:
        """Turn each head's two halves by the row's position. So many first columns are queries."""

    @abstractmethod
    def store(
        self, keys: Tensor, values: Tensor, cache: Cache, batch: Batch, windowed: bool = False
    ) -> None: ...

    @abstractmethod
    def attend(
        self, queries: Tensor, cache: Cache, attention: Attention, batch: Batch
    ) -> Tensor: ...

    @abstractmethod
    def convolve(self, x: Tensor, layer: Convolution, states: States, batch: Batch) -> Tensor: ...

    @abstractmethod
    def recur(
        self, x: Tensor, gates: Tensor, rule: Recurrence, states: States, batch: Batch
    ) -> Tensor:
        """`gates` has each head's strength if it is the delta rule, and then its step's logit."""

    def rotate_and_store(
        self,
        x: Tensor,
        values: Tensor,
        rotary: Rotary,
        cache: Cache,
        batch: Batch,
        windowed: bool = False,
    ) -> Tensor:
        """Rotate `x`, which is queries and then keys. Store any keys, and return the queries."""
        queries = x.shape[1] - values.shape[1]
        turned = self.rotate(x, rotary, batch, queries)
        if values.shape[1]:
            self.store(turned[:, queries:], values, cache, batch, windowed)
        return turned[:, :queries]

    def attend_disentangled(
        self, qkv: Tensor, lengths: Sequence[int], distances: disentangled.Distances
    ) -> Tensor:
        """DeBERTa's attention. It runs at once, and so is for use between captured passes."""
        return disentangled.attend(qkv, lengths, distances)

    def logits(self, hidden: Tensor, head: Linear) -> Tensor:
        return self.linear(hidden, head)

    def ranking(self, vocabulary: int) -> Ranking:
        return Ranking()

    def capture(self, forward: Forward) -> Forward:
        """Make a fixed sequence of these operations ready to run; some kernels run no other way.

        `forward` may slice columns but do no other tensor work. A result lasts until the next call.
        """
        return forward

    def capture_stages(self, forwards: Sequence[Forward]) -> list[Forward]:
        """As `capture`, for passes that run one at a time and so can share their memory.

        A result lasts until any of them is called. Pass it straight to the next, which then copies
        nothing, or clone it to keep it. A stage may overwrite its input. The batch has no `wanted`,
        and comes from `stage`, with its transfers sent; it then serves any stage, in later steps
        too. On a GPU no graph is made, so kernels compile at their first call.
        """
        return [self.capture(each) for each in forwards]

    def capture_step(self, forward: Forward, width: int, bounds: StepBounds) -> Forward:
        """As `capture`, for a pass with a row of that width for each row of a staged batch."""
        return self.capture(forward)

    def stage(self, batch: Batch, transfers: Transfers) -> Batch:
        """Put what a step needs of its batch on the way to the device."""
        return batch

    def checked(self, parts: Iterable[Part]) -> "Kernels":
        """These kernels if they prove right on a network's parts, or else slower ones."""
        return self
