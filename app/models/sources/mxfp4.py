"""gpt-oss's files, whose experts are MXFP4: `X_blocks` has the codes, `X_scales` the scales."""

import math

import torch

from ...errors import StartupError
from ...kernels.low_bit import BLOCK, LAYOUTS, Codes, Layout, LowBit
from ...kernels.matrices import Matrix
from .packed import QuantizedWeights, fields_of

_LAYOUT = LAYOUTS["MXFP4"]


class Mxfp4Weights(QuantizedWeights):
    """Weights of which some are MXFP4. Such a matrix is taken as `X.weight`."""

    def is_packed(self, name: str) -> bool:
        return name.removesuffix(".weight") + "_blocks" in self._readers

    def contents(self, name: str) -> tuple[Layout | None, int]:
        if name.endswith(("_blocks", "_scales")):
            return _LAYOUT, 2 * math.prod(self.shape(name)) * name.endswith("_blocks")
        return super().contents(name)

    def matrix(self, name: str, *shape: int) -> Matrix:
        if not self.is_packed(name):
            return super().matrix(name, *shape)
        (*leading, inputs), stem = shape, name.removesuffix(".weight")
        self.claim(f"{stem}_blocks", *leading, inputs // BLOCK, BLOCK // 2)
        self.claim(f"{stem}_scales", *leading, inputs // BLOCK)
        blocks, scales = self.peek(f"{stem}_blocks"), self.peek(f"{stem}_scales")
        if {blocks.dtype, scales.dtype} != {torch.uint8}:
            raise StartupError(f"the weights {stem}_blocks and {stem}_scales should be uint8")
        pairs, multiples = blocks.flatten(-2).flatten(0, -2), scales.flatten(0, -2)

        def read(rows: slice) -> Codes:
            return Codes(fields_of(pairs[rows], 4), multiples=multiples[rows])

        return LowBit(_LAYOUT, read, range(len(pairs)), inputs)
