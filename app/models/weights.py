"""Strict, lazy access to a checkpoint's tensors: each is read when taken, and all must be taken."""

import hashlib
import json
import math
import zipfile
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import StartupError

Readers = Mapping[
    str, tuple[Sequence[int], Callable[[], Tensor]]
]  # name: shape, and how to read it


class Weights:
    """Names leave out the leading "model.", which only some checkpoints have."""

    def __init__(self, readers: Readers) -> None:
        self._readers = {name.removeprefix("model."): read for name, (_, read) in readers.items()}
        self.count = sum(math.prod(shape) for shape, _ in readers.values())
        self._unused = set(self._readers)

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise StartupError(
                f"the checkpoint lacks the weight {name}, which its config calls for"
            )
        self._unused.discard(name)
        tensor = self._readers[name]()
        if tensor.shape != shape or not tensor.is_floating_point():
            raise StartupError(
                f"the weight {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but the config calls for floats {list(shape)}"
            )
        return tensor

    def first(self, *names: str) -> str:
        """Of the names of tied copies, the first that is stored."""
        return next((name for name in names if name in self), names[0])

    def fingerprint(self) -> str:
        """Tells models apart by the start of each tensor, wherever and however they are saved."""
        digest = hashlib.sha256()
        for name in sorted(self._readers):
            if not name.endswith(("lm_head.weight", "inv_freq")):  # saved by some tools only
                digest.update(self._readers[name]().flatten()[:256].bfloat16().float().numpy().data)
        return digest.hexdigest()[:32]

    def finish(self, *leftovers: str) -> None:
        """Refuse weights that nothing took, except those that match a pattern in `leftovers`."""
        unexpected = sorted(
            name for name in self._unused if not any(fnmatch(name, known) for known in leftovers)
        )
        if unexpected:
            raise StartupError(
                f"the checkpoint has {len(unexpected)} weights that its config does not explain: "
                + ", ".join(unexpected[:5])
            )


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            if all((folder / shard).exists() for shard in shards) or name.endswith(".bin"):
                return [folder / shard for shard in shards]
            if not any(folder.glob("pytorch_model*.bin")):
                missing = next(shard for shard in shards if not (folder / shard).exists())
                raise StartupError(f"{folder} lacks {missing}; download the model again")
    raise StartupError(f"{folder} has no model.safetensors or pytorch_model.bin")


def open_weights(folder: Path) -> Weights:
    readers: Readers = {}
    for path in weight_files(folder):
        try:
            readers = {**readers, **_readers_of(path)}
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise StartupError(
                f"cannot read {path} ({reason}); if it is cut short, delete it and download again"
            ) from error
    return Weights(readers)


def _readers_of(path: Path) -> Readers:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in list(file.keys())}
        return {name: (shapes[name], partial(_read_safetensor, path, name)) for name in shapes}
    tensors = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: (tensor.shape, tensor.detach) for name, tensor in tensors.items()}


def _read_safetensor(path: Path, name: str) -> Tensor:
    # A mapping for each tensor, so that its pages leave memory as soon as it has been quantized.
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor
