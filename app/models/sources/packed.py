"""GPTQ and AWQ checkpoints, whose layers are small integers packed into int32 words.

In both, a weight is `(code - zero) * scale`, with a zero and a scale for each group of inputs.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import StartupError, UnsupportedModelError
from ...kernels.matrices import BLOCK, Int4, Matrix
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


def packing_of(config: Any) -> Packing | None:
    """None if the weights are floats. Raises `UnsupportedModelError` for a form that we lack."""
    given: Mapping[str, Any] = getattr(config, "quantization_config", None) or {}
    if not given:
        return None
    if (method := str(given.get("quant_method")).lower()) not in METHODS:
        raise UnsupportedModelError(f"the quantization method {method!r} is not implemented")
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


class PackedWeights(Weights):
    """Weights in which `<layer>.qweight`, `.qzeros` and `.scales` stand for `<layer>.weight`."""

    quantized = True

    def __init__(self, readers: Readers, packing: Packing) -> None:
        super().__init__(readers)
        self._packing = packing
        words = sum(math.prod(shape) for n, (shape, _) in readers.items() if n.endswith(".qweight"))
        self.count += words * (32 // packing.bits - 1)
        self.int4_count = 8 * words if packing.bits == 4 else 0

    def __contains__(self, name: str) -> bool:
        return super().__contains__(name) or self.is_packed(name)

    def is_packed(self, name: str) -> bool:
        return super().__contains__(name.removesuffix("weight") + "qweight")

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        if not self.is_packed(name):
            return super().matrix(name, outputs, inputs)
        layer, per_word = name.removesuffix(".weight"), 32 // self._packing.bits
        groups = self.shape(f"{layer}.scales")[0]
        scales = self.take(f"{layer}.scales", groups, outputs).float().T
        words = self._integers(f"{layer}.qzeros", groups, outputs // per_word)
        if self._packing.zeros_less_one:  # taken from the whole word, so a 0 borrows from the next
            words = words + _ONE_IN_EACH_FIELD[self._packing.bits]
        offsets = -scales * self._unpacked(words).T
        if self._packing.method == "awq":
            words = self._integers(f"{layer}.qweight", inputs, outputs // per_word)
            codes = self._unpacked(words).T
        else:
            codes = self._unpacked(
                self._integers(f"{layer}.qweight", inputs // per_word, outputs).T
            )
        # Old tools write a bias of zeros for a layer that has none.
        if f"{layer}.bias" in self and not self.peek(f"{layer}.bias").any():
            self.claim(f"{layer}.bias", outputs)
        return self._assembled(codes, scales, offsets, self._group_of_inputs(layer, inputs, groups))

    def _integers(self, name: str, *shape: int) -> Tensor:
        self.claim(name, *shape)
        if (tensor := self.peek(name)).dtype != torch.int32:
            raise StartupError(f"the weight {name} is {tensor.dtype}, and should be int32")
        return tensor

    def _unpacked(self, words: Tensor) -> Tensor:
        """uint8 [rows, fields]: each word's fields, lowest first or in AWQ's order."""
        fields = words.contiguous().view(torch.uint8)
        if self._packing.bits == 4:
            fields = torch.stack([fields & 15, fields >> 4], dim=2).flatten(1)
        if self._packing.method == "awq":
            fields = fields.unflatten(1, (-1, 8))[:, :, _AWQ_PLACES].flatten(1)
        return fields

    def _group_of_inputs(self, layer: str, inputs: int, groups: int) -> Tensor:
        if f"{layer}.g_idx" not in self:
            if inputs % groups:
                raise StartupError(f"{layer} has {groups} groups, which do not divide its inputs")
            return torch.arange(inputs) // (inputs // groups)
        group = self._integers(f"{layer}.g_idx", inputs).long()
        if not 0 <= group.min() <= group.max() < groups:
            raise StartupError(f"the weight {layer}.g_idx names groups that the layer lacks")
        return group

    def _assembled(self, codes: Tensor, scales: Tensor, offsets: Tensor, group: Tensor) -> Matrix:
        """4-bit blocks where groups are made of whole ones, and otherwise floats."""
        sorted_groups, order = group.sort(stable=True)
        firsts = sorted_groups[::BLOCK]
        if self._packing.bits != 4 or not torch.equal(
            firsts.repeat_interleave(BLOCK), sorted_groups
        ):
            return (codes * scales[:, group]).add_(offsets[:, group])
        in_order = torch.equal(group, sorted_groups)  # GPTQ's `desc_act` scatters each group
        blocks = (codes.contiguous() if in_order else codes[:, order]).unflatten(1, (-1, BLOCK))
        lines = scales[:, firsts], offsets[:, firsts]
        return Int4(blocks, *lines, len(group), None if in_order else order.int())
