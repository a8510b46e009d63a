"""A loaded network with its KV cells, ready to run."""

import numpy as np
import torch
from torch import Tensor

from ..contracts import Ints
from ..kernels.interface import Batch, Cache, Kernels, Linear
from .layers import CrossAttention, Embedding, FeedForward, Pass, SelfAttention, Stack


class Network:
    """The source's cross-attention keys share the decoder's cells, one cache for each layer.

    The encoder needs its own keys for one layer at a time only, so it borrows the first cache.
    """

    def __init__(
        self, kernels: Kernels, decoder: Stack, head: Linear, encoder: Stack | None = None
    ) -> None:
        self.kernels, self.decoder, self.encoder = kernels, decoder, encoder
        self.vocabulary, self.width = head.outputs, decoder.embedding.tokens.shape[1]
        self._attentions = [
            branch.attention for _, branch in decoder.branches if isinstance(branch, SelfAttention)
        ]
        self._caches: list[Cache] = []
        self.encode = kernels.capture(self._encode)
        self.decode = kernels.capture_step(lambda x, batch: decoder(self._pass(batch), x))
        self.logits = kernels.capture(lambda hidden, _: kernels.linear(hidden, head))

    @property
    def cell_bytes(self) -> int:
        new = self.kernels.new_cache
        return sum(new(2, each).nbytes - new(1, each).nbytes for each in self._attentions)

    def allocate(self, cells: int) -> None:
        """Call once, before the first pass."""
        branches = [*self.decoder.branches, *(self.encoder.branches if self.encoder else ())]
        self.kernels.self_check(
            [b.attention for _, b in branches if not isinstance(b, FeedForward)]
        )
        self._caches = [self.kernels.new_cache(cells, attention) for attention in self._attentions]

    def embed(self, embedding: Embedding, ids: list[int], positions: Ints) -> Tensor:
        device, dtype = self.kernels.device, self.kernels.dtype
        x = embedding.tokens.index_select(0, torch.from_numpy(np.array(ids)).to(device)).to(dtype)
        if embedding.scale != 1:
            x *= embedding.scale
        if embedding.positions is not None:
            x += embedding.positions.index_select(0, torch.from_numpy(positions).to(device))
        return x

    def _pass(self, batch: Batch) -> Pass:
        return Pass(self.kernels, self._caches, batch)

    def _encode(self, x: Tensor, batch: Batch) -> Tensor:
        """Run the encoder, and leave every layer's cross-attention keys in the batch's cells."""
        assert self.encoder
        run = self._pass(batch)
        encoded = self.encoder(run, x)
        for _, branch in self.decoder.branches:
            if isinstance(branch, CrossAttention):
                branch.store_source(run, encoded)
        return encoded
