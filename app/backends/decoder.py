"""Causal language models on our own network."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from ..models import decoder
from .devices import choose_kernels
from .paged import PagedBackend

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings


class DecoderBackend(PagedBackend):
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        config = checkpoint.config
        decoder.check(config)
        context, input_tokens = self.lengths(config.max_position_embeddings)
        network = decoder.build(config, self.loader(choose_kernels(settings)), context)
        self.serve(network, context, input_tokens)

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.network.decoder.embedding.tokens[list(ids)].float()
