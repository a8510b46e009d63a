"""What the backends on our own networks share: a pool of KV cells and one mixed forward pass."""

import math
from collections.abc import Sequence

import torch

from ..contracts import Limits, Outcome, Request, Row
from ..errors import ModelTooLargeError, StartupError
from ..kernels.interface import Kernels
from ..models.families import family_of
from ..models.loader import Loader
from ..models.network import Network
from ..models.sources import open_weights
from ..runtime.cells import CellPool
from ..runtime.packing import pack
from ..runtime.paged import CellLease
from ..runtime.prefix import PrefixCache
from ..runtime.sampler import choose, score_prompt
from .base import DEFAULT_ROWS, Backend
from .devices import choose_kernels, free_bytes

DEFAULT_DRAFT = 7  # with the row's own token, one tile of the CPU kernels
POOL_SHARE = {"cpu": 0.4, "cuda": 0.85}  # of the memory that is free once the weights are in
CPU_CACHE_BYTES = 256 << 20


class PagedBackend(Backend[CellLease]):
    """A backend that runs all jobs in one forward pass of a `Network`, over a pool of KV cells."""

    def load_family(self, encoder_decoder: bool) -> None:
        """Build the checkpoint's network from its family, and allocate the pool."""
        config = self.checkpoint.config
        family = family_of(config, encoder_decoder)
        context, input_tokens = self.lengths(
            family.positions(config, self.settings.max_total_tokens), encoder_decoder
        )
        loader = self.loader(choose_kernels(self.settings, family.float16_overflows))
        self.allocate_pool(family.build(config, loader, context), context, input_tokens)

    def loader(self, kernels: Kernels) -> Loader:
        weights = open_weights(self.checkpoint.folder)
        needed, free = weights.count * kernels.weight_bytes, free_bytes(kernels.device)
        if needed > free:
            raise ModelTooLargeError(
                f"the weights need {needed / 1e9:.1f} GB, and {kernels.device} has "
                f"{max(free, 0) / 1e9:.1f} GB free; choose a smaller model or a larger machine, "
                "QUANTIZE=int8 on a CPU, or BACKEND=transformers to span several GPUs"
            )
        return Loader(weights, kernels)

    def allocate_pool(self, network: Network, context: int, input_tokens: int) -> None:
        """Size the pool around a loaded network, and state the limits."""
        settings, kernels = self.settings, network.kernels
        rows = settings.max_batch_size or DEFAULT_ROWS
        free, encoder = free_bytes(kernels.device), network.has_encoder
        useful = max(rows, settings.max_beams) * (context + encoder * input_tokens)
        affordable = int(free * POOL_SHARE[kernels.device.type]) // network.cell_bytes
        cells = settings.max_batch_total_tokens or min(affordable, useful)
        if cells < 4 or cells * network.cell_bytes > free:
            raise StartupError(
                f"a KV pool of {cells} tokens does not fit in {max(free, 0) / 1e9:.2f} GB of free "
                "memory; lower MAX_BATCH_TOTAL_TOKENS, or give the process more memory"
            )
        network.allocate(cells)
        cached = settings.prefix_cache_tokens
        if cached is None:  # a CPU's pool is only address space until cells are used
            lazy = kernels.device.type == "cpu"
            cached = (
                max(context, math.ceil(CPU_CACHE_BYTES / network.cell_bytes)) if lazy else cells
            )
        self.network, self.cache = network, PrefixCache(CellPool(cells), cached)
        self.description, self._ranking = kernels.description, kernels.ranking(network.vocabulary)
        self.limits = Limits(
            context,
            input_tokens,
            network.vocabulary,
            cells,
            rows,
            step_tokens=settings.max_batch_prefill_tokens or kernels.step_tokens,
            beams=rows,
            draft_tokens=DEFAULT_DRAFT if settings.speculate is None else settings.speculate,
            embedding_width=0 if encoder else network.width,
            prompt_logprobs=True,
            encoder=encoder,
            prefix_cache=not encoder,
        )

    serve = allocate_pool  # its released name

    def admit(self, request: Request, rows: Sequence[Row]) -> CellLease | None:
        lease = CellLease(request, rows, self.cache, self.network.variant)
        if lease.reserve():
            return lease
        lease.close()
        return None

    @torch.inference_mode()
    def run(self, leases: Sequence[CellLease]) -> list[Outcome]:
        network, (packed, layout) = self.network, pack(leases)
        hidden, batch = network.forward(packed), packed.batch
        scored = {
            lease: score_prompt(lease, network.logits(hidden[first : first + lease.planned], batch))
            for lease, first in zip(leases, layout.first_rows, strict=True)
            if lease.request.prompt_logprobs and lease.in_prompt
        }
        if len(layout.output_rows) < len(hidden):
            hidden = hidden[layout.output_rows]
        logits = network.logits(hidden, batch) if len(hidden) else hidden
        outcomes = choose(leases, logits, hidden, self._ranking)
        for lease, outcome in zip(leases, outcomes, strict=True):
            outcome.prompt_tokens = scored.get(lease, outcome.prompt_tokens)
        return outcomes

    def cell_usage(self) -> tuple[int, int]:
        pool, idle = self.cache.pool, self.cache.idle_cells
        return pool.size - pool.free - idle, idle
