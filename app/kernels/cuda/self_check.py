"""The check at start-up: each kernel against plain torch in float32, on the model's own shapes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..interface import Activation, Attention, Batch, Experts, Kernels, Linear, Norm, Part, Rotary
from ..ranking import Entries
from ..recurrent import NO_STATE, Convolution, Recurrence
from ..reference import ReferenceKernels
from ..transfers import Transfers
from .blocks import FEWEST_ROWS
from .experts import BUSY
from .steps import header_length, laid_out, views

TOLERANCE = 0.01  # of a row's norm; rounding to bfloat16 costs about a third of this
MIXTURE_TOLERANCE = 0.015  # it rounds several times, which costs up to half of this
_SPANS = ((70, 70), (3, 40), (1, 140))  # rows and keys: two tall tiles, short ones, and two parts
_WINDOW = 24  # in place of a real one, which no trial would reach the end of

# One operation, run on some kernels with inputs that are random but alike for all kernels.
Random = Callable[..., Tensor]
Trial = Callable[[Kernels, Random], Tensor]


class WrongResultError(Exception):
    """A kernel's result is not the reference's."""


@torch.inference_mode()
def check_parts(kernels: Kernels, parts: Iterable[Part], many_rows: int) -> None:
    """`many_rows` are enough for a quantized product to go another way."""
    distinct = {_signature(part): part for part in parts}.values()
    rotaries = [part for part in distinct if isinstance(part, Rotary)]
    for part in distinct:
        if isinstance(part, Norm):
            _compare(kernels, "norm", _norm(part))
        elif isinstance(part, Activation):
            _compare(kernels, "activation", _activation(part))
        elif isinstance(part, Attention):
            own: list[Rotary | None] = [r for r in rotaries if r.head_size == part.head_size]
            for rotary in own or [None]:
                _compare(kernels, "attention", _attention(part, rotary))
        elif isinstance(part, Convolution | Recurrence):
            _compare(kernels, type(part).__name__.lower(), _recurrent(part))
        elif isinstance(part, Linear):
            for rows in (3,) if part.scales is None else (3, *FEWEST_ROWS[1:], many_rows):
                _compare(kernels, "product", _product(part, rows))
        elif isinstance(part, Experts):
            # Every size of blocks, since no graph may have the rows to compile it.
            spread = max(1, part.router.layer.outputs / (BUSY * part.router.chosen))
            for rows in (3, *(math.ceil(each * spread) for each in FEWEST_ROWS[1:])):
                _compare(kernels, "mixture of experts", _mixture(part, rows), MIXTURE_TOLERANCE)
    _compare(kernels, "gate", _gate)
    _compare(kernels, "output layer", _logits)
    _compare(kernels, "sampler", _sampler)
    _compare(kernels, "draw", _draw)


def _signature(value: object) -> object:
    if is_dataclass(value):
        return type(value), *(_signature(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, list):
        return (*map(_signature, value),)
    return value.shape if isinstance(value, Tensor) else value


def _compare(fast: Kernels, name: str, trial: Trial, tolerance: float = TOLERANCE) -> None:
    def result(kernels: Kernels) -> Tensor:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> Tensor:
            rounded = torch.randn(shape, generator=generator).to(fast.dtype)
            return rounded.to(kernels.device, kernels.dtype)

        return trial(kernels, random).float().cpu()

    got, wanted = result(fast), result(ReferenceKernels(fast.device, torch.float32))
    error = float(((got - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-20)).max())
    if not error <= tolerance:
        raise WrongResultError(f"the {name} is off by {error:.1%}")


def _norm(norm: Norm) -> Trial:
    def trial(kernels: Kernels, random: Random) -> Tensor:
        plain = kernels.norm(x := random(5, norm.scale.numel()), norm)
        return torch.cat([plain, kernels.norm(x, norm, residual=x)])

    return trial


def _activation(activation: Activation) -> Trial:
    return lambda kernels, random: kernels.activate(random(5, 2048), activation)


def _gate(kernels: Kernels, random: Random) -> Tensor:
    x = random(5, 200)
    return torch.cat([kernels.gate(x, random(5, 1)), kernels.gate(x, random(5, 200), "silu")])


def _product(layer: Linear, rows: int) -> Trial:
    def trial(kernels: Kernels, random: Random) -> Tensor:
        plain = kernels.linear(x := random(rows, layer.inputs), layer)
        return torch.cat([plain, kernels.linear(x, layer, residual=plain.clone())])

    return trial


def _mixture(experts: Experts, rows: int) -> Trial:
    def trial(kernels: Kernels, random: Random) -> Tensor:
        batch = views(torch.zeros(header_length(rows), dtype=torch.int32).to(kernels.device), rows)
        plain = kernels.mix_experts(x := random(rows, experts.down.outputs), experts, batch)
        return torch.cat([plain, kernels.mix_experts(x, experts, batch, residual=plain.clone())])

    return trial


def _logits(kernels: Kernels, random: Random) -> Tensor:
    return kernels.logits(random(3, 128), kernels.pack_head(random(200, 128), random(200)))


def _sampler(kernels: Kernels, random: Random) -> Tensor:
    scores, seen, transfers = random(2, 64).float(), Entries(), Transfers(kernels.device)
    seen.add(1, np.arange(99, dtype=np.int32) % 40)
    seen.put(transfers, np.array([1, 2], np.float32))
    shares = transfers.put([0.4, 0.8])
    transfers.send()
    ranking = kernels.ranking(scores.shape[1])
    ranking.penalize_repeats(scores, seen)
    ranking.keep_nucleus(scores, shares.tensor)
    return torch.cat([scores.exp(), ranking.draw(scores, shares.tensor)], dim=1)


def _draw(kernels: Kernels, random: Random) -> Tensor:
    """From a vocabulary of several blocks."""
    scores = random(3, 20_000).float()
    uniforms = torch.tensor([0.3, 0.5, 0.9], dtype=torch.float64).to(kernels.device)
    return kernels.ranking(scores.shape[1]).draw(scores, uniforms)


def _attention(attention: Attention, rotary: Rotary | None) -> Trial:
    # Scores of deviation 1, so that a wrong scale shows, and a cap that they reach.
    size, window = attention.head_size, min(attention.window, _WINDOW)
    cap = min(attention.softcap, 2.0)
    attention = replace(attention, scale=size**-0.5, window=window, softcap=cap)
    width, pair = attention.heads * size, attention.kv_heads * size
    host = _trial_batch(len(rotary.table) if rotary else 1)
    rows = len(host.positions)

    def trial(kernels: Kernels, random: Random) -> Tensor:
        batch = _for(kernels, host)
        cache, x = (
            random(attention.kv_heads, len(host.table), 2, size),
            random(rows, width + 2 * pair),
        )
        queries, values = x[:, :width], x[:, width + pair :]
        if rotary:
            queries = kernels.rotate_and_store(x[:, : width + pair], values, rotary, cache, batch)
        else:
            kernels.store(x[:, width : width + pair], values, cache, batch)
        return kernels.attend(queries, cache, attention, batch)

    return trial


def _recurrent(part: Convolution | Recurrence) -> Trial:
    """A pass that ends with two drafted rows, one that goes on from the first, and a long one."""
    passes = (
        [(row, 5, NO_STATE, 0, 0 if row >= 2 else NO_STATE, max(row - 2, 0)) for row in range(5)],
        [(0, 1, 0, 1, 1, 0)],
        [(row, 20, 1, 0, NO_STATE, 0) for row in range(20)],
    )

    def trial(kernels: Kernels, random: Random) -> Tensor:
        states, results = kernels.new_states(2, part, drafts=2), []
        for rows in map(partial(np.array, dtype=np.int32), passes):
            zeros, spans = 0 * rows[:, 0], np.empty((0, 4), np.int32)
            batch = _for(kernels, Batch(zeros, zeros, zeros, spans, spans, states=rows))
            if isinstance(part, Convolution):
                x = random(len(rows), part.taps.shape[1])
                results.append(kernels.convolve(x, part, states, batch))
            else:
                x = random(len(rows), part.width)
                gates = random(len(rows), (1 + part.is_delta) * part.heads)
                results.append(kernels.recur(x, gates, part, states, batch))
        return torch.cat(results)

    return trial


def _for(kernels: Kernels, batch: Batch) -> Batch:
    if type(kernels) is ReferenceKernels:
        return batch
    rows = len(batch.positions)
    return views(torch.from_numpy(laid_out(batch, rows)).to(kernels.device), rows)


def _trial_batch(positions: int) -> Batch:
    table = np.random.default_rng(0).permutation(sum(keys for _, keys in _SPANS)).astype(np.int32)
    spans, start = [], 0
    cells: list[int] = []
    for rows, keys in _SPANS:
        spans.append((len(cells), rows, start, keys))
        start += keys
        cells += table[start - rows : start].tolist()
    new, where = np.array(cells, np.int32), np.array(spans, np.int32)
    # In each span, all rows but the first attend to each other.
    ahead = [rows - 1 - row if row else 0 for rows, _ in _SPANS for row in range(rows)]
    return Batch(new % positions, new, table, where, where, ahead=np.array(ahead, np.int32))
