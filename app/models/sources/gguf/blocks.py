"""GGUF's quantized types: rows of their blocks as floats, or as the codes that they hold."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from torch import Tensor

from ....errors import StartupError
from ....kernels.low_bit import LAYOUTS, Codes

FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}


@dataclass(frozen=True, slots=True)
class Blocks:
    """A tensor in any of GGUF's types. It is both a `Matrix` and a `Table`."""

    data: NDArray[np.uint8]  # [rows, bytes]
    kind: Kind
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Blocks":
        data = self.data[rows]
        return replace(self, data=data, shape=(len(data), *self.shape[1:]))

    def moved(self, order: NDArray[np.int64]) -> "Blocks":
        """With each row's blocks in that order."""
        blocks = self.data.reshape(len(self.data), len(order), -1).take(order, axis=1)
        return replace(self, data=blocks.reshape(self.data.shape))

    def to_dense(self) -> Tensor:
        if self.kind in FLOATS:
            return torch.from_numpy(self.data).view(FLOATS[self.kind])
        try:
            return torch.from_numpy(dequantize(self.data, self.kind))
        except NotImplementedError as error:
            raise StartupError(f"the GGUF type {self.kind.name} is not supported") from error

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self[index.numpy()].to_dense()

    def codes(self) -> Codes:
        """For a type that is one of `LAYOUTS`."""
        blocks = torch.from_numpy(self.data).view(-1, GGML_QUANT_SIZES[self.kind][1])
        fields = _READERS.get(self.kind.name, _plain)(blocks, self.kind.name)
        codes, *rest = (x if x is None else x.reshape(len(self.data), -1) for x in fields)
        assert codes is not None
        return Codes(codes, *rest)


def _fields(data: Tensor, run: int, bits: int) -> Tensor:
    """Each run of bytes as that many lowest fields, then as many next ones, and so on."""
    runs = torch.unflatten(data, 1, (-1, run)).clone(memory_format=torch.contiguous_format)
    mask = 2**bits - 1
    if run % 4 == 0:  # four at a time
        runs, mask = runs.view(torch.int32), 0x01010101 * mask
    fields = [(runs >> shift if shift else runs) & mask for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=2).view(torch.uint8).flatten(1)


def _half(data: Tensor) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(torch.float16)


def _plain(blocks: Tensor, name: str) -> Codes:
    """Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL."""
    layout, codes = LAYOUTS[name], _fields(blocks[:, -16:], 16, 4)
    if layout.bits == 5:
        codes.add_(_fields(blocks[:, -20:-16], 1, 1), alpha=16)
    return Codes(codes, _half(blocks[:, :2]), _half(blocks[:, 2:4]) if layout.has_offsets else None)


def _with_minima(blocks: Tensor, name: str) -> Codes:
    """Q4_K and Q5_K. The last four multiples and minima borrow the top bits of the first four."""
    codes = _fields(blocks[:, -128:], 32, 4)
    if name == "Q5_K":
        codes.add_(_fields(blocks[:, 16:48], 32, 1), alpha=16)
    first, second, shared = blocks[:, 4:16].split(4, dim=1)
    multiples = torch.cat([first & 63, shared & 15 | first >> 6 << 4], dim=1)
    minima = torch.cat([second & 63, shared >> 4 | second >> 6 << 4], dim=1)
    return Codes(codes, _half(blocks[:, :2]), -_half(blocks[:, 2:4]), multiples, minima)


def _q6_k(blocks: Tensor, _: str) -> Codes:
    low, high, multiples, scale = blocks.split([128, 64, 16, 2], dim=1)
    codes = _fields(low, 64, 4).add_(_fields(high, 32, 2), alpha=16)
    return Codes(codes, _half(scale), multiples=multiples)


def _iq4_xs(blocks: Tensor, _: str) -> Codes:
    scale, high, low, codes = blocks.split([2, 2, 4, 128], dim=1)
    multiples = _fields(low, 1, 4).add_(_fields(high, 1, 2), alpha=16).view(torch.int8) - 32
    return Codes(_fields(codes, 16, 4), _half(scale), multiples=multiples.view(torch.uint8))


def _mxfp4(blocks: Tensor, _: str) -> Codes:
    return Codes(_fields(blocks[:, 1:], 16, 4), multiples=blocks[:, :1])


def _nvfp4(blocks: Tensor, _: str) -> Codes:
    multiples = blocks[:, :4] & 127
    return Codes(
        _fields(blocks[:, 4:], 8, 4), multiples=multiples.masked_fill_(multiples == 127, 0)
    )


_READERS: dict[str, Callable[[Tensor, str], Codes]] = {
    **dict.fromkeys(("Q4_K", "Q5_K"), _with_minima),
    **{"Q6_K": _q6_k, "IQ4_XS": _iq4_xs, "MXFP4": _mxfp4, "NVFP4": _nvfp4},
}
