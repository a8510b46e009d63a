"""The `Network` that our families build: stacks of blocks, written in the kernels' operations."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..contracts import CacheCosts
from ..kernels.interface import Batch, Cache, Forward, Kernels, StepBounds
from ..kernels.recurrent import Convolution, Recurrence, States
from ..kernels.transfers import Transfers
from .blocks import CrossAttention, SelfAttention, Stack, parts_of
from .layers import Head, Pass
from .network import Packed, PoolSizes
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
        self.takes_embeddings = not (encoder or decoder.layer_inputs)
        attending = [each for each in decoder.branches if isinstance(each, SelfAttention)]
        self._attentions = {each.cache: each.attention for each in attending}
        self._recurrent = [p for p in parts_of(decoder) if isinstance(p, Convolution | Recurrence)]
        self._caches: dict[int, Cache] = {}
        self._states: dict[Convolution | Recurrence, States] = {}
        self._windowed: set[int] = set()  # the caches that have window cells
        self._passes: dict[str, Forward] = {}
        self._divisors = head.divisors
        self._logits = kernels.capture(lambda hidden, batch: head(Pass(kernels, {}, batch), hidden))

    def cache_costs(self, context: int, drafts: int) -> CacheCosts:
        kernels, attentions = self.kernels, self._attentions.values()
        window = max((each.window for each in attentions), default=0)
        window *= window < context  # or else it never slides
        windowed = sum(kernels.cell_bytes(each) for each in attentions if window and each.window)
        state = sum(kernels.new_states(1, part, drafts).nbytes for part in self._recurrent)
        return CacheCosts(
            sum(map(kernels.cell_bytes, attentions)) - windowed, windowed, window, state
        )

    def allocate(self, sizes: PoolSizes, bounds: StepBounds) -> None:
        self._passes, self._caches, self._states = {}, {}, {}  # their memory is needed now
        kernels, extra = self.kernels, self.decoder.layer_inputs
        self._windowed = {n for n, x in self._attentions.items() if x.window and sizes.window_cells}
        for layer, attention in self._attentions.items():
            cells = sizes.window_cells if layer in self._windowed else sizes.cells
            self._caches[layer] = kernels.new_cache(cells, attention)
        for part in self._recurrent:
            self._states[part] = kernels.new_states(sizes.states, part, bounds.drafts)
        width = self.width + (extra.projection.outputs if extra else self.decoder.added_inputs)
        self._passes["decode"] = kernels.capture_step(self._decoder_pass, width, bounds)
        if self.encoder:
            self._passes["encode"] = kernels.capture_step(self._encoder_pass, self.width, bounds)

    def caches(self, windowed: bool) -> list[Cache]:
        return [each for n, each in self._caches.items() if (n in self._windowed) == windowed]

    def states(self, replayed: int) -> list[Tensor]:
        shapes = {part: self.kernels.new_states(0, part, replayed).shape for part in self._states}
        return [self._states[part][:, :rows, :width] for part, (_, rows, width) in shapes.items()]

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
        if rope and (packed.regimes or packed.axes is not None):
            if packed.axes is None:
                rows, made = rope.table_rows(batch.positions, packed.regimes)
            else:
                rows, made = rope.grid_rows(packed.axes)
            batch = replace(batch, positions=rows)  # nothing but the rotation reads these
            rotations = None if made is None else transfers.put(made)
        ids, table = transfers.put(packed.ids, np.int64), stack.embedding.positions
        positions = None if table is None else transfers.put(packed.batch.positions)
        given = [(first, transfers.put(vectors)) for first, vectors in packed.embeddings]
        adapted = stack.embedding.updates and batch.adapters is not None
        adapters = transfers.put(batch.adapters) if adapted else None
        if chosen := packed.chosen:
            places, pending = (transfers.put(each, np.int64) for each in chosen[1:])
        batch = self.kernels.stage(batch, transfers)

        def run() -> Tensor:
            tokens = ids.tensor
            if chosen:
                tokens.index_copy_(0, pending.tensor, chosen.tokens.index_select(0, places.tensor))
            if rope and rotations:
                rope.write_rows(rotations.tensor)
            owners = adapters.tensor if adapters else None
            x = stack.embedding.look_up(tokens, self.kernels.dtype, owners)
            if stack.added_inputs:
                x = torch.nn.functional.pad(x, (0, stack.added_inputs))
            for first, vectors in given:
                count, width = vectors.array.shape
                x[first : first + count, :width] = vectors.tensor
            if positions and table is not None:
                x += table.index_select(0, positions.tensor)
            scale = stack.embedding.input_scale
            x = x if scale == 1 else x * scale
            if own := stack.layer_inputs:
                for first, vectors in given:
                    tokens[first : first + len(vectors.array)] = own.padding
                x = torch.cat([x, own.embedding.look_up(tokens, x.dtype)], dim=1)
            return forward(x, batch)

        return run

    def _pass(self, batch: Batch) -> Pass:
        return Pass(self.kernels, self._caches, batch, self._states)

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
