"""Weights as transformers saves them: safetensors or `.bin` files, whole or in shards."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ...errors import StartupError
from . import Readers

MAPPED_BYTES = 16 << 20


def read_json(path: Path) -> dict[str, Any]:
    """A config. Empty if there is no such file."""
    try:
        config = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"cannot read the config {path}: {error}") from error
    if not isinstance(config, dict):
        raise StartupError(f"cannot read the config {path}: it is no JSON object")
    return config


def weight_names(folder: Path) -> list[str]:
    """Where to look for weights, in order. Each file may have an index instead."""
    config = read_json(folder / "config.json")
    if named := config.get("transformers_weights"):
        return [str(named)]
    packing = config.get("quantization_config")
    own = _autogptq_names(
        (packing if isinstance(packing, dict) else {}) | read_json(folder / "quantize_config.json")
    )
    return [*dict.fromkeys([*own, "model.safetensors", "pytorch_model.bin"])]


def _autogptq_names(packing: Mapping[str, Any]) -> list[str]:
    """They come first, since a model is often quantized into the folder that has its floats."""
    stems = [stem] if (stem := packing.get("model_file_base_name")) else []
    if "bits" in packing and packing.get("quant_method", "gptq") == "gptq":
        stems.append(f"gptq_model-{packing['bits']}bit-{packing.get('group_size', -1)}g")
    return [Path(f"{stem}.{end}").name for stem in stems for end in ("safetensors", "bin", "pt")]


def shards_of(index: Path) -> list[str]:
    try:
        return sorted({str(shard) for shard in read_json(index)["weight_map"].values()})
    except (StartupError, LookupError, AttributeError) as error:
        raise StartupError(f"cannot read {index}; download it again") from error


def weight_files(folder: Path) -> list[Path]:
    problem = None
    for name in (names := weight_names(folder)):
        index = folder / f"{name.removesuffix('.index.json')}.index.json"
        if (folder / name).exists() and folder / name != index:
            return [folder / name]
        if index.exists():
            shards = [folder / shard for shard in shards_of(index)]
            if not (missing := [shard.name for shard in shards if not shard.exists()]):
                return shards
            problem = problem or f"lacks {missing[0]}; download the model again"
    raise StartupError(f"{folder} {problem or 'has no ' + ' or '.join(names)}")


def has_weights(folder: Path) -> bool:
    try:
        return (folder / "config.json").exists() and bool(weight_files(folder))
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
