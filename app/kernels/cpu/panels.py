"""How low-bit weights lie in memory: in panels of PANEL outputs, one group after another.

A group of a panel is a few *sections*. In each, an output has its own lane of every vector.
Codes come as *quads*, the four bytes of a lane. Their low four bits and their high bits lie in
two planes, where each byte holds the fields of several consecutive quads.
"""

from functools import cache
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..low_bit import BLOCK, Codes, Layout
from .target import PANEL


class Section(NamedTuple):
    """The place of one kind of number within a group."""

    start: int  # in bytes
    end: int
    dtype: torch.dtype


@cache
def sections(layout: Layout) -> dict[str, Section]:
    """A six-bit minimum has its low bits in `minima`, and its high ones above its multiple."""
    blocks = layout.group // BLOCK
    counts = {  # for each output
        "scales": (layout.has_scales, torch.float16),
        "offsets": (layout.has_offsets, torch.float16),
        "minima": (layout.multiple == "uint6", torch.int32),
        "multiples": (bool(layout.multiple) * layout.group // layout.span, torch.uint8),
        "high": (blocks * (layout.bits - 4), torch.int32),
        "low": (blocks * 4, torch.int32),
    }
    found, start = {}, 0
    for name, (count, dtype) in counts.items():
        if count:
            found[name] = Section(start, start := start + PANEL * count * dtype.itemsize, dtype)
    return found


def group_bytes(layout: Layout) -> int:
    return sections(layout)["low"].end


def each_byte(value: int) -> int:
    return value * 0x01010101


def _merged(fields: Tensor, bits: int) -> Tensor:
    """Int32 [rows, n] as [rows, n * bits / 8], if each of its bytes has only that many bits."""
    first, *others = torch.unflatten(fields, 1, (-1, 8 // bits)).unbind(2)
    for place, field in enumerate(others, 1):
        first = first.add(field, alpha=1 << bits * place)
    return first


def write_panels(layout: Layout, rows: Codes, panels: Tensor) -> None:
    """Fill [panels, groups, bytes]. Outputs beyond the rows get zeros."""
    fields = {"scales": rows.scales, "offsets": rows.offsets, "multiples": rows.multiples}
    quads = rows.codes.contiguous().view(torch.int32)
    if layout.bits > 4:
        high = (quads >> 4).bitwise_and_(each_byte(15))
        fields["high"], quads = _merged(high, layout.bits - 4), quads & each_byte(15)
    fields["low"] = _merged(quads, 4)
    if rows.minima is not None and rows.multiples is not None:
        fields["multiples"] = rows.multiples | rows.minima >> 4 << 6
        fields["minima"] = _merged((rows.minima & 15).contiguous().view(torch.int32), 4)
    for name, (start, end, dtype) in sections(layout).items():
        values = cast(Tensor, fields[name])
        values = pad(values, (0, 0, 0, missing)) if (missing := -len(values) % PANEL) else values
        lanes = values.reshape(len(panels), PANEL, panels.shape[1], -1).permute(0, 2, 3, 1)
        panels[..., start:end].view(dtype).unflatten(2, (-1, PANEL))[:] = lanes
