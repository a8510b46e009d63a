"""A GGUF file's tensors, under the names and in the layout that transformers gives them."""

import hashlib
import math
import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ....kernels.low_bit import LAYOUTS, Layout, LowBit, scaled
from ....kernels.matrices import Lazy, Matrix, Table
from .. import Weights
from .blocks import FLOATS, Blocks
from .config import ROPE_TENSORS
from .file import GgufFile, StoredTensor

_STEPS = ("gate", "up", "down")
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in _STEPS},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{name}_exps": f"mlp.experts.{name}_proj" for name in (*_STEPS, "gate_up")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in _STEPS},
}
_GLM = {
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{name}_shexp": f"mlp.shared_experts.{name}_proj" for name in _STEPS},
}
_GEMMA = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_OWN_MODULES = {
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    "glm4moe": _GLM,
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
# These turn neighbouring dimensions of a head, where transformers turns its two halves.
_INTERLEAVED = ("llama", "smollm3", "granite", "granitemoe", "mistral3")


class GgufWeights(Weights):
    """The weights of a GGUF file. Matrices and tables stay in their quantized form."""

    def __init__(self, file: GgufFile, config: Any) -> None:
        self._file, self._head_size = file, config.head_dim
        modules = _MODULES | _OWN_MODULES.get(file.architecture, {})
        self._stored = {
            _renamed(name, modules): _as_matrix(name, stored)
            for name, stored in file.tensors.items()
            if name not in ROPE_TENSORS
        }
        super().__init__(
            {name: (each.shape, partial(self._dense, name)) for name, each in self._stored.items()}
        )
        self.quantized = any(each.kind not in FLOATS for each in self._stored.values())

    def contents(self, name: str) -> tuple[Layout | None, int]:
        stored = self._stored[name]
        return LAYOUTS.get(stored.kind.name), math.prod(stored.shape)

    def matrix(self, name: str, *shape: int) -> Matrix:
        self.claim(name, *shape)
        rows, inputs, (layout, _) = range(math.prod(shape[:-1])), shape[-1], self.contents(name)
        blocks = partial(self._blocks, name)
        matrix: Matrix = (
            LowBit(layout, lambda run: blocks(run).codes(), rows, inputs)
            if layout
            else Lazy(lambda run: blocks(run).to_dense(), rows, inputs)
        )
        if (scale := name.removesuffix("weight") + "scale") in self:  # as NVFP4 has, by expert
            gains = self.take(scale, math.prod(shape[:-2]))
            matrix = scaled(matrix, gains.repeat_interleave(shape[-2]))
        return matrix

    def table(self, name: str, rows: int, width: int) -> Table:
        self.claim(name, rows, width)
        blocks = self._blocks(name, slice(0, rows))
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

    def _blocks(self, name: str, rows: slice) -> Blocks:
        stored, size = self._stored[name], self._head_size
        if not self._is_interleaved(name):
            return Blocks((part := stored[rows]).read(), stored.kind, part.shape)
        first, end = rows.start // size * size, -(-rows.stop // size) * size
        data = self._in_halves((part := stored[first:end]).read())
        return Blocks(data, stored.kind, part.shape)[rows.start - first : rows.stop - first]

    def _is_interleaved(self, name: str) -> bool:
        return self._file.architecture in _INTERLEAVED and bool(
            re.search(r"\.[qk]_proj\.[wb]", name)
        )

    def _in_halves(self, data: NDArray[Any]) -> NDArray[Any]:
        """Whole heads' rows, with each head's even ones first."""
        heads = data.reshape(len(data) // self._head_size, self._head_size // 2, 2, -1)
        return heads.swapaxes(1, 2).reshape(data.shape)

    def _dense(self, name: str) -> Tensor:
        stored = self._stored[name]
        tensor = Blocks(stored.read(), stored.kind, stored.shape).to_dense()
        if self._is_interleaved(name):
            tensor = torch.from_numpy(self._in_halves(tensor.float().numpy()))
        # Gemma scales by one more than its norms' weights, and the file has that added.
        shifted = self._file.architecture.startswith("gemma") and name.endswith("norm.weight")
        return tensor.float() - 1 if shifted else tensor


def _renamed(name: str, modules: dict[str, str]) -> str:
    name = name.replace("exp_probs_b.bias", "ffn_gate_inp.e_score_correction_bias")
    # Mixtral's first files have a tensor for each expert.
    parts = re.sub(r"ffn_(\w+)\.(\d+)", r"mlp.experts.\2.\1_proj", name).split(".")
    return ".".join("layers" if part == "blk" else modules.get(part, part) for part in parts)


def _as_matrix(name: str, stored: StoredTensor) -> StoredTensor:
    """A shared expert's gate has one output, a dimension that most files leave out."""
    return replace(stored, shape=(1, stored.shape[-1])) if "gate_inp_shexp" in name else stored
