"""The registry of model families. Each module in this folder defines one, as `FAMILY`."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from ...errors import UnsupportedModelError
from ..blocks import Stack
from ..encoder import EncoderNetwork
from ..loader import Loader, require_model_type
from ..network import Network
from ..pooling import Pooler
from ..sources import Weights
from ..sources.methods import reader_for
from ..vision import Vision


@dataclass(frozen=True, slots=True)
class Family:
    """The architectures that one builder covers. Its functions take its `text_config`."""

    model_types: tuple[str, ...]
    check: Callable[[Any], None]  # raises `UnsupportedModelError` for what it does not implement
    build: Callable[[Any, Loader, int], Network] | None  # to generate; the number is the context
    # The most positions that the model can take, given those wanted; None if they are relative.
    positions: Callable[[Any, int | None], int | None] = lambda c, _: c.max_position_embeddings
    encoder_decoder: bool = False
    # To embed or to rerank.
    encoder: Callable[[Any, Loader, int], Stack | EncoderNetwork] | None = None
    classifier: Callable[[Any, Weights], Pooler] | None = None  # of `…ForSequenceClassification`
    vision: type[Vision] | None = None  # for those of its checkpoints that have eyes
    float16_overflows: bool = False
    needs_wide_activations: Callable[[Any], bool] = lambda _: False  # 8 bits are too inexact
    balanced: bool = False  # an encoder with no experts, small enough for `balance.Balancer`
    prefixes: tuple[str, ...] = ()  # of weights' names, which only some checkpoints have
    renames: Mapping[str, str] = field(default_factory=dict)  # for `re.sub` on those names, in turn
    # Patterns for the stored weights that it has no use for. They may have `{config.field}`.
    leftovers: tuple[str, ...] = ()


def family_of(config: Any, encoder_decoder: bool) -> Family:
    """The family that generates by this config, or an `UnsupportedModelError` that says why."""
    family = _family(config, lambda each: each.build and each.encoder_decoder == encoder_decoder)
    if is_bidirectional(text_config(config)):
        raise UnsupportedModelError("bidirectional attention is not implemented")
    return family


def encoder_family_of(config: Any, classifies: bool) -> Family:
    """As `family_of`, for a model that embeds, or that classifies with a head of its own."""
    if "AutoModel" in (getattr(config, "auto_map", None) or {}):
        raise UnsupportedModelError("it brings its own code")
    if getattr(config, "is_causal", True) is False and not is_bidirectional(config):
        raise UnsupportedModelError("`is_causal` is not implemented")
    return _family(config, lambda each: each.classifier if classifies else each.encoder)


def _family(config: Any, serves: Callable[[Family], object]) -> Family:
    modules = [import_module(f".{each.name}", __name__) for each in pkgutil.iter_modules(__path__)]
    families: dict[str, Family] = {
        model_type: module.FAMILY
        for module in modules
        for model_type in module.FAMILY.model_types
        if serves(module.FAMILY)
    }
    require_model_type(config, tuple(families))
    reader_for(config)
    family = families[config.model_type]
    family.check(text_config(config))
    return family


def is_bidirectional(config: Any) -> bool:
    """Whether a decoder's config has made an encoder of it, as EmbeddingGemma's has."""
    said = getattr(config, "use_bidirectional_attention", False) in (True, "all")
    return said and config.model_type.startswith("gemma")


def text_config(config: Any) -> Any:
    """The language model's config, which that of a vision model has inside it."""
    if (own := getattr(config, "text_config", None)) is None:
        return config
    # Either may be the one that ties the embeddings. A head that is stored is used all the same.
    own.tie_word_embeddings = any(getattr(x, "tie_word_embeddings", False) for x in (own, config))
    return own
