"""LoRA adapters, read from the folders that PEFT saves, and whether weights already contain one."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..errors import StartupError
from ..kernels.interface import LoraUpdate
from ..kernels.matrices import Matrix, row_runs
from .files import read_json
from .hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, fetch_adapter
from .sources import Weights, renamed, unexplained
from .sources.safetensors import read_files

logger = logging.getLogger(__name__)

# Keys of the config that we follow, or that only matter while training or to choose layers.
# Any other one that is set makes a variant of LoRA, with other arithmetic.
_PLAIN_KEYS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path"),
    *("revision", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "eva_config"),
    *("fan_in_fan_out", "init_lora_weights", "inference_mode", "megatron_core", "runtime_config"),
    *("qalora_group_size", "ensure_weight_tying", "merge_weights", "unsloth_fixed"),
}
_TYPES: dict[str, type] = {
    **dict.fromkeys(("base_model_name_or_path", "revision"), str),
    **dict.fromkeys(("use_rslora", "fan_in_fan_out"), bool),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), dict),
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the rest change the base model
_MERGE = "merge it into its model with PEFT's merge_and_unload, and serve that"
_TENSOR = re.compile(
    r"(?:base_model\.model\.)?(?P<layer>.+?)\.(?:"
    r"lora_(?:embedding_)?(?P<side>[AB])(?:\.default)?(?:\.weight)?|(?:base_layer\.)?weight)"
)

MOST_LAYERS = 48  # to read for this, of those that the adapter changes most
MOST_NOISE = 0.15  # in the share, which puts the two answers more than 6 deviations apart
# How far a share may be from 0 and from 1, besides its noise. Weights of 16 bits lose part of a
# faint update as it is merged, and a share between the two is no answer.
NEAR_0, NEAR_1 = 0.1, 0.3
_WRAPPERS = ("model", "transformer", "language_model")  # which only some files have in their names


@dataclass(frozen=True, slots=True)
class Adapter:
    """An adapter's tensors, by the name of the layer that each belongs to. All must be taken."""

    name: str
    updates: dict[str, LoraUpdate]  # an embedding's `down` is [rank, vocabulary]
    # PEFT saves an embedding or a head too, since training may have added tokens to it.
    base_copies: dict[str, Tensor]
    transposed: bool = False  # its model stores weights as [inputs, outputs], as GPT-2 does

    def renamed(self, prefixes: Sequence[str], renames: Mapping[str, str]) -> "Adapter":
        """The adapter with its layers' names changed as those of the weights are."""
        rename = partial(renamed, prefixes=prefixes, renames=renames)
        updates = {rename(name): each for name, each in self.updates.items()}
        copies = {rename(name): each for name, each in self.base_copies.items()}
        return Adapter(self.name, updates, copies, self.transposed)

    def take(self, layer: str, outputs: int, inputs: int) -> LoraUpdate | None:
        if (update := self.updates.pop(layer, None)) is None:
            return None
        if (shape := [len(update.up), update.down.shape[1]]) != [outputs, inputs]:
            raise StartupError(
                f"the adapter {self.name} is for another model: its {layer} is of shape {shape}, "
                f"and this model's {[outputs, inputs]}"
            )
        return update

    def compare_copy(self, layer: str, matrix: Matrix, quantized: bool) -> None:
        """Refuse a saved copy of this layer unless it is the model's own, but for rounding."""
        if (copy := self.base_copies.pop(layer, None)) is None:
            return

        def is_near(rows: slice) -> bool:
            own, saved = matrix[rows].to_dense().float().cpu(), copy[rows].float()
            most = (0.3 if quantized else 0.01) * own.norm(dim=1) + 1e-4
            return bool(((saved - own).norm(dim=1) <= most).all())

        if [*copy.shape] != [*matrix.shape] or not all(map(is_near, row_runs(matrix))):
            raise StartupError(
                f"the adapter {self.name} brings a {layer} of its own, as when tokens were added, "
                f"which is not supported; {_MERGE}"
            )

    def finish(self, leftovers: Sequence[str]) -> None:
        """Refuse what nothing took, except layers that match a pattern in `leftovers`."""
        if layers := unexplained([*self.updates, *self.base_copies], leftovers):
            raise StartupError(
                f"the adapter {self.name} changes {layers[0]}, which this model lacks or cannot "
                f"adapt; check that it is for this model, or {_MERGE}"
            )


def read_adapter_config(folder: Path) -> dict[str, Any]:
    if not (config := read_json(path := folder / ADAPTER_CONFIG)) and not path.exists():
        raise StartupError(f"{folder} has no {ADAPTER_CONFIG}, so it is no PEFT adapter")
    for key, kind in _TYPES.items():
        if not isinstance(config.get(key), kind | None):
            raise StartupError(f"{path} has no usable {key}: {json.dumps(config[key])[:100]}")
    return config


def open_adapters(own: Path | None, named: Mapping[str, str]) -> dict[str | None, Adapter]:
    """The adapters of LORA_ADAPTERS by name. The checkpoint's own has the name None."""
    adapters: dict[str | None, Adapter] = {None: read_adapter(str(own), own)} if own else {}
    for name, source in named.items():
        adapters[name] = read_adapter(name, _locate(source))
    return adapters


def _locate(source: str) -> Path:
    """The folder that a path or a hub id names. The id may end in `@revision`."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if folder.exists() or source.startswith(("/", ".", "~")):
        raise StartupError(f"LORA_ADAPTERS names {source}, which is not an adapter's folder")
    repository, _, revision = source.partition("@")
    return fetch_adapter(repository, revision or None)


def read_adapter(name: str, folder: Path) -> Adapter:
    config = read_adapter_config(folder)
    _require_plain_lora(name, config)
    if not (files := [folder / each for each in ADAPTER_WEIGHTS if (folder / each).exists()]):
        raise StartupError(f"{folder} has no {' or '.join(ADAPTER_WEIGHTS)}")
    found: dict[str | None, dict[str, Tensor]] = {"A": {}, "B": {}, None: {}}
    for key, (_, read) in read_files(files[:1]).items():
        if not (parts := _TENSOR.fullmatch(key)):
            raise StartupError(f"the adapter {name} has the weight {key}, which plain LoRA lacks")
        found[parts["side"]][parts["layer"]] = _checked(name, key, read)
    downs, ups = found["A"], found["B"]
    if not downs:
        raise StartupError(f"{files[0]} has no LoRA weights; save the adapter again")
    for layer in downs.keys() | ups.keys():
        down, up = downs.get(layer), ups.get(layer)
        if down is None or up is None or down.dim() != 2 or up.shape[1:] != down.shape[:1]:
            raise StartupError(f"the adapter {name} has no matching A and B for {layer}")
    updates = {
        layer: LoraUpdate(down.float(), _scaled(name, config, layer, ups[layer]))
        for layer, down in downs.items()
    }
    return Adapter(name, updates, found[None], bool(config.get("fan_in_fan_out")))


def _checked(name: str, key: str, read: Callable[[], Tensor]) -> Tensor:
    tensor = read()
    if not tensor.numel():
        problem = "empty"
    elif not tensor.is_floating_point() or tensor.itemsize < 2:
        problem = f"{tensor.dtype}, and should be floats of 16 bits or more"
    elif not tensor.float().isfinite().all():
        problem = "not finite"
    else:
        return tensor
    raise StartupError(f"the weight {key} of the adapter {name} is {problem}")


def _require_plain_lora(name: str, config: Mapping[str, Any]) -> None:
    unsupported = [
        key for key, value in config.items() if key not in _PLAIN_KEYS and value and value != "none"
    ]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        unsupported.insert(0, "init_lora_weights")
    if config.get("peft_type") != "LORA":
        unsupported.insert(0, "peft_type")
    if unsupported:
        key = unsupported[0]
        raise StartupError(
            f"the adapter {name} has {key}={json.dumps(config.get(key))[:100]}"
            f"{' (DoRA)' * (key == 'use_dora')}, which is not supported; {_MERGE}"
        )


def _scaled(name: str, config: Mapping[str, Any], layer: str, up: Tensor) -> Tensor:
    """B, times the factor that PEFT gives the layer's update."""
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        matching = (value for key, value in patterns if re.match(rf"(.*\.)?({key})$", layer))
        alpha, rank = float(next(matching, config["lora_alpha"])), up.shape[1]
        scaled = up.float() * (alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
        if not scaled.isfinite().all():
            raise ValueError(f"{alpha} makes the weights of {layer} infinite or NaN")
    except (KeyError, TypeError, ValueError, OverflowError, re.error) as error:
        raise StartupError(f"the adapter {name} has no usable lora_alpha: {error!r}") from error
    return scaled


class _Products(NamedTuple):
    """The sums over a layer's entries, for its weight W and its update U."""

    both: float  # W * U
    update: float  # U * U
    chance: float  # the variance of `both`, if W and U are unrelated


def is_merged(adapter: Adapter, weights: Weights, base: Weights | None = None) -> bool | None:
    """Whether the weights contain the adapter, as in torchtune's folders. None if that is unclear.

    No file says so. But merged weights are `base + update`, so their projection on the update is
    one more than the base model's, which is near 0 since the two have little in common. With the
    base model to subtract, even a small update shows.
    """
    layers = [*_products(adapter, weights, base)]
    if not (size := sum(layer.update for layer in layers)):
        return None if base else False  # it adds nothing, or loading will say that it does not fit
    share = sum(layer.both for layer in layers) / size
    scatter = sum((layer.both - share * layer.update) ** 2 for layer in layers)
    noise = math.sqrt(max(scatter, sum(layer.chance for layer in layers))) / size
    logger.debug("The weights hold %.3f ± %.3f of the adapter", share, noise)
    if noise >= MOST_NOISE:
        return None
    if abs(share) < NEAR_0 + 2 * noise:
        return False
    return True if abs(share - 1) < NEAR_1 + noise else None


def _products(adapter: Adapter, weights: Weights, base: Weights | None) -> Iterator[_Products]:
    own, theirs = _names(weights), _names(base) if base else {}
    sizes = {
        layer: float(((each.up.T @ each.up) * (each.down @ each.down.T)).sum())
        for layer, each in adapter.updates.items()
    }
    for layer in sorted(sizes, key=lambda layer: -sizes[layer])[:MOST_LAYERS]:
        down, up = adapter.updates[layer].down, adapter.updates[layer].up
        shape = len(up), down.shape[1]
        try:
            weight = _read(weights, own[_bare(layer)], shape, adapter.transposed)
            if base:
                weight = weight - _read(base, theirs[_bare(layer)], shape, adapter.transposed)
        except (KeyError, StartupError):  # such as a tied head, which is not stored
            continue
        chance = sizes[layer] * float(weight.square().mean())
        yield _Products(float(((up.T @ weight) * down).sum()), sizes[layer], chance)


def _bare(layer: str) -> str:
    return ".".join(part for part in layer.split(".") if part not in _WRAPPERS)


def _names(weights: Weights) -> dict[str, str]:
    layers = (name.rpartition(".")[0] for name in weights)
    return {_bare(layer): f"{layer}.weight" for layer in layers}


def _read(weights: Weights, name: str, shape: tuple[int, int], transposed: bool) -> Tensor:
    """[outputs, inputs]. Embeddings, and GPT-2's floats, are stored the other way round."""
    if not weights.is_packed(name) and (transposed or weights.shape(name) != [*shape]):
        return weights.take(name, *shape[::-1]).float().T
    return weights.matrix(name, *shape).to_dense().float()
