"""Undoes what llama.cpp's converter does to tensors: it joins, reshapes, reorders and shifts."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES
from numpy.typing import NDArray
from torch import Tensor

from ....kernels.low_bit import LAYOUTS, LowBit
from ....kernels.matrices import Lazy, Matrix
from .blocks import Blocks
from .file import StoredTensor
from .keys import Keys

Order = NDArray[np.int64]

# These turn neighbouring dimensions of a head, where transformers turns its two halves.
_INTERLEAVED = ("llama", "smollm3", "granite", "granitemoe", "granitehybrid", "mistral3")
# These scale by one more than their norms' weights, and the file has that added.
_SHIFTED = ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")
# These have a gate's rows beside each query head's.
_GATED = ("qwen35", "qwen35moe", "qwen3next")
# These take the first value head of each key head, then the second of each, and so on.
_TILED = ("qwen35", "qwen35moe")


@dataclass(frozen=True, slots=True)
class Original:
    """A tensor as its checkpoint had it, which is read from a stored one when it is asked for."""

    stored: StoredTensor
    shape: tuple[int, ...]
    rows: Order | None = None  # where the file has each of them, or each of a vector's entries
    columns: Order | None = None
    values: Callable[[Tensor], Tensor] | None = None  # from those in the file

    def dense(self) -> Tensor:
        tensor = Blocks(self.stored.read(), self.stored.kind, self.stored.shape).to_dense()
        tensor = tensor if self.rows is None else tensor[torch.from_numpy(self.rows)]
        tensor = self._in_order(tensor).reshape(self.shape)
        return self.values(tensor.float()) if self.values else tensor

    def matrix(self) -> Matrix:
        kind, columns = self.stored.kind, self.columns
        rows, inputs = range(math.prod(self.shape[:-1])), self.shape[-1]
        if not (layout := LAYOUTS.get(kind.name)):
            return Lazy(lambda run: self._in_order(self.blocks(run).to_dense()), rows, inputs)
        as_stored = LowBit(layout, lambda run: self.blocks(run).codes(), rows, inputs)
        if columns is None:
            return as_stored
        size = GGML_QUANT_SIZES[kind][0]
        blocks = columns[::size] // size
        if np.array_equal(columns, _spread(blocks, size)):
            return replace(as_stored, source=lambda run: self.blocks(run).moved(blocks).codes())
        # Columns that share a scale cannot part, so the inputs must come to them.
        return replace(as_stored, order=torch.from_numpy(columns.argsort()).int())

    def blocks(self, run: slice) -> Blocks:
        """Some rows, with their columns as they are stored."""
        places = None if self.rows is None else self.rows[run]
        span = run if places is None else slice(int(places.min()), int(places.max()) + 1)
        blocks = Blocks((part := self.stored[span]).read(), part.kind, part.shape)
        return blocks if places is None else blocks[places - span.start]

    def _in_order(self, rows: Tensor) -> Tensor:
        return rows if self.columns is None else rows[:, torch.from_numpy(self.columns)]


def originals(stored: dict[str, StoredTensor], keys: Keys) -> Iterator[tuple[str, Original]]:
    """The tensors that are in these, which already have transformers' names."""
    for whole in stored:
        for name, part in _parts(whole, stored, keys):
            rows, columns = _orders(name, part.shape, keys)
            shape = _shape(name, part.shape)
            yield name, Original(part, shape, rows, columns, _values(name, keys))


def _parts(
    name: str, stored: dict[str, StoredTensor], keys: Keys
) -> Iterator[tuple[str, StoredTensor]]:
    """The layers that the converter joined, each by itself."""
    whole, at = stored[name], name.rsplit(".", 2)[0]
    rows = whole.shape[0]
    if name.endswith("in_proj_qkv+in_proj_z.weight"):
        sizes = {"in_proj_qkv": rows - keys["ssm.inner_size"], "in_proj_z": keys["ssm.inner_size"]}
    elif name.endswith("in_proj_b+in_proj_a.weight"):
        sizes = dict.fromkeys(("in_proj_b", "in_proj_a"), rows // 2)
    elif re.search(r"qkv_proj\.(weight|bias)", name) and keys.architecture != "phi3":
        output = stored.get(f"{at}.o_proj.weight", whole)  # without it, loading fails by that name
        queries = output.shape[-1] * (2 if keys.architecture in _GATED else 1)
        sizes = {"q_proj": queries} | dict.fromkeys(("k_proj", "v_proj"), (rows - queries) // 2)
    else:
        yield name, whole
        return
    start = 0
    for layer, size in sizes.items():
        yield f"{at}.{layer}.{name.rpartition('.')[2]}", whole.cut(start, size)
        start += size


def _shape(name: str, stored: tuple[int, ...]) -> tuple[int, ...]:
    if re.search(r"conv(1d)?\.weight", name):
        return stored[0], 1, stored[-1]
    if name.endswith("shared_expert_gate.weight"):
        return 1, stored[-1]
    if re.search(r"mamba\.(A_log|D|norm)", name):
        return (math.prod(stored),)
    return stored


def _values(name: str, keys: Keys) -> Callable[[Tensor], Tensor] | None:
    if name.endswith("A_log"):
        return lambda rates: rates.neg().log()
    is_norm = name.endswith("norm.weight") and "linear_attn" not in name
    return (lambda scales: scales - 1) if is_norm and keys.architecture in _SHIFTED else None


def _orders(name: str, shape: tuple[int, ...], keys: Keys) -> tuple[Order | None, Order | None]:
    """Of its rows and of its columns."""
    if keys.architecture in _INTERLEAVED and re.search(r"\.[qk]_proj\.[wb]", name):
        pairs = np.arange(shape[0]).reshape(-1, keys.head_size // 2, 2)
        return pairs.swapaxes(1, 2).ravel(), None
    if keys.architecture not in _TILED or keys["ssm.time_step_rank"] == keys["ssm.group_count"]:
        return None, None
    heads = np.arange(keys["ssm.time_step_rank"]).reshape(-1, keys["ssm.group_count"]).T.ravel()
    values = _spread(heads, keys["ssm.inner_size"] // len(heads))
    if re.search(r"(A_log|dt_bias|in_proj_[ab]\.weight)$", name):
        return heads, None
    if re.search(r"(in_proj_qkv|in_proj_z|conv1d)\.weight", name):
        others = shape[0] - len(values)  # the queries and keys, which come first
        return np.concatenate([np.arange(others), others + values]), None
    return None, values if name.endswith("out_proj.weight") else None


def _spread(order: Order, size: int) -> Order:
    """An order of runs of that size, as one of their entries."""
    return (order[:, None] * size + np.arange(size)).ravel()
