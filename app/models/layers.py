"""The parts that every network here is a stack of."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ..kernels.interface import Activation, Attention, Batch, Cache, Kernels, Linear, Norm, Rotary


@dataclass(frozen=True, slots=True)
class Pass:
    """One forward pass."""

    kernels: Kernels
    caches: Sequence[Cache]
    batch: Batch


@dataclass(frozen=True, slots=True)
class SelfAttention:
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
        qk = qkv[:, : queries + keys]
        if self.head_norm:
            qk = kernels.norm(qk, self.head_norm)
        if self.rotary:
            qk = kernels.rotate(qk, self.rotary, run.batch)
        kernels.store(qk[:, queries:], qkv[:, queries + keys :], cache, run.batch)
        return kernels.attend(qk[:, :queries], cache, attention, run.batch)


@dataclass(frozen=True, slots=True)
class CrossAttention:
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
    up: Linear
    out: Linear
    activation: Activation

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        return run.kernels.activate(run.kernels.linear(x, self.up), self.activation)


Branch = SelfAttention | CrossAttention | FeedForward


@dataclass(frozen=True, slots=True)
class Embedding:
    tokens: Tensor  # [vocabulary, hidden]
    scale: float = 1.0
    positions: Tensor | None = None  # [context, hidden]


@dataclass(frozen=True, slots=True)
class Stack:
    """Residual branches, each with a norm before it or after the sum."""

    embedding: Embedding
    branches: Sequence[tuple[Norm, Branch]]
    first_norm: Norm | None = None
    last_norm: Norm | None = None
    norm_before: bool = True

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        kernels = run.kernels
        if self.first_norm:
            x = kernels.norm(x, self.first_norm)
        for norm, branch in self.branches:
            if self.norm_before:
                x = kernels.linear(branch(run, kernels.norm(x, norm)), branch.out, residual=x)
            else:
                x = kernels.norm(kernels.linear(branch(run, x), branch.out, residual=x), norm)
        return kernels.norm(x, self.last_norm) if self.last_norm else x
