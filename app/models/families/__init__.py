"""The registry of model families. Each module in this folder defines one, as `FAMILY`."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from ..loader import Loader, require_model_type
from ..network import Network
from ..sources.methods import reader_for


@dataclass(frozen=True, slots=True)
class Family:
    """The architectures that one builder covers. Its functions take its `text_config`."""

    model_types: tuple[str, ...]
    check: Callable[[Any], None]  # raises `UnsupportedModelError` for what it does not implement
    build: Callable[[Any, Loader, int], Network]  # the number is the context
    # The most positions that the model can take, given those wanted; None if they are relative.
    positions: Callable[[Any, int | None], int | None] = lambda c, _: c.max_position_embeddings
    encoder_decoder: bool = False
    float16_overflows: bool = False
    needs_wide_activations: Callable[[Any], bool] = lambda _: False  # 8 bits are too inexact
    prefixes: tuple[str, ...] = ()  # of weights' names, which only some checkpoints have
    renames: Mapping[str, str] = field(default_factory=dict)  # for `re.sub` on those names, in turn
    # Patterns for the stored weights that it has no use for. They may have `{config.field}`.
    leftovers: tuple[str, ...] = ()


def family_of(config: Any, encoder_decoder: bool) -> Family:
    """The family that implements this config, or else an `UnsupportedModelError` that says why."""
    modules = [import_module(f".{each.name}", __name__) for each in pkgutil.iter_modules(__path__)]
    families: dict[str, Family] = {
        model_type: module.FAMILY
        for module in modules
        for model_type in module.FAMILY.model_types
        if module.FAMILY.encoder_decoder == encoder_decoder
    }
    require_model_type(config, tuple(families))
    reader_for(config)
    family = families[config.model_type]
    family.check(text_config(config))
    return family


def text_config(config: Any) -> Any:
    """The language model's config, which that of a model with eyes has inside it."""
    if (own := getattr(config, "text_config", None)) is None:
        return config
    # Either may be the one that ties the embeddings. A head that is stored is used all the same.
    own.tie_word_embeddings |= getattr(config, "tie_word_embeddings", False)
    return own
