"""Layers that keep a state in place of keys and values, and their arithmetic in plain torch.

A *state* is one numbered entry in each such layer's `States`. A pass reads one state and writes
another, so a fork shares a number and a failed step can be run again.

A state cannot be cut back, so a drafted row never enters one. What it would add is kept in the
state's *tail*, and the next pass replays as many entries of that as were accepted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn import functional

from ..contracts import Ints

NO_STATE = -1
UNIT_EPSILON = 1e-6  # added to a squared length

States = Tensor  # float32 [states, ...], in the layout of the kernels that made it


class StateField(IntEnum):
    """The columns of `Batch.states`."""

    BEFORE = 0  # rows of its span that precede this one
    ROWS = 1  # of its span; 0 for a row that only pads
    SOURCE = 2  # the state that its span starts from. NO_STATE is all zeros
    REPLAYED = 3  # entries of that state's tail
    TARGET = 4  # the state that is written after this row, or NO_STATE
    DRAFTED = 5  # its place in the target's tail, from 1; 0 writes the state itself


@dataclass(frozen=True, slots=True, eq=False)
class Convolution:
    """A short causal convolution of each channel by itself. Its state is its last inputs."""

    taps: Tensor  # float32 [taps, channels], the oldest input's first
    bias: Tensor | None = None  # float32 [channels]
    silu: bool = False

    def state_shape(self, drafts: int) -> tuple[int, ...]:
        return len(self.taps) - 1 + drafts, self.taps.shape[1]


@dataclass(frozen=True, slots=True, eq=False)
class Recurrence:
    """The gated delta rule or Mamba-2's scan. Each head's state S is [key_size, value_size].

        step = softplus(logit + bias)
        S = S * exp(-rate * step)
        S = S + outer(key, update)
        output = query @ S

    The delta rule's update is `sigmoid(strength) * (value - key @ S)`, with keys of length 1 and
    queries of length `key_size ** -0.5`. Mamba-2's is `step * value`, and it adds `skip * value` to
    the output; it calls its values x, its keys B and its queries C.
    """

    heads: int
    key_heads: int  # each serves a run of neighbouring heads
    key_size: int
    value_size: int
    rates: Tensor  # float32 [heads], as are the next two
    biases: Tensor
    skips: Tensor | None = None  # None is the delta rule

    @property
    def is_delta(self) -> bool:
        return self.skips is None

    @property
    def width(self) -> int:
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def columns(self) -> tuple[int, int, int]:
        """Where an input's queries, keys and values start."""
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        return (0, keys, 2 * keys) if self.is_delta else (values + keys, values, 0)

    def state_shape(self, drafts: int) -> tuple[int, ...]:
        """A head has S, and then a key, an update and a decay for each entry of its tail."""
        keys, values = self.key_size, self.value_size
        return self.heads, keys * values + drafts * (keys + values + 1)


def _spans(rows: Ints | None) -> Iterator[tuple[range, int, int]]:
    """Each span's rows, its source, and how many entries it replays."""
    listed = [] if rows is None else rows.tolist()
    for row, (before, count, source, replayed, *_) in enumerate(listed):
        if count and not before:
            yield range(row, row + count), source, replayed


def _target(rows: Ints | None, row: int) -> list[int]:
    assert rows is not None
    return list(rows[row, StateField.TARGET :].tolist())


def convolve(x: Tensor, convolution: Convolution, states: States, rows: Ints | None) -> Tensor:
    taps, out = convolution.taps, torch.zeros_like(x, dtype=torch.float32)
    kept = len(taps) - 1
    for span, source, replayed in _spans(rows):
        earlier = states[source, replayed : replayed + kept]
        earlier = torch.zeros_like(earlier) if source == NO_STATE else earlier
        inputs = torch.cat([earlier, x[span.start : span.stop].float()])
        for tap, weights in enumerate(taps):
            out[span.start : span.stop] += inputs[tap : tap + len(span)] * weights
        for end, row in enumerate(span, len(taps)):
            target, drafted = _target(rows, row)
            if drafted:
                states[target, kept + drafted - 1] = inputs[end - 1]
            elif target != NO_STATE:
                states[target, :kept] = inputs[end - kept : end]
    out = out if convolution.bias is None else out + convolution.bias
    return (functional.silu(out) if convolution.silu else out).to(x.dtype)


def recur(x: Tensor, gates: Tensor, rule: Recurrence, states: States, rows: Ints | None) -> Tensor:
    heads, key_size, value_size = rule.heads, rule.key_size, rule.value_size
    queries, keys = (_key_heads(x[:, start:], rule) for start in rule.columns[:2])
    values = x[:, rule.columns[2] :][:, : heads * value_size].float().unflatten(1, (heads, -1))
    steps = functional.softplus(gates[:, -heads:].float() + rule.biases)[..., None]
    decays, out = torch.exp(-rule.rates[:, None] * steps), torch.zeros_like(values)
    shares = gates[:, :heads, None].float().sigmoid() if rule.is_delta else steps
    size, entry = key_size * value_size, key_size + value_size + 1
    for span, source, replayed in _spans(rows):
        state = states[source, :, :size].unflatten(1, (key_size, -1))
        state = torch.zeros_like(state) if source == NO_STATE else state.clone()
        for start in range(size, size + replayed * entry, entry):
            stored = states[source, :, start : start + entry]
            key, update, decay = stored.split([key_size, value_size, 1], dim=1)
            state.mul_(decay[..., None]).addcmul_(key[..., None], update[:, None])
        for row in span:
            state.mul_(decays[row, ..., None])
            known = (keys[row, :, None] @ state)[:, 0] if rule.is_delta else 0
            update = shares[row] * (values[row] - known)
            state.addcmul_(keys[row, ..., None], update[:, None])
            out[row] = (queries[row, :, None] @ state)[:, 0]
            target, drafted = _target(rows, row)
            if drafted:
                place = slice(size + (drafted - 1) * entry, size + drafted * entry)
                states[target, :, place] = torch.cat([keys[row], update, decays[row]], dim=1)
            elif target != NO_STATE:
                states[target, :, :size] = state.flatten(1)
    if rule.skips is None:
        out *= key_size**-0.5
    else:
        out += rule.skips[:, None] * values
    return out.flatten(1).to(x.dtype)


def _key_heads(x: Tensor, rule: Recurrence) -> Tensor:
    """[rows, heads, key_size], from the first columns."""
    own = x[:, : rule.key_heads * rule.key_size].float().unflatten(1, (rule.key_heads, -1))
    if rule.is_delta:
        own = own * (own.square().sum(2, keepdim=True) + UNIT_EPSILON).rsqrt()
    return torch.repeat_interleave(own, rule.heads // rule.key_heads, dim=1)
