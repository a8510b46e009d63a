"""Weights as transformers saves them: safetensors or `.bin` files, whole or in shards."""

import json
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ...errors import StartupError
from .weights import Readers


def weight_names(folder: Path) -> list[str]:
    """Where transformers looks for weights, in order. Each file may have an index instead."""
    named = json.loads((folder / "config.json").read_bytes()).get("transformers_weights")
    return [named] if named else ["model.safetensors", "pytorch_model.bin"]


def shards_of(index: Path) -> list[str]:
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def weight_files(folder: Path) -> list[Path]:
    problem = None
    for name in (names := weight_names(folder)):
        index = folder / f"{name.removesuffix('.index.json')}.index.json"
        if (folder / name).exists() and folder / name != index:
            return [folder / name]
        if index.exists():
            try:
                shards = [folder / shard for shard in shards_of(index)]
            except (ValueError, LookupError) as error:
                raise StartupError(f"cannot read {index}; download it again") from error
            if not (missing := [shard.name for shard in shards if not shard.exists()]):
                return shards
            problem = problem or f"lacks {missing[0]}; download the model again"
    raise StartupError(f"{folder} {problem or 'has no ' + ' or '.join(names)}")


def has_weights(folder: Path) -> bool:
    try:
        return bool(weight_files(folder))
    except (StartupError, OSError, ValueError):
        return False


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
            raise StartupError(
                f"cannot read {path} ({reason}); if it is cut short, delete it and download again"
            ) from error
    return readers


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
