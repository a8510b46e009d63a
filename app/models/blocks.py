"""The branches and blocks that every `Transformer` is a stack of."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.interface import (
    Activation,
    Attention,
    Batch,
    Cache,
    Kernels,
    Linear,
    Norm,
    Part,
    Rotary,
)


@dataclass(frozen=True, slots=True)
class Pass:
    """What every block needs during one forward pass."""

    kernels: Kernels
    caches: Sequence[Cache]
    batch: Batch


@dataclass(frozen=True, slots=True)
class SelfAttention:
    """The branch that stores its rows' keys and values, and attends to their history."""

    qkv: Linear
    out: Linear
    attention: Attention
    cache: int
    rotary: Rotary | None = None
    head_norm: Norm | None = None  # over each query head, then each key head

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        kernels, attention, cache = run.kernels, self.attention, run.caches[self.cache]
        queries = attention.heads * attention.head_size
        keys = attention.kv_heads * attention.head_size
        qkv = kernels.linear(x, self.qkv)
        qk, values = qkv[:, : queries + keys], qkv[:, queries + keys :]
        if self.head_norm:
            qk = kernels.norm(qk, self.head_norm)
        if self.rotary:
            q = kernels.rotate_and_store(qk, values, self.rotary, cache, run.batch)
        else:
            q = qk[:, :queries]
            kernels.store(qk[:, queries:], values, cache, run.batch)
        return kernels.attend(q, cache, attention, run.batch)


@dataclass(frozen=True, slots=True)
class CrossAttention:
    """The branch that attends to the encoder's output."""

    query: Linear
    key_value: Linear
    out: Linear
    attention: Attention
    cache: int

    def store_source(self, run: Pass, encoded: Tensor) -> None:
        pairs, half = run.kernels.linear(encoded, self.key_value), self.key_value.outputs // 2
        run.kernels.store(pairs[:, :half], pairs[:, half:], run.caches[self.cache], run.batch)

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        queries = run.kernels.linear(x, self.query)
        return run.kernels.attend(queries, run.caches[self.cache], self.attention, run.batch)


@dataclass(frozen=True, slots=True)
class FeedForward:
    """The branch that widens each row, activates it, and narrows it again."""

    up: Linear
    out: Linear
    activation: Activation

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        return run.kernels.activate(run.kernels.linear(x, self.up), self.activation)


# Calling a branch does all but its `out` layer, so that its block can add the residual in that.
Branch = SelfAttention | CrossAttention | FeedForward


class Block(Protocol):
    """A branch with its norms and its residual connection."""

    @property
    def branch(self) -> Branch: ...

    def __call__(self, run: Pass, x: Tensor) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class PreNorm:
    """The block `x + branch(norm(x))`."""

    norm: Norm
    branch: Branch

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        inner = self.branch(run, run.kernels.norm(x, self.norm))
        return run.kernels.linear(inner, self.branch.out, residual=x)


@dataclass(frozen=True, slots=True)
class PostNorm:
    """The block `norm(x + branch(x))`."""

    norm: Norm
    branch: Branch

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        total = run.kernels.linear(self.branch(run, x), self.branch.out, residual=x)
        return run.kernels.norm(total, self.norm)


@dataclass(frozen=True, slots=True)
class Embedding:
    """The tables of token vectors and, if the model has them, of position vectors."""

    tokens: Tensor  # [vocabulary, hidden]
    scale: float = 1.0
    positions: Tensor | None = None  # [context, hidden]

    def look_up(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        x = self.tokens.index_select(0, ids).to(dtype)
        return x if self.scale == 1 else x * self.scale


@dataclass(frozen=True, slots=True)
class Stack:
    """An encoder or a decoder: its embedding, and its blocks between two optional norms."""

    embedding: Embedding
    blocks: Sequence[Block]
    first_norm: Norm | None = None
    last_norm: Norm | None = None

    @property
    def branches(self) -> list[Branch]:
        return [block.branch for block in self.blocks]

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        if self.first_norm:
            x = run.kernels.norm(x, self.first_norm)
        for block in self.blocks:
            x = block(run, x)
        return run.kernels.norm(x, self.last_norm) if self.last_norm else x


def parts_of(whole: object) -> Iterator[Part]:
    """The kernels' operands anywhere within a stack, a block or a list of them."""
    if isinstance(whole, Part):
        yield whole
    elif is_dataclass(whole):
        yield from parts_of([getattr(whole, field.name) for field in fields(whole)])
    elif isinstance(whole, list | tuple):
        for item in whole:
            yield from parts_of(item)
