"""Encoder-decoder models on our own networks."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..models import bart, t5
from ..models.loader import require_family
from .base import SEQ2SEQ_DEFAULTS
from .devices import choose_kernels
from .paged import PagedBackend

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings


def checked_family(config: Any) -> ModuleType:
    require_family(config, t5.FAMILIES + bart.FAMILIES)
    family = t5 if config.model_type in t5.FAMILIES else bart
    family.check(config)
    return family


class Seq2SeqBackend(PagedBackend):
    defaults = SEQ2SEQ_DEFAULTS

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        config = checkpoint.config
        family = checked_family(config)
        positions = None if family is t5 else config.max_position_embeddings
        context, input_tokens = self.lengths(positions, encoder=True)
        kernels = choose_kernels(settings, float16_overflows=family is t5)
        self.serve(family.build(config, self.loader(kernels)), context, input_tokens)
