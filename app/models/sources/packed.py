"""GPTQ and AWQ checkpoints, whose layers are small integers packed into int32 words.

In both, a weight is `(code - zero) * scale`, with a zero and a scale for each group of inputs.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import StartupError, UnsupportedModelError
from ...kernels.low_bit import BLOCK, LAYOUTS, Codes, Layout, LowBit
from ...kernels.matrices import Lazy, Matrix
from . import Readers, Weights

METHODS = ("gptq", "awq")
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in its word, of each of eight neighbouring outputs
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True, slots=True)
class Packing:
    """How a checkpoint's layers are packed."""

    method: str
    bits: int
    zeros_less_one: bool  # GPTQ's first format stores each zero minus one


def packing_of(method: str, given: Mapping[str, Any]) -> Packing:
    """Raises `UnsupportedModelError` for a form that we lack."""
    bits = given.get("bits", given.get("w_bit"))
    if method == "gptq":
        layout = given.get("checkpoint_format") or given.get("format") or "gptq"
        layout = "marlin" if given.get("is_marlin_format") else layout
    else:
        layout = given.get("version") or given.get("format") or "gemm"
    layout, widths = layout.lower(), (4, 8) if method == "gptq" else (4,)
    overrides = (given.get("dynamic") or {}).values()
    for unsupported, what in (
        (bits not in widths, f"with {bits} bits"),
        (layout not in ("gptq", "gptq_v2", "gemm"), f"in the {layout} layout"),
        (given.get("zero_point") is False, "without zero points"),
        (str(given.get("backend")).lower() == "llm-awq", "in the llm-awq layout"),
        (given.get("pack_dtype", "int32") != "int32", f"packed in {given.get('pack_dtype')}"),
        (any(each.get("bits", bits) != bits for each in overrides), "with mixed bit widths"),
        (given.get("rotation") or given.get("adapter"), "with a rotation or an adapter"),
    ):
        if unsupported:
            raise UnsupportedModelError(f"{method.upper()} {what} is not implemented")
    return Packing(method, bits, zeros_less_one=layout == "gptq")


def fields_of(words: Tensor, bits: int) -> Tensor:
    """uint8 [rows, fields]: the fields of each row's words, lowest first."""
    fields = words.contiguous().view(torch.uint8)
    if bits == 8:
        return fields
    pairs = fields.to(torch.int16)  # each nibble moves to a byte of its own
    return (pairs | pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def grouped_layout(size: int, symmetric: bool = False) -> Layout | None:
    """The layout for 4-bit groups of that size, if they are made of whole blocks."""
    name = ("Q4_0" if symmetric else "Q4_1") + " in 128s" * (size % 128 == 0)
    return None if size % BLOCK else LAYOUTS[name]


def grouped_matrix(
    codes: Callable[[slice], Tensor], bits: int, scales: Tensor, zeros: Tensor, group: Tensor
) -> Matrix:
    """`(codes - zeros) * scales`. Those are float32 [outputs, groups]; `group` is by input."""
    (sorted_groups, order), outputs = group.sort(stable=True), range(len(scales))
    size = math.gcd(*group.bincount().tolist())
    if bits != 4 or not (layout := grouped_layout(size, symmetric=bool((zeros == 8).all()))):

        def floats(rows: slice) -> Tensor:
            return (codes(rows) - zeros[rows, group]).mul_(scales[rows, group])

        return Lazy(floats, outputs, len(group))
    in_order = torch.equal(group, sorted_groups)  # GPTQ's `desc_act` scatters each group
    firsts = sorted_groups[:: layout.group]

    def read(rows: slice) -> Codes:
        scale, own = scales[rows, firsts], codes(rows)
        offsets = -scale * zeros[rows, firsts] if layout.has_offsets else None
        return Codes(own if in_order else own[:, order], scale, offsets)

    return LowBit(layout, read, outputs, len(group), None if in_order else order.int())


class QuantizedWeights(Weights):
    """Weights in which several tensors may stand for one `<layer>.weight`."""

    quantized = True

    def __contains__(self, name: str) -> bool:
        return super().__contains__(name) or self.is_packed(name)

    def take(self, name: str, *shape: int) -> Tensor:
        if (tensor := super().take(name, *shape)).itemsize == 1:
            raise StartupError(f"the checkpoint lacks the scale of the FP8 weight {name}")
        return tensor

    def _integers(self, name: str, *shape: int) -> Tensor:
        self.claim(name, *shape)
        if (tensor := self.peek(name)).dtype != torch.int32:
            raise StartupError(f"the weight {name} is {tensor.dtype}, and should be int32")
        return tensor

    def _group_index(self, name: str, inputs: int, groups: int) -> Tensor:
        group = self._integers(name, inputs).long()
        if not 0 <= group.min() <= group.max() < groups:
            raise StartupError(f"the weight {name} names groups that the layer lacks")
        return group


class PackedWeights(QuantizedWeights):
    """Weights in which `<layer>.qweight`, `.qzeros` and `.scales` stand for `<layer>.weight`."""

    def __init__(self, readers: Readers, packing: Packing) -> None:
        super().__init__(readers)
        self._packing = packing

    def is_packed(self, name: str) -> bool:
        return name.removesuffix("weight") + "qweight" in self._readers

    def contents(self, name: str) -> tuple[Layout | None, int]:
        (layer, _, kind), count = name.rpartition("."), math.prod(self.shape(name))
        if kind != "qweight":
            return None, 0 if kind in ("qzeros", "scales", "g_idx") else count
        count, bits = count * 32 // self._packing.bits, self._packing.bits
        size = count // max(math.prod(self.shape(f"{layer}.scales")), 1)
        return grouped_layout(size) if bits == 4 else None, count

    def matrix(self, name: str, *shape: int) -> Matrix:
        if not self.is_packed(name):
            return super().matrix(name, *shape)
        layer, bits = name.removesuffix(".weight"), self._packing.bits
        if len(shape) > 2:
            raise StartupError(f"{layer} packs all its experts in one tensor, which is not read")
        outputs, inputs = shape
        groups, per_word = self.shape(f"{layer}.scales")[0], 32 // bits
        scales = self.take(f"{layer}.scales", groups, outputs).float().T
        zeros = self._integers(f"{layer}.qzeros", groups, outputs // per_word)
        if self._packing.zeros_less_one:  # taken from the whole word, so a 0 borrows from the next
            zeros = zeros + _ONE_IN_EACH_FIELD[bits]
        is_awq = self._packing.method == "awq"
        stored = (inputs, outputs // per_word) if is_awq else (inputs // per_word, outputs)
        words = self._integers(f"{layer}.qweight", *stored)

        def codes(rows: slice) -> Tensor:
            if not is_awq:
                return self._unpacked(words[:, rows].T)
            whole = self._unpacked(words[:, rows.start // 8 : -(-rows.stop // 8)])
            return whole.T[rows.start % 8 :][: rows.stop - rows.start]

        # Old tools write a bias of zeros for a layer that has none.
        if f"{layer}.bias" in self and not self.peek(f"{layer}.bias").any():
            self.claim(f"{layer}.bias", outputs)
        group = self._group_of_inputs(layer, inputs, groups)
        return grouped_matrix(codes, bits, scales, self._unpacked(zeros).T.float(), group)

    def _unpacked(self, words: Tensor) -> Tensor:
        fields = fields_of(words, self._packing.bits)
        if self._packing.method == "awq":
            fields = fields.unflatten(1, (-1, 8))[:, :, _AWQ_PLACES].flatten(1)
        return fields

    def _group_of_inputs(self, layer: str, inputs: int, groups: int) -> Tensor:
        if f"{layer}.g_idx" in self:
            return self._group_index(f"{layer}.g_idx", inputs, groups)
        if inputs % groups:
            raise StartupError(f"{layer} has {groups} groups, which do not divide its inputs")
        return torch.arange(inputs) // (inputs // groups)
