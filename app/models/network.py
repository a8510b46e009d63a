"""The protocol between a backend and a network: packed rows in, hidden states out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from ..contracts import CacheCosts, Floats, Ints
from ..kernels.interface import Batch, Cache, Kernels, StepBounds
from ..kernels.transfers import Transfers


class Chosen(NamedTuple):
    """Tokens that the last step chose, and that the host has not seen yet."""

    tokens: Tensor  # int64, on the device
    places: list[int]  # among those
    rows: list[int]  # of the pass, one for each place


@dataclass(frozen=True, slots=True)
class Packed:
    """The tokens of many jobs side by side, as the rows of one forward pass."""

    ids: list[int]
    batch: Batch
    embeddings: Sequence[tuple[int, Floats]] = ()  # a first row, and vectors in place of ids
    source: "Packed | None" = None  # what the encoder must read first
    regimes: Sequence[tuple[slice, int]] = ()  # runs of rows whose `Network.regime` is not 0
    # [rows, 3]: each row's time, height and width, where a picture's grid has moved any position
    axes: Ints | None = None
    chosen: Chosen | None = None  # in place of some ids, for a backend that overlaps its steps


class PoolSizes(NamedTuple):
    """How much a network keeps of each kind of cache."""

    cells: int
    window_cells: int = 0  # 0 if layers with a window use the ordinary cells
    states: int = 0


class Network(Protocol):
    """A loaded model that keeps its keys and values in cells."""

    kernels: Kernels
    vocabulary: int
    width: int  # of a hidden state
    has_encoder: bool
    takes_embeddings: bool  # vectors can stand in for a prompt's tokens

    def cache_costs(self, context: int, drafts: int) -> CacheCosts:
        """Its kinds of cache, for histories of that length and drafts of so many tokens."""

    def allocate(self, sizes: PoolSizes, bounds: StepBounds) -> None:
        """Make the caches, in place of any earlier ones, and get ready for the first pass."""

    def caches(self, windowed: bool) -> list[Cache]:
        """Those that have window cells, or else the others."""

    def states(self, replayed: int) -> list[Tensor]:
        """Views of the recurrent layers' states, with only so many entries of each tail."""

    def regime(self, prompt_length: int, length: int) -> int:
        """A number that changes where a sequence's length changes its keys; usually always 0."""

    def forward(self, packed: Packed, transfers: Transfers) -> Tensor:
        """The final hidden states, [rows, width], which last until the next pass.

        It sends the transfers, with its own numbers added.
        """

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        """[rows, vocabulary], for some of the last pass's rows, which have `batch.adapters`."""

    def embed(self, ids: Sequence[int]) -> Tensor:
        """Float32 [tokens, width]: the vectors that could be given in place of these ids."""
