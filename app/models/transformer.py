"""The `Network` that our families build: stacks of blocks, written in the kernels' operations."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import Batch, Cache, Forward, Kernels, StepBounds
from ..kernels.transfers import Transfers
from .blocks import CrossAttention, SelfAttention, Stack, parts_of
from .layers import Head, Pass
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
        head: Head,
        encoder: Stack | None = None,
        rope: Rope | None = None,
    ) -> None:
        self.kernels = kernels = kernels.checked(parts_of([decoder, encoder]))
        self.decoder, self.encoder = decoder, encoder
        self.vocabulary, self.width = head.product.outputs, decoder.embedding.tokens.shape[1]
        self.has_encoder, self._rope = encoder is not None, rope
        self._attentions = [b.attention for b in decoder.branches if isinstance(b, SelfAttention)]
        self._caches: list[Cache] = []
        self._passes: dict[str, Forward] = {}
        self._divisors = head.divisors
        self._logits = kernels.capture(lambda hidden, batch: head(Pass(kernels, (), batch), hidden))

    @property
    def cell_bytes(self) -> int:
        return sum(map(self.kernels.cell_bytes, self._attentions))

    def allocate(self, cells: int, bounds: StepBounds) -> None:
        self._passes, self._caches = {}, []  # their memory is needed for the new ones
        kernels = self.kernels
        self._caches = [kernels.new_cache(cells, attention) for attention in self._attentions]
        self._passes["decode"] = kernels.capture_step(self._decoder_pass, self.width, bounds)
        if self.encoder:
            self._passes["encode"] = kernels.capture_step(self._encoder_pass, self.width, bounds)

    def regime(self, prompt_length: int, length: int) -> int:
        return self._rope.regime(prompt_length, length) if self._rope else 0

    def forward(self, packed: Packed, transfers: Transfers) -> Tensor:
        encode = None
        if self.encoder and packed.source:
            encode = self._staged(self.encoder, self._passes["encode"], packed.source, transfers)
        decode = self._staged(self.decoder, self._passes["decode"], packed, transfers)
        transfers.send()
        if encode:
            encode()
        return decode()

    def logits(self, hidden: Tensor, batch: Batch) -> Tensor:
        return self._logits(hidden if self._divisors is None else hidden / self._divisors, batch)

    def embed(self, ids: Sequence[int]) -> Tensor:
        places = torch.from_numpy(np.array(ids, np.int64)).to(self.kernels.device)
        return self.decoder.embedding.look_up(places, torch.float32)

    def _staged(
        self, stack: Stack, forward: Forward, packed: Packed, transfers: Transfers
    ) -> Callable[[], Tensor]:
        """Put a pass's numbers on their way, and return what runs it once they are sent."""
        batch, rope, rotations = packed.batch, self._rope, None
        if rope and packed.regimes:  # nothing but the rotation reads these positions
            rows, made = rope.table_rows(batch.positions, packed.regimes)
            batch = replace(batch, positions=rows)
            rotations = None if made is None else transfers.put(made)
        ids, positions = transfers.put(packed.ids, np.int64), transfers.put(packed.batch.positions)
        given = [(first, transfers.put(vectors)) for first, vectors in packed.embeddings]
        adapted = stack.embedding.updates and batch.adapters is not None
        adapters = transfers.put(batch.adapters) if adapted else None
        batch = self.kernels.stage(batch, transfers)

        def run() -> Tensor:
            if rope and rotations:
                rope.write_rows(rotations.tensor)
            owners = adapters.tensor if adapters else None
            x = stack.embedding.look_up(ids.tensor, self.kernels.dtype, owners)
            for first, vectors in given:
                x[first : first + len(vectors.array)] = vectors.tensor
            if (table := stack.embedding.positions) is not None:
                x += table.index_select(0, positions.tensor)
            scale = stack.embedding.input_scale
            return forward(x if scale == 1 else x * scale, batch)

        return run

    def _pass(self, batch: Batch) -> Pass:
        return Pass(self.kernels, self._caches, batch)

    def _decoder_pass(self, x: Tensor, batch: Batch) -> Tensor:
        return self.decoder(self._pass(batch), x)

    def _encoder_pass(self, x: Tensor, batch: Batch) -> Tensor:
        """Run the encoder, and leave every layer's cross-attention keys in the batch's cells."""
        assert self.encoder
        run = self._pass(batch)
        encoded = self.encoder(run, x)
        for branch in self.decoder.branches:
            if isinstance(branch, CrossAttention):
                branch.store_source(run, encoded)
        return encoded
