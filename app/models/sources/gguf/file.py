"""A GGUF file, as the headers of its parts describe it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader
from numpy.typing import NDArray

from ....errors import StartupError


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Where a tensor lies, and in what form."""

    path: Path
    start: int
    size: int  # in bytes
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # as torch has it, which is the file's reversed

    def read(self) -> NDArray[np.uint8]:
        """[rows, bytes]. A copy, since a mapping's pages would count as this process's memory."""
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.start)
        return data.reshape(*self.shape[:-1], -1)

    def __getitem__(self, rows: slice) -> "StoredTensor":
        """Some rows, counted through all dimensions but the last."""
        count, each = rows.stop - rows.start, self.size // math.prod(self.shape[:-1])
        start, shape = self.start + rows.start * each, (count, self.shape[-1])
        return replace(self, start=start, size=count * each, shape=shape)

    def cut(self, first: int, count: int) -> "StoredTensor":
        """Some entries of its first dimension."""
        each = self.size // self.shape[0]
        start, shape = self.start + first * each, (count, *self.shape[1:])
        return replace(self, start=start, size=count * each, shape=shape)


@dataclass(frozen=True, slots=True)
class GgufFile:
    """The metadata of a GGUF file, and the tensors of all its parts."""

    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, StoredTensor]

    @property
    def architecture(self) -> str:
        return str(self.require("general.architecture"))

    def require(self, key: str) -> Any:
        if key not in self.metadata:
            raise StartupError(f"{self.path.name} lacks the key {key}; convert the model again")
        return self.metadata[key]


class _Reader(GGUFReader):  # type: ignore[misc]
    """The package's reader, without two `np.memmap`s for each token, which are slow to make."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if self.byte_order != "I" or override_order:
            return super()._get(offset, dtype, count, override_order)
        return np.frombuffer(self.data, dtype, int(count), offset)


def read_gguf(parts: Sequence[Path]) -> GgufFile:
    first, *others = map(_read_part, parts)
    if (count := first.metadata.get("split.count") or 1) != len(parts):
        raise StartupError(
            f"{first.path} is one of {count} parts; keep them together, under their own names"
        )
    tensors = {name: each for part in (first, *others) for name, each in part.tensors.items()}
    return GgufFile(first.path, first.metadata, tensors)


def _read_part(path: Path) -> GgufFile:
    try:
        reader = _Reader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except Exception as error:
        reason = str(error).partition("\n")[0]
        if "magic" in reason:
            raise StartupError(
                f"{path} is not a GGUF file; it may be a web page, a Git LFS pointer or an older "
                "GGML file"
            ) from error
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", reason):
            raise StartupError(
                f"{path} has tensors of type {unknown[1]}, which the gguf package does not "
                "know; choose a file of another type, or upgrade that package"
            ) from error
        raise StartupError.damaged(path, reason) from error
    if reader.byte_order != "I":
        raise StartupError(f"{path} is in another byte order than this machine's")
    tensors = {
        each.name: StoredTensor(
            path, each.data_offset, each.n_bytes, each.tensor_type, (*each.shape.tolist(),)[::-1]
        )
        for each in reader.tensors
    }
    return GgufFile(path, metadata, tensors)
