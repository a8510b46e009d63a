"""Which files make up a model. This needs no torch, so that a download need not wait for it."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from ..errors import StartupError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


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


def choose_parts(names: Iterable[str], wanted: str, place: str) -> list[str]:
    """The parts of the one model among these files whose name ends in `wanted`, such as Q4_K_M.

    With no type wanted and no GGUF file among them, there are none.
    """
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.lower().endswith(".gguf") and "mmproj" not in name.lower():  # a vision encoder
            models.setdefault(_PART.sub("", name), []).append(name)
    ending = re.escape(wanted.lower().removesuffix(".gguf"))
    matching = [
        n for n in models if not wanted or re.search(rf"(^|[-./]){ending}\.gguf$", n.lower())
    ]
    # A model's parts may lie in a folder of their own, below the whole file.
    matching = [n for n in matching if n in models[n] or _one_folder_up(n) not in matching]
    if len(matching) == 1:
        return _one_copy(models[matching[0]])
    if not (models or wanted):
        return []
    if not models:
        raise StartupError(f"{place} has no GGUF files")
    problem = "several GGUF files" if matching else f"no GGUF file of type {wanted}"
    raise StartupError(
        f"{place} has {problem}; name one as MODEL_ID={place}:TYPE, with the end of one of these "
        f"names: {', '.join(matching or models)}"
    )


def _one_folder_up(name: str) -> str | None:
    path = PurePosixPath(name)
    return str(path.parent.with_name(path.name)) if path.parent.name else None


def _one_copy(names: Iterable[str]) -> list[str]:
    """Of a model that is there whole and in parts, the complete copy with the fewest files."""
    copies: dict[int, list[str]] = {}  # by how many parts each should have
    for name in names:
        copies.setdefault(int(part[2]) if (part := _PART.search(name)) else 0, []).append(name)
    return copies[min(copies, key=lambda count: (len(copies[count]) < count, count))]


def parts_beside(path: Path) -> list[Path]:
    """All parts of the file that this is one part of, in order."""
    if not (numbered := _PART.search(path.name)):
        return [path]
    count = int(numbered[2])
    names = [_PART.sub(f"-{number:05}-of-{count:05}", path.name) for number in range(1, count + 1)]
    if missing := [name for name in names if not path.with_name(name).exists()]:
        raise StartupError(f"{path.parent} lacks {missing[0]}; download all {count} parts")
    return [path.with_name(name) for name in names]
