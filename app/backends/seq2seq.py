"""Encoder-decoder models on our own networks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .base import SEQ2SEQ_DEFAULTS
from .paged import PagedBackend

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings


class Seq2SeqBackend(PagedBackend):
    """The backend for the encoder-decoder families."""

    defaults = SEQ2SEQ_DEFAULTS

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        self.load_family(encoder_decoder=True)
