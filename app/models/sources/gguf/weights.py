"""A GGUF file's tensors, under the names and in the layout that transformers gives them."""

import hashlib
import math
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, dequantize, quants
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray
from torch import Tensor

from ....errors import StartupError
from ....kernels.matrices import BLOCK, Int4, Matrix, Table
from .. import Weights
from .config import ROPE_TENSORS
from .file import GgufFile

_INT4 = (Kind.Q4_0, Kind.Q4_1, Kind.Q4_K)
_FLOATS = {Kind.F32: torch.float32, Kind.F16: torch.float16, Kind.BF16: torch.bfloat16}
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_OWN_MODULES = {"gemma2": _GEMMA, "gemma3": _GEMMA, "phi3": {"ffn_up": "mlp.gate_up_proj"}}
# These turn neighbouring dimensions of a head, where transformers turns its two halves.
_INTERLEAVED = ("llama", "smollm3")


@dataclass(frozen=True, slots=True)
class Blocks:
    """A tensor in one of GGUF's quantized types. It is both a `Matrix` and a `Table`."""

    data: NDArray[np.uint8]  # [rows, bytes]
    kind: Kind
    shape: tuple[int, ...]

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Blocks":
        data = self.data[rows]
        return replace(self, data=data, shape=(len(data), *self.shape[1:]))

    def to_dense(self) -> Tensor:
        if self.kind in _FLOATS:
            return torch.from_numpy(self.data).view(_FLOATS[self.kind])
        try:
            return torch.from_numpy(dequantize(self.data, self.kind))
        except NotImplementedError as error:
            raise StartupError(f"the GGUF type {self.kind.name} is not supported") from error

    def index_select(self, dim: int, index: Tensor) -> Tensor:
        return self[index.numpy()].to_dense()

    def to_int4(self) -> Int4:
        """The same codes, for a type whose blocks are ours or are made of ours."""
        (outputs, inputs), (_, size) = self.shape, GGML_QUANT_SIZES[self.kind]
        blocks = self.data.reshape(-1, size)
        heads = blocks[:, :4].copy().view(np.float16)
        scales = heads[:, :1].astype(np.float32)
        if self.kind == Kind.Q4_K:  # eight blocks, whose scales and minima are six-bit multiples
            multiples, minima = quants.Q4_K.get_scale_min(blocks[:, 4:16])
            scales, offsets = scales * multiples, -heads[:, 1:].astype(np.float32) * minima
            packed = blocks[:, 16:].reshape(-1, BLOCK)
        else:
            offsets = heads[:, 1:].astype(np.float32) if self.kind == Kind.Q4_1 else -8 * scales
            packed = blocks[:, -BLOCK // 2 :]
        codes = np.empty((len(packed), 2, packed.shape[1]), np.uint8)
        np.bitwise_and(packed, 15, out=codes[:, 0])
        np.right_shift(packed, 4, out=codes[:, 1])
        lines = torch.from_numpy(np.stack([scales, offsets])).view(2, outputs, -1)
        return Int4(torch.from_numpy(codes).view(outputs, -1, BLOCK), lines[0], lines[1], inputs)


class GgufWeights(Weights):
    """The weights of a GGUF file. Matrices and tables stay in their quantized form."""

    def __init__(self, file: GgufFile, config: Any) -> None:
        self._file, self._head_size = file, config.head_dim
        modules = _MODULES | _OWN_MODULES.get(file.architecture, {})
        self._stored = {
            _renamed(name, modules): stored
            for name, stored in file.tensors.items()
            if name not in ROPE_TENSORS
        }
        super().__init__(
            {name: (each.shape, partial(self._dense, name)) for name, each in self._stored.items()}
        )
        kinds = [(each.kind, math.prod(each.shape)) for each in self._stored.values()]
        self.int4_count = sum(count for kind, count in kinds if kind in _INT4)
        self.quantized = any(kind not in _FLOATS for kind, _ in kinds)

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        self.claim(name, outputs, inputs)
        blocks = self._blocks(name)
        return blocks.to_int4() if blocks.kind in _INT4 else blocks

    def table(self, name: str, rows: int, width: int) -> Table:
        self.claim(name, rows, width)
        blocks = self._blocks(name)
        return blocks.to_dense() if blocks.kind in _FLOATS else blocks

    def fingerprint(self) -> str:
        """A hash of the first bytes of each tensor, which is the same for a file and its parts."""
        digest = hashlib.sha256()
        for _, stored in sorted(self._stored.items()):
            digest.update(replace(stored, size=min(stored.size, 256), shape=(1,)).read().data)
        return digest.hexdigest()[:32]

    def _blocks(self, name: str) -> Blocks:
        stored = self._stored[name]
        data = stored.read()
        if self._file.architecture in _INTERLEAVED and re.search(r"\.[qk]_proj\.", name):
            heads = data.reshape(stored.shape[0] // self._head_size, self._head_size // 2, 2, -1)
            data = heads.swapaxes(1, 2).reshape(data.shape)
        return Blocks(data, stored.kind, stored.shape)

    def _dense(self, name: str) -> Tensor:
        tensor = self._blocks(name).to_dense()
        # Gemma scales by one more than its norms' weights, and the file has that added.
        shifted = self._file.architecture.startswith("gemma") and name.endswith("norm.weight")
        return tensor.float() - 1 if shifted else tensor


def _renamed(name: str, modules: dict[str, str]) -> str:
    parts = name.split(".")
    return ".".join("layers" if part == "blk" else modules.get(part, part) for part in parts)
