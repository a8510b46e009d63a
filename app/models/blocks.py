"""The branches and blocks that every `Transformer` is a stack of."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import reduce
from itertools import accumulate, pairwise
from typing import Protocol

from torch import Tensor

from ..kernels.interface import Activation, Attention, Experts, Norm, Part, Rotary
from ..kernels.recurrent import Convolution, Recurrence
from .layers import Embedding, Pass, Projection


@dataclass(frozen=True, slots=True)
class SelfAttention:
    """The branch that stores its rows' keys and values, and attends to their history.

    `qkv` gives any gates, then queries, keys and values. Without values the keys serve as both, and
    without either it reads the cache that an earlier layer has filled.
    """

    qkv: Projection
    out: Projection
    attention: Attention
    cache: int
    rotary: Rotary | None = None
    norms: Sequence[Norm] = ()  # side by side, over the queries and then the keys
    value_norm: Norm | None = None
    gated: bool = False  # the result is multiplied by the sigmoids of the gates

    def __call__(self, run: Pass, x: Tensor, residual: Tensor | None = None) -> Tensor:
        kernels, attention, cache = run.kernels, self.attention, run.caches[self.cache]
        queries = attention.heads * attention.head_size
        projected, windowed = self.qkv(run, x), bool(attention.window)
        qkv = projected[:, queries * self.gated :]
        keys = min(attention.kv_heads * attention.head_size, qkv.shape[1] - queries)
        qk, values = qkv[:, : queries + keys], qkv[:, qkv.shape[1] - keys :]
        if self.value_norm:
            values = kernels.norm(values, self.value_norm)
        if self.norms:
            edges = pairwise(accumulate((each.scale.numel() for each in self.norms), initial=0))
            parts = zip(self.norms, edges, strict=True)
            qk = reduce(kernels.concatenate, [kernels.norm(qk[:, a:b], n) for n, (a, b) in parts])
        if self.rotary:
            q = kernels.rotate_and_store(qk, values, self.rotary, cache, run.batch, windowed)
        else:
            q = qk[:, :queries]
            kernels.store(qk[:, queries:], values, cache, run.batch, windowed)
        mixed = kernels.attend(q, cache, attention, run.batch)
        if self.gated:
            mixed = kernels.gate(mixed, projected[:, :queries])
        return self.out(run, mixed, residual)


@dataclass(frozen=True, slots=True)
class CrossAttention:
    """The branch that attends to the encoder's output."""

    query: Projection
    key_value: Projection
    out: Projection
    attention: Attention
    cache: int

    def store_source(self, run: Pass, encoded: Tensor) -> None:
        pairs, half = self.key_value(run, encoded), self.key_value.outputs // 2
        run.kernels.store(pairs[:, :half], pairs[:, half:], run.caches[self.cache], run.batch)

    def __call__(self, run: Pass, x: Tensor, residual: Tensor | None = None) -> Tensor:
        queries = self.query(run, x)
        mixed = run.kernels.attend(queries, run.caches[self.cache], self.attention, run.batch)
        return self.out(run, mixed, residual)


@dataclass(frozen=True, slots=True)
class ShortConvolution:
    """The branch that convolves its rows between two gates."""

    inputs: Projection  # the first gate, the second, and the values
    out: Projection
    convolution: Convolution

    def __call__(self, run: Pass, x: Tensor, residual: Tensor | None = None) -> Tensor:
        gate, (before, after, values) = run.kernels.gate, self.inputs(run, x).chunk(3, dim=1)
        mixed = _convolved(run, gate(values, before, "identity"), self.convolution)
        return self.out(run, gate(mixed, after, "identity"), residual)


@dataclass(frozen=True, slots=True)
class DeltaNet:
    """The branch around the gated delta rule."""

    inputs: Projection  # those of the rule, the output's gates, and the rule's own gates
    out: Projection
    convolution: Convolution
    rule: Recurrence
    norm: Norm

    def __call__(self, run: Pass, x: Tensor, residual: Tensor | None = None) -> Tensor:
        kernels, rule = run.kernels, self.rule
        widths = [rule.width, rule.heads * rule.value_size, 2 * rule.heads]
        inputs, output_gates, gates = self.inputs(run, x).split(widths, dim=1)
        inputs = _convolved(run, inputs, self.convolution)
        mixed = kernels.recur(inputs, gates, rule, run.states[rule], run.batch)
        gated = kernels.gate(kernels.norm(mixed, self.norm), output_gates, "silu")
        return self.out(run, gated, residual)


@dataclass(frozen=True, slots=True)
class Mamba:
    """The branch around Mamba-2's scan."""

    inputs: Projection  # the output's gates, the scan's inputs, and its steps
    out: Projection
    convolution: Convolution
    rule: Recurrence
    norm: Norm

    def __call__(self, run: Pass, x: Tensor, residual: Tensor | None = None) -> Tensor:
        kernels, rule = run.kernels, self.rule
        widths = [rule.heads * rule.value_size, rule.width, rule.heads]
        output_gates, inputs, steps = self.inputs(run, x).split(widths, dim=1)
        inputs = _convolved(run, inputs, self.convolution)
        mixed = kernels.recur(inputs, steps, rule, run.states[rule], run.batch)
        gated = kernels.gate(mixed, output_gates, "silu")
        return self.out(run, kernels.norm(gated, self.norm), residual)


def _convolved(run: Pass, x: Tensor, convolution: Convolution) -> Tensor:
    return run.kernels.convolve(x, convolution, run.states[convolution], run.batch)


@dataclass(frozen=True, slots=True)
class FeedForward:
    """The branch that widens each row, activates it, and narrows it again."""

    up: Projection
    out: Projection
    activation: Activation
    gate: Projection | None = None  # of one output, whose sigmoid scales the row; `out` has no bias

    def __call__(self, run: Pass, x: Tensor, residual: Tensor | None = None) -> Tensor:
        inner = run.kernels.activate(self.up(run, x), self.activation)
        if self.gate:
            inner = run.kernels.gate(inner, self.gate(run, x))
        return self.out(run, inner, residual)


@dataclass(frozen=True, slots=True)
class Mixture:
    """The branch that sends each row through a few of many experts, and through any shared one."""

    experts: Experts
    shared: FeedForward | None = None

    def __call__(self, run: Pass, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.shared:
            assert residual is not x  # a GPU would add into it before the experts have read it
            residual = self.shared(run, x, residual)
        return run.kernels.mix_experts(x, self.experts, run.batch, residual)


# A branch adds the residual itself, since that costs nothing in its last layer.
Mixer = SelfAttention | ShortConvolution | DeltaNet | Mamba  # what lets a row see its history
Branch = Mixer | CrossAttention | FeedForward | Mixture


class Block(Protocol):
    """A branch with its norms and its residual connection."""

    @property
    def branch(self) -> Branch | None: ...

    def __call__(self, run: Pass, x: Tensor) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class PreNorm:
    """The block `x + branch(norm(x))`."""

    norm: Norm
    branch: Branch

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        return self.branch(run, run.kernels.norm(x, self.norm), residual=x)


@dataclass(frozen=True, slots=True)
class PostNorm:
    """The block `norm(x + branch(x))`."""

    norm: Norm
    branch: Branch

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        return run.kernels.norm(self.branch(run, x, residual=x), self.norm)


@dataclass(frozen=True, slots=True)
class SandwichNorm:
    """The block `x + after(branch(before(x)))`."""

    before: Norm
    after: Norm
    branch: Branch

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        inner = self.branch(run, run.kernels.norm(x, self.before))
        return run.kernels.norm(inner, self.after, residual=x)


@dataclass(frozen=True, slots=True)
class LayerInputs:
    """A further input for each layer, side by side: a token's own, plus its projected embedding."""

    embedding: Embedding
    projection: Projection
    norm: Norm
    padding: int  # the token whose own input goes with a vector that is given


@dataclass(frozen=True, slots=True)
class AddedInput:
    """The block that adds some columns of `Pass.layer_inputs`."""

    columns: slice
    branch = None

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        assert run.layer_inputs is not None
        return run.kernels.add(x, run.layer_inputs[:, self.columns])


@dataclass(frozen=True, slots=True)
class Stack:
    """An encoder or a decoder: its embedding, and its blocks between two optional norms."""

    embedding: Embedding
    blocks: Sequence[Block]
    first_norm: Norm | None = None
    last_norm: Norm | None = None
    layer_inputs: LayerInputs | None = None  # the input then ends with its embedding's vectors
    added_inputs: int = 0  # or with so many columns for `AddedInput`s, which only pictures fill

    @property
    def branches(self) -> list[Branch]:
        return [block.branch for block in self.blocks if block.branch]

    def __call__(self, run: Pass, x: Tensor) -> Tensor:
        if own := self.layer_inputs:
            x, looked_up = x[:, : -own.projection.outputs], x[:, -own.projection.outputs :]
            inputs = run.kernels.norm(own.projection(run, x), own.norm, residual=looked_up)
            run = replace(run, layer_inputs=inputs)
        elif added := self.added_inputs:
            x, run = x[:, :-added], replace(run, layer_inputs=x[:, -added:])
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
