"""Whether the weights beside an adapter already contain it, as in the folders of torchtune.

No file says so. But merged weights are `base + update`, so their projection on the update is one
more than the base model's, which is near 0 since the two have little in common.
"""

import logging
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..errors import StartupError
from .adapters import Adapter
from .sources import Weights

logger = logging.getLogger(__name__)

MOST_LAYERS = 48  # to read for this, of those that the adapter changes most
MOST_NOISE = 0.15  # in the share, which puts the two answers more than 6 deviations apart
# How far a share may be from 0 and from 1, besides its noise. Weights of 16 bits lose part of a
# faint update as it is merged, and a share between the two is no answer.
NEAR_0, NEAR_1 = 0.1, 0.3
_WRAPPERS = ("model", "transformer", "language_model")  # which only some files have in their names


class _Products(NamedTuple):
    """The sums over a layer's entries, for its weight W and its update U."""

    both: float  # W * U
    update: float  # U * U
    chance: float  # the variance of `both`, if W and U are unrelated


def is_merged(adapter: Adapter, weights: Weights, base: Weights | None = None) -> bool | None:
    """None if that cannot be told. With the base model to subtract, even a small update shows."""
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
