"""A layer's weights as their source holds them, before any kernels have packed them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 32  # 4-bit weights that share a scale and an offset
ROTATION = 64  # inputs that are rotated together
WEIGHTS_AT_ONCE = 1 << 19  # bounds the float32 copies that are made while converting
INT4_BYTES = 1 / 2 + 4 / BLOCK  # for each weight, once packed


class Matrix(Protocol):
    """Weights of shape [outputs, inputs]. A plain tensor is one."""

    @property
    def shape(self) -> Sequence[int]: ...

    def __getitem__(self, rows: slice, /) -> "Matrix": ...

    def to_dense(self) -> Tensor: ...


class Table(Matrix, Protocol):
    """A matrix whose rows can be looked up, as an embedding's are."""

    def index_select(self, dim: int, index: Tensor) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class Stacked:
    """Matrices with the same inputs, one below the other."""

    parts: Sequence[Matrix]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    def __getitem__(self, rows: slice) -> "Stacked":
        starts = accumulate((part.shape[0] for part in self.parts), initial=0)
        return Stacked(
            [
                part[max(rows.start - start, 0) : rows.stop - start]
                for part, start in zip(self.parts, starts, strict=False)
                if rows.start - part.shape[0] < start < rows.stop
            ]
        )

    def to_dense(self) -> Tensor:
        return torch.cat([part.to_dense() for part in self.parts])


@dataclass(frozen=True, slots=True)
class Int4:
    """4-bit weights: each is its code times its block's scale, plus its block's offset.

    The columns may stand for the layer's inputs in another order, or for rotated inputs.
    """

    codes: Tensor  # uint8 [outputs, blocks, BLOCK], from 0 to 15
    scales: Tensor  # float32 [outputs, blocks]
    offsets: Tensor
    inputs: int  # the columns beyond these only pad
    order: Tensor | None = None  # int32 [inputs]: the input that each column multiplies
    rotated: bool = False  # each ROTATION of inputs is first multiplied by `hadamard()`

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    def __getitem__(self, rows: slice) -> "Int4":
        codes, scales, offsets = self.codes[rows], self.scales[rows], self.offsets[rows]
        return replace(self, codes=codes, scales=scales, offsets=offsets)

    def to_dense(self) -> Tensor:
        dense = (self.codes * self.scales[..., None]).add_(self.offsets[..., None]).flatten(1)
        dense = (rotate(dense) if self.rotated else dense)[:, : self.inputs]
        return dense if self.order is None else dense[:, self.order.argsort()]

    def nibbles(self) -> Tensor:
        """uint8 [outputs, blocks, BLOCK / 2]: a block's first half low, and its second high."""
        low, high = self.codes.chunk(2, dim=2)
        return low | high << 4


def stack_together(first: Matrix, second: Matrix) -> bool:
    """Whether one product can do the work of both without converting either."""
    if not (isinstance(first, Int4) and isinstance(second, Int4)):
        return not (isinstance(first, Int4) or isinstance(second, Int4))
    if first.order is None or second.order is None:
        return first.order is second.order and first.rotated == second.rotated
    return torch.equal(first.order, second.order)


def stack(parts: Sequence[Matrix]) -> Matrix:
    """One matrix for parts that `stack_together`."""
    if len(parts) == 1:
        return parts[0]
    if not (int4 := [part for part in parts if isinstance(part, Int4)]):
        return Stacked(parts)
    fields = ("codes", "scales", "offsets")
    codes, scales, offsets = (torch.cat([getattr(part, name) for part in int4]) for name in fields)
    return replace(int4[0], codes=codes, scales=scales, offsets=offsets)


def row_runs(matrix: Matrix, multiple: int = 1, weights: int = WEIGHTS_AT_ONCE) -> Iterator[slice]:
    """Runs of rows that hold about that many weights each, and a multiple of that many rows."""
    outputs, inputs = matrix.shape
    step = max(1, weights // (multiple * inputs)) * multiple
    return (slice(start, start + step) for start in range(0, outputs, step))


@cache
def hadamard() -> Tensor:
    """The orthogonal Hadamard matrix of size ROTATION, which is its own inverse."""
    signs = [[(-1.0) ** (i & j).bit_count() for i in range(ROTATION)] for j in range(ROTATION)]
    return torch.tensor(signs) / math.sqrt(ROTATION)


def rotate(rows: Tensor, rotation: Tensor | None = None) -> Tensor:
    """Rows padded to whole ROTATIONs, each times the Hadamard matrix, which spreads outliers."""
    if rotation is None:
        rotation = hadamard().to(rows.device)
    if missing := -rows.shape[1] % ROTATION:
        rows = pad(rows, (0, missing))
    return (rows.reshape(-1, ROTATION) @ rotation).view(rows.shape)


def to_int4(matrix: Matrix, device: torch.device) -> Int4:
    """Rotate a matrix and round it to 4 bits, on that device."""
    outputs, inputs = matrix.shape
    blocks = -(-inputs // ROTATION) * ROTATION // BLOCK
    codes = torch.empty(outputs, blocks, BLOCK, dtype=torch.uint8, device=device)
    scales, offsets = torch.empty(2, outputs, blocks, device=device)
    # A CPU is fastest on what fits in its cache, and a GPU with few launches.
    for rows in row_runs(matrix, weights=1 << (18 if device.type == "cpu" else 25)):
        weights = rotate(matrix[rows].to_dense().to(device, torch.float32))
        codes[rows], scales[rows], offsets[rows] = _fit(weights.unflatten(1, (-1, BLOCK)))
    return Int4(codes, scales, offsets, inputs, rotated=True)


def _fit(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and offsets: round, fit a line through the codes by least squares, repeat."""

    def rounded(scales: Tensor, offsets: Tensor) -> Tensor:
        return (blocks - offsets).div_(scales.clamp(min=1e-30)).round_().clamp_(0, 15)

    offsets, mean = blocks.amin(2, keepdim=True), blocks.mean(2, keepdim=True)
    scales = (blocks.amax(2, keepdim=True) - offsets) / 15
    for _ in range(2):
        codes = rounded(scales, offsets)
        codes -= (mean_code := codes.mean(2, keepdim=True))
        spread = (codes * codes).sum(2, keepdim=True).clamp_(min=1e-30)
        scales = codes.mul_(blocks).sum(2, keepdim=True) / spread
        offsets = mean - scales * mean_code
    scales, offsets = scales.half().float(), offsets.half().float()  # as the kernels keep them
    return rounded(scales, offsets), scales[..., 0], offsets[..., 0]
