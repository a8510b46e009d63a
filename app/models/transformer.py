"""The `Network` that our families build: stacks of blocks, written in the kernels' operations."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.interface import Batch, Cache, Kernels, Linear
from .blocks import CrossAttention, FeedForward, Pass, SelfAttention, Stack
from .network import Packed
from .rotary import Rope


class Transformer:
    """A decoder, with or without an encoder.

    The source's cross-attention keys share the decoder's cells, one cache for each layer.
    The encoder needs its own keys for one layer at a time only, so it borrows the first cache.
    """

    def __init__(
        self,
        kernels: Kernels,
        decoder: Stack,
        head: Linear,
        encoder: Stack | None = None,
        rope: Rope | None = None,
    ) -> None:
        self.kernels, self.decoder, self.encoder = kernels, decoder, encoder
        self.vocabulary, self.width = head.outputs, decoder.embedding.tokens.shape[1]
        self.has_encoder, self._rope = encoder is not None, rope
        self._attentions = [b.attention for b in decoder.branches if isinstance(b, SelfAttention)]
        self._caches: list[Cache] = []
        self._encode = kernels.capture(self._encoder_pass)
        self._decode = kernels.capture_step(lambda x, batch: decoder(self._pass(batch), x))
        self._logits = kernels.capture(lambda hidden, _: kernels.linear(hidden, head))

    @property
    def cell_bytes(self) -> int:
        new = self.kernels.new_cache
        return sum(new(2, each).nbytes - new(1, each).nbytes for each in self._attentions)

    def allocate(self, cells: int) -> None:
        branches = [*self.decoder.branches, *(self.encoder.branches if self.encoder else ())]
        self.kernels.self_check([b.attention for b in branches if not isinstance(b, FeedForward)])
        self._caches = [self.kernels.new_cache(cells, attention) for attention in self._attentions]

    def variant(self, prompt_length: int, length: int) -> int:
        return self._rope.variant(prompt_length, length) if self._rope else 0

    def forward(self, packed: Packed) -> Tensor:
        if self.encoder and packed.source:
            self._encode(self._inputs(self.encoder, packed.source), packed.source.batch)
        batch = packed.batch
        if self._rope and packed.variants:  # nothing but the rotation reads these positions
            batch = replace(
                batch, positions=self._rope.table_rows(batch.positions, packed.variants)
            )
        return self._decode(self._inputs(self.decoder, packed), batch)

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self._logits(hidden, batch)

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.decoder.embedding.look_up(ids, torch.float32)

    def _inputs(self, stack: Stack, packed: Packed) -> Tensor:
        x = stack.embedding.look_up(packed.ids, self.kernels.dtype)
        for first, vectors in packed.embeddings:
            x[first : first + len(vectors)] = torch.from_numpy(vectors)
        if (table := stack.embedding.positions) is not None:
            x += table.index_select(0, torch.from_numpy(packed.batch.positions).to(x.device))
        return x

    def _pass(self, batch: Batch) -> Pass:
        return Pass(self.kernels, self._caches, batch)

    def _encoder_pass(self, x: Tensor, batch: Batch) -> Tensor:
        """Run the encoder, and leave every layer's cross-attention keys in the batch's cells."""
        assert self.encoder
        run = self._pass(batch)
        encoded = self.encoder(run, x)
        for branch in self.decoder.branches:
            if isinstance(branch, CrossAttention):
                branch.store_source(run, encoded)
        return encoded
