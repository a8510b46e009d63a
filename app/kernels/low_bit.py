"""Weights of 4 to 6 bits, in the one scheme that covers GGUF, GPTQ, AWQ and the FP4 formats.

    weight = value of its code * scale * multiple + offset * minimum

A *group* of a row's weights shares a float16 scale and offset. Within it, each *block* of 32 or
each half of one shares a small multiple and minimum. A `Layout` says which of these it has.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .matrices import ROTATION, Lazy, Matrix, Stacked, rotate

BLOCK = 32
# A multiple is one byte. With "uint6", a block has a minimum of six bits too.
Multiple = Literal["", "int8", "uint6", "e8m0", "e4m3"]


@dataclass(frozen=True, slots=True)
class Layout:
    """One choice within the scheme. Each is named for the type that it holds without loss."""

    name: str
    bits: int = 4  # of a code
    zero: int = 0  # a code's value is the code less this,
    table: tuple[int, ...] = ()  # or else its entry here
    group: int = BLOCK
    has_offsets: bool = False
    multiple: Multiple = ""
    span: int = BLOCK  # weights that share a multiple

    @property
    def has_scales(self) -> bool:
        """A multiple that is itself a float needs no scale."""
        return self.multiple not in ("e8m0", "e4m3")

    @property
    def weight_bytes(self) -> float:
        multiple_bits = {"": 0, "uint6": 12}.get(self.multiple, 8)
        group_bits = 16 * (self.has_scales + self.has_offsets)
        return (self.bits + multiple_bits / self.span + group_bits / self.group) / 8


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
LAYOUTS = {
    each.name: each
    for each in (
        Layout("Q4_0", zero=8),
        Layout("Q4_1", has_offsets=True),
        Layout("Q4_0 in 128s", zero=8, group=128),
        Layout("Q4_1 in 128s", has_offsets=True, group=128),
        Layout("Q5_0", bits=5, zero=16),
        Layout("Q5_1", bits=5, has_offsets=True),
        Layout("Q4_K", group=256, has_offsets=True, multiple="uint6"),
        Layout("Q5_K", bits=5, group=256, has_offsets=True, multiple="uint6"),
        Layout("Q6_K", bits=6, zero=32, group=256, multiple="int8", span=16),
        Layout("IQ4_NL", table=_NONLINEAR),
        Layout("IQ4_XS", table=_NONLINEAR, group=256, multiple="int8"),
        Layout("MXFP4", table=_TWICE_E2M1, multiple="e8m0"),
        Layout("NVFP4", table=_TWICE_E2M1, multiple="e4m3", span=16),
    )
}
FITTED = LAYOUTS["Q4_1"]  # what `to_int4` gives


class Codes(NamedTuple):
    """Some rows of low-bit weights, with a byte for each code."""

    codes: Tensor  # uint8 [rows, inputs], in whole groups
    scales: Tensor | None = None  # [rows, groups], which kernels keep as float16
    offsets: Tensor | None = None
    multiples: Tensor | None = None  # uint8 [rows, spans]
    minima: Tensor | None = None


@cache
def _multiple_values(kind: Multiple) -> Tensor:
    """By byte. The floats are halved, since their table has twice the codes' values."""
    every = torch.arange(256, dtype=torch.uint8)
    if kind == "e8m0":
        return torch.exp2(every - 128.0)
    if kind == "e4m3":
        return every.view(torch.float8_e4m3fn).float().nan_to_num(0) / 2
    return every.view(torch.int8).float()


def lines(layout: Layout, rows: Codes) -> tuple[Tensor, Tensor | None]:
    """Each span's float32 scale and offset, [rows, spans], with its multiple and minimum in."""

    def spread(of_groups: Tensor | None, small: Tensor | None) -> Tensor | None:
        own = None if small is None else _multiple_values(layout.multiple)[small.int()]
        if of_groups is None:
            return own
        shared = of_groups.float().repeat_interleave(layout.group // layout.span, dim=1)
        return shared if own is None else shared * own

    scales = spread(rows.scales, rows.multiples)
    assert scales is not None
    return scales, spread(rows.offsets, rows.minima)


def dequantized(layout: Layout, rows: Codes) -> Tensor:
    if layout.table:
        values = torch.tensor(layout.table, dtype=torch.float32)[rows.codes.int()]
    else:
        values = rows.codes.float().sub_(layout.zero)
    scales, offsets = lines(layout, rows)
    spans = torch.unflatten(values, 1, (-1, layout.span)).mul_(scales[..., None])
    return (spans if offsets is None else spans.add_(offsets[..., None])).flatten(1)


@dataclass(frozen=True, slots=True)
class LowBit:
    """A `Matrix` of low-bit weights, whose rows are read only when they are asked for.

    The columns may stand for the layer's inputs in another order, or for rotated inputs.
    """

    layout: Layout
    source: Callable[[slice], Codes]
    rows: range  # of the source
    inputs: int  # the columns beyond these only pad
    order: Tensor | None = None  # int32 [inputs]: the input that each column multiplies
    rotated: bool = False  # each ROTATION of inputs is first multiplied by `hadamard()`
    gains: Tensor | None = None  # float32 [outputs]: a further factor for each row

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.inputs

    def __getitem__(self, rows: slice) -> "LowBit":
        gains = None if self.gains is None else self.gains[rows]
        return replace(self, rows=self.rows[rows], gains=gains)

    def read(self) -> Codes:
        return self.source(slice(self.rows.start, self.rows.stop))

    def to_dense(self) -> Tensor:
        dense = dequantized(self.layout, self.read())
        dense = (rotate(dense) if self.rotated else dense)[:, : self.inputs]
        dense = dense if self.gains is None else dense * self.gains[:, None]
        return dense if self.order is None else dense[:, self.order.argsort()]


def layout_of(matrix: Matrix) -> tuple[Layout | None, bool]:
    """What decides a matrix's packed format: its layout if it has one, and if it is rotated."""
    return (matrix.layout, matrix.rotated) if isinstance(matrix, LowBit) else (None, False)


def stack_together(first: Matrix, second: Matrix) -> bool:
    """Whether one product can do the work of both without converting either."""
    one, other = (getattr(each, "order", None) for each in (first, second))
    same_order = one is other if one is None or other is None else torch.equal(one, other)
    return same_order and layout_of(first) == layout_of(second)


def stack(parts: Sequence[Matrix]) -> Matrix:
    """One matrix for parts that `stack_together`."""
    first, whole = parts[0], Stacked(parts)
    if len(parts) == 1:
        return first
    if not isinstance(first, LowBit):
        return whole

    def read(rows: slice) -> Codes:
        pieces = [each.read() for each in whole[rows].parts if isinstance(each, LowBit)]
        return pieces[0] if len(pieces) == 1 else joined(pieces)

    return replace(first, source=read, rows=range(whole.shape[0]), gains=gains_of(parts))


def all_ordered(matrices: Sequence[Matrix]) -> Sequence[Matrix]:
    """If one of these has an order of columns, each gets one."""
    if all(getattr(each, "order", None) is None for each in matrices):
        return matrices
    plain = torch.arange(matrices[0].shape[1], dtype=torch.int32)
    return [
        replace(each, order=plain) if isinstance(each, LowBit) and each.order is None else each
        for each in matrices
    ]


def joined(pieces: Sequence[Codes]) -> Codes:
    fields = zip(*pieces, strict=True)
    codes, *rest = (None if each[0] is None else torch.cat(each) for each in fields)
    assert codes is not None
    return Codes(codes, *rest)


def gains_of(parts: Sequence[Matrix]) -> Tensor | None:
    """The gains of all their rows in turn, or None if none has any."""
    gains = [(getattr(part, "gains", None), part.shape[0]) for part in parts]
    if all(each is None for each, _ in gains):
        return None
    return torch.cat([torch.ones(rows) if each is None else each for each, rows in gains])


def scaled(matrix: Matrix, gains: Tensor | float) -> Matrix:
    """A matrix with each row times its gain, or all times one."""
    factors = torch.as_tensor(gains, dtype=torch.float32).expand(matrix.shape[0]).clone()
    if isinstance(matrix, LowBit):
        return replace(matrix, gains=factors if matrix.gains is None else factors * matrix.gains)

    def read(rows: slice) -> Tensor:
        return matrix[rows].to_dense() * factors[rows, None]

    return Lazy(read, range(len(factors)), matrix.shape[1])


def regrouped(groups: int, *sizes: int) -> Tensor:
    """The order that puts every group's first part first, then every second part, and so on."""
    parts = torch.arange(groups * sum(sizes)).view(groups, -1).split(sizes, dim=1)
    return torch.cat([part.flatten() for part in parts])


def reordered(matrix: Matrix, order: Tensor) -> Matrix:
    """The matrix of these rows, in this order. Neighbours in it should lie near each other."""

    def around(rows: slice) -> tuple[Any, Tensor]:
        first, last = (int(each) for each in order[rows].aminmax())
        return matrix[first : last + 1], order[rows] - first

    def read_codes(rows: slice) -> Codes:
        part, places = around(rows)
        codes, *rest = part.read()
        return Codes(codes[places], *(None if each is None else each[places] for each in rest))

    def read_dense(rows: slice) -> Tensor:
        part, places = around(rows)
        dense: Tensor = part.to_dense()
        return dense[places]

    if not isinstance(matrix, LowBit):
        return Lazy(read_dense, range(len(order)), matrix.shape[1])
    gains = None if matrix.gains is None else matrix.gains[order]
    return replace(matrix, source=read_codes, rows=range(len(order)), gains=gains)


def to_int4(matrix: Matrix, device: torch.device) -> LowBit:
    """A matrix rotated and rounded to 4 bits, on that device."""

    def read(rows: slice) -> Codes:
        weights = rotate(matrix[rows].to_dense().to(device, torch.float32))
        return _fit(weights.unflatten(1, (-1, BLOCK)))

    return LowBit(FITTED, read, range(matrix.shape[0]), matrix.shape[1], rotated=True)


def groups_in(matrix: LowBit) -> int:
    """How many groups a row has, with those that pad it."""
    whole = ROTATION if matrix.rotated else matrix.layout.group
    return -(-matrix.inputs // whole) * whole // matrix.layout.group


def _fit(blocks: Tensor) -> Codes:
    """Round, fit a line through the codes by least squares, and repeat."""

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
    scales, offsets = scales.half(), offsets.half()
    codes = rounded(scales.float(), offsets.float()).to(torch.uint8)
    return Codes(codes.flatten(1), scales[..., 0], offsets[..., 0])
