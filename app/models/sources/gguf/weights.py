"""A GGUF file's tensors, under the names and in the layout that transformers gives them."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ....errors import StartupError
from ....kernels.low_bit import LAYOUTS, Layout, scaled
from ....kernels.matrices import Matrix, Table
from .. import Weights, renamed
from .blocks import FLOATS
from .file import GgufFile
from .keys import Keys
from .names import name_of
from .rope import ROPE_TENSORS
from .tensors import originals


class GgufWeights(Weights):
    """The weights of a GGUF file. Matrices and tables stay in their quantized form."""

    def __init__(self, file: GgufFile, config: Any) -> None:
        keys, tensors = Keys(file), file.tensors.items()
        self._stored = {name_of(n, keys): each for n, each in tensors if n not in ROPE_TENSORS}
        further = range(config.num_hidden_layers, keys["block_count"])  # they predict more tokens
        unused = tuple(f"layers.{layer}." for layer in further)
        try:
            found = originals(self._stored, keys)
            self._tensors = {name: each for name, each in found if not name.startswith(unused)}
        except ValueError as error:
            raise StartupError(
                f"the tensors of {file.path.name} do not have the heads that its keys call for"
            ) from error
        super().__init__({name: (each.shape, each.dense) for name, each in self._tensors.items()})
        self.quantized = any(each.kind not in FLOATS for each in self._stored.values())

    def rename(self, prefixes: Sequence[str], renames: Mapping[str, str]) -> None:
        super().rename(prefixes, renames)
        self._tensors = {renamed(n, prefixes, renames): each for n, each in self._tensors.items()}

    def contents(self, name: str) -> tuple[Layout | None, int]:
        tensor = self._tensors[name]
        return LAYOUTS.get(tensor.stored.kind.name), math.prod(tensor.shape)

    def matrix(self, name: str, *shape: int) -> Matrix:
        self.claim(name, *shape)
        matrix, scale = self._tensors[name].matrix(), name.removesuffix("weight") + "scale"
        # NVFP4 has a gain for each expert. A router's scale is Gemma 4's, for its inputs.
        if scale in self and not name.endswith(".gate.weight"):
            gains = self.take(scale, math.prod(shape[:-2]))
            matrix = scaled(matrix, gains.repeat_interleave(shape[-2]))
        return matrix

    def table(self, name: str, rows: int, width: int) -> Table:
        self.claim(name, rows, width)
        blocks = self._tensors[name].blocks(slice(0, rows))
        return blocks.to_dense() if blocks.kind in FLOATS else blocks

    def finish(self, *leftovers: str) -> None:
        """We round neither activations nor keys by the scales that a file may have for them."""
        super().finish(*leftovers, "*.input_scale", "*.k_scale", "*.v_scale")

    def fingerprint(self) -> str:
        """A hash of the first bytes of each tensor, which is the same for a file and its parts."""
        digest = hashlib.sha256()
        for _, stored in sorted(self._stored.items()):
            digest.update(replace(stored, size=min(stored.size, 256), shape=(1,)).read().data)
        return digest.hexdigest()[:32]
