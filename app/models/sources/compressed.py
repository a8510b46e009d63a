"""Checkpoints that keep `<layer>.weight_scale` or the like beside a layer's small numbers.

Those are compressed-tensors', FP8 ones and ModelOpt's. Each layer's own tensors tell its form.
Activations are never rounded as these formats allow, so the scales for that go unused.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import StartupError, UnsupportedModelError
from ...kernels.low_bit import BLOCK, LAYOUTS, Codes, Layout, LowBit, scaled
from ...kernels.matrices import Lazy, Matrix, Table
from . import Readers
from .packed import QuantizedWeights, fields_of, grouped_layout, grouped_matrix

METHODS = ("compressed-tensors", "fp8", "modelopt")
_FORMATS = (
    *("dense", "mixed-precision", "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    *("int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
)
_UNUSED = (
    *(
        f"*.{side}_{kind}"
        for side in ("input", "output", *"qkv")
        for kind in ("scale", "zero_point")
    ),
    *("*.input_global_scale", "*activation_scale", "*.kv_scale"),
)


@dataclass(frozen=True, slots=True)
class Scheme:
    """What a config tells that the tensors do not."""

    block_rows: int = 0  # that share a scale, where the last block may be smaller
    block_columns: int = 0
    asymmetric: bool = False  # every layer has zero points


def scheme_of(given: Mapping[str, Any]) -> Scheme:
    """Raises `UnsupportedModelError` for a form that we lack."""
    groups = [*(given.get("config_groups") or {}).values()]
    schemes = [each["weights"] for each in groups if isinstance(each, dict) and each.get("weights")]
    formats = [each.get("format") or "dense" for each in (given, *groups) if isinstance(each, dict)]
    formats.append((given.get("sparsity_config") or {}).get("format") or "dense")
    widths = {each.get("num_bits", 8) for each in schemes}
    for unsupported, what in (
        *((each not in _FORMATS, f"in the {each} layout") for each in formats),
        *((bits not in (4, 8), f"with {bits} bits") for bits in widths),
        (given.get("transform_config"), "with transforms"),
        (given.get("expert_dtype", "fp8") != "fp8", f"with {given.get('expert_dtype')} experts"),
    ):
        if unsupported:
            raise UnsupportedModelError(f"{given['quant_method']} {what} is not implemented")
    blocks = [given.get("weight_block_size"), *(each.get("block_structure") for each in schemes)]
    rows, columns = next((each for each in blocks if isinstance(each, list | tuple)), (0, 0))
    return Scheme(rows, columns, {each.get("symmetric") for each in schemes} == {False})


class CompressedWeights(QuantizedWeights):
    """Weights in which `<layer>.weight` or `.weight_packed` must be multiplied by its scales."""

    def __init__(self, readers: Readers, scheme: Scheme) -> None:
        super().__init__(readers)
        self._scheme = scheme

    def is_packed(self, name: str) -> bool:
        return self._scale_name(name) in self._readers

    def _scale_name(self, name: str) -> str:
        return f"{name}_scale_inv" if f"{name}_scale_inv" in self._readers else f"{name}_scale"

    def contents(self, name: str) -> tuple[Layout | None, int]:
        weight, count = name.removesuffix("_packed"), math.prod(self.shape(name))
        if not self.is_packed(weight):
            return None, 0 if ".weight_" in name else count
        dtype, groups = self.peek(name).dtype, math.prod(self.shape(self._scale_name(weight)))
        if dtype == torch.uint8:
            return LAYOUTS["NVFP4" if 2 * count == 16 * groups else "MXFP4"], 2 * count
        if dtype != torch.int32:
            return None, count
        weights = (
            int(self.peek(f"{weight}_shape").prod()) if f"{weight}_shape" in self else 8 * count
        )
        return grouped_layout(weights // max(groups, 1)) if weights > 4 * count else None, weights

    def matrix(self, name: str, *shape: int) -> Matrix:
        if not self.is_packed(name):
            return super().matrix(name, *shape)
        stored = f"{name}_packed" if f"{name}_packed" in self else name
        self.shape(stored)  # which names a weight that is missing
        if self._scheme.asymmetric:
            self.shape(f"{name}_zero_point")
        try:
            if (dtype := self.peek(stored).dtype) == torch.uint8:
                return self._fp4(name, stored, shape)
            if dtype == torch.int32:
                return self._packed_integers(name, shape)
            return self._bytes(name, shape)
        except (RuntimeError, IndexError, ZeroDivisionError) as error:  # as tensors are reshaped
            raise StartupError(f"the scales of the weight {name} do not fit it: {error}") from error

    def table(self, name: str, rows: int, width: int) -> Table:
        return self.matrix(name, rows, width).to_dense()

    def finish(self, *leftovers: str) -> None:
        super().finish(*leftovers, *_UNUSED)

    def _whole(self, name: str) -> Tensor:
        self.claim(name, *self.shape(name))
        return self.peek(name)

    def _bytes(self, name: str, shape: Sequence[int]) -> Matrix:
        """Int8 or FP8, with a scale for the tensor, or for each row, group or block of it."""
        self.claim(name, *shape)
        numbers, (*experts, outputs, inputs) = self.peek(name).flatten(0, -2), shape
        scales = self._whole(self._scale_name(name))
        scales = torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales.float()
        across = scales.shape[-1] if scales.dim() == len(shape) else 1
        grid = scales.reshape(math.prod(experts), -1, across)
        zeros = None
        if f"{name}_zero_point" in self:
            zeros = self._whole(f"{name}_zero_point").float().view(grid.shape)
        row = _owners(name, outputs, grid.shape[1], self._scheme.block_rows)
        row = (torch.arange(len(grid))[:, None] * grid.shape[1] + row).flatten()
        column = self._groups(name, inputs, across, self._scheme.block_columns)

        def read(rows: slice) -> Tensor:
            def spread(of_blocks: Tensor) -> Tensor:
                return of_blocks.flatten(0, 1)[row[rows]][:, column]

            values = numbers[rows].float()
            return (values if zeros is None else values - spread(zeros)) * spread(grid)

        return Lazy(read, range(len(numbers)), inputs)

    def _packed_integers(self, name: str, shape: Sequence[int]) -> Matrix:
        """Codes that are stored plus half their range, as their zero points are."""
        *leading, inputs = shape
        bits = 8 if self.shape(f"{name}_packed")[-1] == -(-inputs // 4) else 4
        words = self._integers(f"{name}_packed", *leading, -(-inputs * bits // 32)).flatten(0, -2)
        scales = self._whole(f"{name}_scale").float()
        groups = scales.shape[-1] if scales.dim() == len(shape) else 1
        scales = scales.reshape(-1, groups).expand(len(words), groups)
        zeros = torch.full_like(scales, 2 ** (bits - 1))
        if f"{name}_zero_point" in self:
            stored = self._whole(f"{name}_zero_point")
            if stored.dtype == torch.int32:  # packed along the outputs
                fields = fields_of(stored.mT.flatten(0, -2), bits)[:, : leading[-1]]
                zeros = fields.unflatten(0, (-1, groups)).mT.reshape(scales.shape).float()
            else:
                zeros += stored.reshape(-1, groups)
        if f"{name}_shape" in self:
            self._whole(f"{name}_shape")
        return grouped_matrix(
            lambda rows: fields_of(words[rows], bits)[:, :inputs],
            bits,
            scales,
            zeros,
            self._groups(name, inputs, groups),
        )

    def _groups(self, name: str, inputs: int, groups: int, size: int = 0) -> Tensor:
        """The group of each input. An index that is all -1 was never filled in."""
        if f"{name}_g_idx" in self and self._whole(f"{name}_g_idx").max() >= 0:
            return self._group_index(f"{name}_g_idx", inputs, groups)
        return _owners(name, inputs, groups, size)

    def _fp4(self, name: str, stored: str, shape: Sequence[int]) -> Matrix:
        *leading, inputs = shape
        self.claim(stored, *leading, inputs // 2)
        pairs, multiples = self.peek(stored).flatten(0, -2), self.peek(f"{name}_scale")
        layout = LAYOUTS["MXFP4" if multiples.dtype == torch.uint8 else "NVFP4"]
        self.claim(f"{name}_scale", *leading, inputs // layout.span)
        if multiples.dtype not in (torch.uint8, torch.float8_e4m3fn):
            raise StartupError(f"the weight {name}_scale is {multiples.dtype}, and should be FP8")
        multiples, missing = multiples.view(torch.uint8).flatten(0, -2), -inputs % BLOCK

        def read(rows: slice) -> Codes:
            codes = torch.nn.functional.pad(fields_of(pairs[rows], 4), (0, missing))
            own = torch.nn.functional.pad(multiples[rows], (0, missing // layout.span))
            return Codes(codes, multiples=own)

        matrix = LowBit(layout, read, range(len(pairs)), inputs)
        if layout.name == "MXFP4":
            return matrix
        if f"{name}_scale_2" in self:  # ModelOpt's
            gains = self._whole(f"{name}_scale_2").float().flatten()
        else:
            gains = 1 / self._whole(f"{name}_global_scale").float().flatten()
        return scaled(matrix, gains.repeat_interleave(len(pairs) // len(gains)))


def _owners(name: str, count: int, scales: int, size: int) -> Tensor:
    """Which of so many scales each row or column has. With a `size`, the last may have fewer."""
    if not (size and -(-count // size) == scales):
        size, rest = divmod(count, scales)
        if rest:
            raise StartupError(f"the scales of the weight {name} do not divide its shape")
    return torch.arange(count) // size
