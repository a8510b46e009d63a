"""Causal language models on our own network."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from .paged import PagedBackend

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings


class DecoderBackend(PagedBackend):
    """The backend for the decoder-only families."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings, rewind: int = 0) -> None:
        super().__init__(checkpoint, settings)
        self.rewind = rewind
        self.load_family(encoder_decoder=False)

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.network.embed(ids)
