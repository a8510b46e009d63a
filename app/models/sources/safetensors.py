"""Weights as transformers saves them: safetensors or `.bin` files, whole or in shards."""

import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ...errors import StartupError
from . import Readers

MAPPED_BYTES = 16 << 20


def read_files(paths: Sequence[Path]) -> Readers:
    readers: Readers = {}
    for path in paths:
        try:
            path.open("rb").close()  # safetensors would call a forbidden file a missing one
            readers = {**readers, **_readers_of(path)}
        except PermissionError as error:
            raise StartupError.forbidden(error) from error
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise StartupError.damaged(path, reason) from error
    return readers


def _readers_of(path: Path) -> Readers:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in list(file.keys())}
        shard = _Shard(path)
        return {name: (shapes[name], partial(shard.read, name)) for name in shapes}
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: (tensor.shape, tensor.detach) for name, tensor in tensors.items()}


class _Shard:
    """A safetensors file, which is mapped afresh every so many bytes.

    A mapping's pages leave memory only with its last tensor. But a mapping for each tensor would
    parse the header each time, and a mixture of experts has tens of thousands.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._given = path, 0
        self._file: Any = None

    def read(self, name: str) -> Tensor:
        file = self._file = self._file or safe_open(self._path, "pt")
        tensor: Tensor = file.get_tensor(name)
        self._given += tensor.nbytes
        if self._given >= MAPPED_BYTES:
            self._file, self._given = None, 0
        return tensor
