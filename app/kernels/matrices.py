"""A layer's weights as their source holds them, before any kernels have packed them."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

ROTATION = 64  # inputs that are rotated together
WEIGHTS_AT_ONCE = 1 << 19  # bounds the float32 copies that are made while converting

Job = TypeVar("Job")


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
class Lazy:
    """A matrix whose rows are made only when they are asked for."""

    source: Callable[[slice], Tensor]
    rows: range  # of the source
    inputs: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.inputs

    def __getitem__(self, rows: slice) -> "Lazy":
        return replace(self, rows=self.rows[rows])

    def to_dense(self) -> Tensor:
        return self.source(slice(self.rows.start, self.rows.stop))


def row_runs(matrix: Matrix, multiple: int = 1, weights: int = WEIGHTS_AT_ONCE) -> Iterator[slice]:
    """Runs of rows that hold about that many weights each, and a multiple of that many rows."""
    outputs, inputs = matrix.shape
    step = max(1, weights // (multiple * inputs)) * multiple
    return (slice(start, start + step) for start in range(0, outputs, step))


def in_parallel(work: Callable[[Job], None], jobs: Sequence[Job], threads: int) -> None:
    """Give each thread whole jobs, since torch would share out neither reading nor small steps."""
    if threads == 1 or len(jobs) == 1:
        for job in jobs:
            work(job)
        return
    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, "convert", torch.set_num_threads, (1,)) as pool:
            list(pool.map(work, jobs))
    finally:
        torch.set_num_threads(before)  # it is also the number with which new threads start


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
