"""What the backends on our own networks share: a pool of KV cells and one mixed forward pass."""

import math
import time
from collections.abc import Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch

from ..contracts import Limits, Outcome, Request, Row
from ..errors import ModelTooLargeError, UnavailableError
from ..models.adapters import Adapter, open_adapters
from ..models.families import family_of, text_config
from ..models.loader import Loader
from ..models.network import Network, PoolSizes
from ..runtime.bounded import BoundedLease, BoundedPools
from ..runtime.cells import CellPool, PrefixCache
from ..runtime.disk import DiskCache
from ..runtime.folder import Folder
from ..runtime.launch import PagedLaunch
from ..runtime.paged import CellLease
from ..runtime.states import StatePool
from ..runtime.windows import WindowPool
from .base import DEFAULT_ROWS, Backend
from .devices import choose_kernels, free_bytes, require_room, room_for_pool, step_bounds
from .fingerprint import Fingerprint
from .pools import divide, window_slack
from .tower import TowerRunner, why_blind

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings

DEFAULT_DRAFT = 7  # with the row's own token, one tile of the CPU kernels
CPU_POOL_SHARE = 0.4  # of the memory that is free once the weights are in
CPU_CACHE_BYTES = 256 << 20
CPU_SNAPSHOT_BYTES, CPU_LEAST_SNAPSHOTS = 1 << 30, 16


def longest_draft(settings: "Settings") -> int:
    return DEFAULT_DRAFT if settings.speculate is None else settings.speculate


class PagedBackend(Backend[CellLease]):
    """A backend that runs all jobs in one forward pass of a `Network`, over a pool of KV cells."""

    takes_adapters = takes_gguf = True
    rewind = 0  # committed tokens that a lease can be asked to take back
    bounded: BoundedPools | None = None
    disk: DiskCache | None = None
    _adapter_numbers: Mapping[Hashable, int] = {}  # by `Request.variant`

    def __init__(self, checkpoint: "Checkpoint", settings: "Settings") -> None:
        super().__init__(checkpoint, settings)
        self._fingerprint = Fingerprint(checkpoint) if settings.prefix_cache_dir else None

    def load_family(self, encoder_decoder: bool) -> None:
        """Build the checkpoint's network from its family, and allocate the pool."""
        family = family_of(self.checkpoint.config, encoder_decoder)
        config = text_config(self.checkpoint.config)
        context, input_tokens = self.lengths(
            family.positions(config, self.settings.max_total_tokens), encoder_decoder
        )
        wide, weights = family.needs_wide_activations(config), self.checkpoint.open_weights()
        kernels = choose_kernels(self.settings, family.float16_overflows, wide, weights.quantized)
        kernels.step_tokens = self.settings.max_batch_prefill_tokens or kernels.step_tokens
        quantize, adapters = self.settings.quantize, self.open_adapters()
        if reason := why_blind(family, self.checkpoint, weights, self.settings):
            self.why_blind, tower = reason, None
        else:
            by_variant = dict(zip(self._adapter_numbers, adapters, strict=True))
            self.tower = TowerRunner(family, weights, self.settings, by_variant)
            tower = self.checkpoint.config.vision_config
        naming = family.prefixes, family.renames
        loader = Loader(weights, kernels, quantize, adapters, *naming, tower)
        leftovers = [pattern.format(config=config) for pattern in family.leftovers]
        require_room(
            loader.needed_bytes(leftovers),
            kernels.device,
            "a file with fewer bits, QUANTIZE=int8 or int4",
        )
        assert family.build
        try:
            network = family.build(config, loader, context)
            loader.finish(leftovers)
            self.allocate_pool(network, context, input_tokens)
        except torch.OutOfMemoryError as error:
            raise ModelTooLargeError(
                f"the weights and one step do not fit on {loader.kernels.device}; set "
                "QUANTIZE=int8 or int4, or lower MAX_BATCH_PREFILL_TOKENS or MAX_BATCH_SIZE"
            ) from error

    def open_adapters(self) -> list[Adapter]:
        """Read the adapters, in the order of the numbers that their jobs will have, from 1."""
        adapters = open_adapters(self.checkpoint.adapter, self.settings.lora_adapters)
        self._adapter_numbers = {name: number for number, name in enumerate(adapters, 1)}
        if self._fingerprint:
            self._fingerprint.add_adapters(adapters)
        return [*adapters.values()]

    def adapter_of(self, request: Request) -> int:
        """0 is none. A draft model has none of the larger model's adapters."""
        return self._adapter_numbers.get(request.variant, 0)

    def allocate_pool(self, network: Network, context: int, input_tokens: int) -> None:
        """Size the pool around a loaded network, and state the limits."""
        settings, kernels, seq2seq = self.settings, network.kernels, network.has_encoder
        rows, on_cpu = settings.max_batch_size or DEFAULT_ROWS, kernels.device.type == "cpu"
        free = free_bytes(kernels.device)
        costs = network.cache_costs(context, longest_draft(settings))
        useful = max(rows, settings.max_beams) * (context + seq2seq * input_tokens)
        limits = Limits(
            context,
            input_tokens,
            network.vocabulary,
            settings.max_batch_total_tokens or min(useful, free // max(costs.cell, 1)),
            rows,
            step_tokens=settings.max_batch_prefill_tokens or kernels.step_tokens,
            beams=rows,
            draft_tokens=longest_draft(settings),
            embedding_width=network.width * network.takes_embeddings,
            prompt_logprobs=True,
            encoder=seq2seq,
            prefix_cache=not seq2seq,
            costs=costs,
            longest_span=self.tower.kind.longest_span(self.checkpoint) if self.tower else 0,
        )
        if not on_cpu:
            free = room_for_pool(network, limits, settings.max_top_n_tokens)
            spare = free - (settings.max_batch_total_tokens or 0) * costs.cell
            free -= self.tower.keep_room(spare, kernels.dtype) if self.tower else 0
        budget = int(free * CPU_POOL_SHARE) if on_cpu else free
        sizes = divide(budget, free, limits, bool(settings.max_batch_total_tokens), self.rewind)
        sliding = 0 < sizes.window_cells < sizes.cells
        window_cells = sizes.window_cells - window_slack(limits) if sliding else 0
        self.limits = replace(
            limits, cells=sizes.cells, window_cells=window_cells, states=sizes.states
        )
        network.allocate(sizes, step_bounds(self.limits))
        self.network = network
        self._open_caches(sizes, on_cpu)
        self.description, self._ranking = kernels.description, kernels.ranking(network.vocabulary)
        # A subclass with a `run` of its own must see every step go through it.
        self.overlaps = settings.overlap_steps and not on_cpu and type(self).run is PagedBackend.run

    def _open_caches(self, sizes: PoolSizes, on_cpu: bool) -> None:
        """A CPU's pools are only address space until they are used, so less of them is cached."""
        costs, tokens = self.limits.costs, self.settings.prefix_cache_tokens
        in_budget = math.ceil(CPU_CACHE_BYTES / max(costs.cell + costs.window_cell, 1))
        if tokens is None:
            tokens = max(self.limits.context, in_budget) if on_cpu else sizes.cells
        self.cache = PrefixCache(cells := CellPool(sizes.cells), tokens)
        windows = states = None
        if costs.window:
            unvalued = min(tokens, max(4 * costs.window, in_budget)) if on_cpu else tokens
            windows = WindowPool(cells, costs.window, sizes.window_cells, unvalued)
        if costs.state:
            on_a_cpu = max(CPU_LEAST_SNAPSHOTS, CPU_SNAPSHOT_BYTES // costs.state)
            states = StatePool(cells, sizes.states, on_a_cpu if on_cpu else sizes.states)
        if windows or states:
            self.bounded = BoundedPools(windows, states, self.rewind)
        if self._fingerprint and self.limits.prefix_cache:
            self._open_disk(windows, states)

    def _open_disk(self, windows: WindowPool | None, states: StatePool | None) -> None:
        settings, network, limits = self.settings, self.network, self.limits
        fingerprint = self._fingerprint
        assert fingerprint
        assert settings.prefix_cache_dir
        fingerprint.add_kernels(network.kernels)
        caches = [*network.caches(windowed=False), *network.caches(windowed=True)]
        layout = [(each.dtype, len(each), each.shape[2:]) for each in caches]
        # The context chooses some tables of RoPE, and whether a window slides.
        fingerprint.add(type(network).__name__, settings.quantize, limits.context, limits.costs)
        fingerprint.add(layout)
        folder = Folder(settings.prefix_cache_dir, int(1e9 * settings.prefix_cache_dir_gb))
        self.disk = DiskCache(folder, str(fingerprint), network, limits.costs, windows, states)
        self.saves_prefixes = True

    def admit(self, request: Request, rows: Sequence[Row]) -> CellLease | None:
        regime = partial(self.network.regime, request.prompt_length)
        steady = not (regime(0) or regime(self.limits.context))  # a regime never goes back to 0
        regime_at = None if steady else regime
        if self.bounded:
            lease: CellLease = BoundedLease(
                request, rows, self.cache, self.bounded, regime_at, self.disk
            )
        else:
            lease = CellLease(request, rows, self.cache, regime_at, self.disk)
        lease.adapter = self.adapter_of(request)
        if lease.reserve():
            return lease
        lease.close()
        return None

    def run(self, leases: Sequence[CellLease]) -> list[Outcome]:
        launch = self.launch(leases, None)
        launch.sample(leases)
        return launch.collect()

    def launch(self, leases: Sequence[CellLease], after: PagedLaunch | None) -> PagedLaunch:
        return PagedLaunch(self.network, self._ranking, self.bounded, leases, after, self._purge)

    def _purge(self, owner: str) -> None:
        """An overflow spreads to its chunk's earlier cells, which would fail all who share them."""
        with suppress(UnavailableError):  # it is logged, and the next such failure tries again
            self.erase_prefixes(owner)

    def distrust(self, owners: Collection[str]) -> None:
        self.cache.erasures |= dict.fromkeys(owners, time.monotonic())

    def erase_prefixes(self, owner: str) -> None:
        if self.limits.prefix_cache:
            self.distrust([owner])
        if self.disk:
            self.disk.folder.erase(owner)

    def flush(self) -> None:
        if self.disk:
            self.disk.close()

    def cell_usage(self) -> tuple[int, int]:
        pool, idle = self.cache.pool, self.cache.idle_cells
        return pool.size - pool.free - idle, idle

    def bounded_usage(self) -> Mapping[str, tuple[int, int, int]]:
        both = self.bounded
        pools = {"window_cells": both.windows, "states": both.states} if both else {}
        return {kind: (*pool.usage(), pool.size) for kind, pool in pools.items() if pool}
