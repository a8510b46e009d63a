"""A causal model with a memory for each caller."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..contracts import Launch, Lease, Outcome, Request, Row, Slots
from ..models.memory import VectorMemory, has_own_memory, initial_state, learning_rates
from .base import Backend
from .decoder import DecoderBackend
from .registry import own_backend, start_or_spread
from .support import require_causal

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings


class MemoryBackend(Backend[Lease]):
    """A causal backend plus `memory`, through which the memory's hook reads and writes."""

    takes_adapters = takes_gguf = True
    defaults = {  # noqa: RUF012
        "do_sample": True,
        "temperature": 0.7,
        "top_p": 0.95,
        "max_new_tokens": 20,
        "use_memory": True,
        "update_rule": "associative",
    }

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        require_causal(checkpoint)
        settings.check_memories_are_guarded()
        # The matrix helps only a model that was trained with it. But slots can be recited, so they
        # are no default where the operator has said that no text is to be kept.
        if has_own_memory(checkpoint) or not settings.memory_episodes:
            self.defaults = {**self.defaults, "update_rule": "ema"}
        initial, rates = initial_state(checkpoint), learning_rates(checkpoint.config)
        self._model = _causal_model(checkpoint, settings)
        self.limits, self.description = self._model.limits, self._model.description
        self.saves_prefixes = self._model.saves_prefixes
        self.tower, self.why_blind = self._model.tower, self._model.why_blind
        self.overlaps = self._model.overlaps and type(self).run is MemoryBackend.run
        if isinstance(self._model, DecoderBackend):
            self.warm_up_slots = _blank_slots(self._model.network.width)
        tokens = torch.arange(self.limits.vocabulary).split(4096)
        norms = torch.cat([self._model.embed(part.tolist()).norm(dim=1) for part in tokens])
        cap = settings.memory_max_norm * float(norms.mean())
        fingerprint = checkpoint.open_weights().fingerprint()
        self.memory = VectorMemory(initial, self._model.embed, fingerprint, cap, **rates)

    def admit(self, request: Request, rows: Sequence[Row]) -> Lease | None:
        lease: Lease | None = self._model.admit(request, rows)
        return lease

    def run(self, leases: Sequence[Lease]) -> list[Outcome]:
        return list(self._model.run(leases))

    def launch(self, leases: Sequence[Lease], after: Launch | None) -> Launch:
        launch: Launch = self._model.launch(leases, after)
        return launch

    def distrust(self, owners: Collection[str]) -> None:
        self._model.distrust(owners)

    def cell_usage(self) -> tuple[int, int]:
        held, cached = self._model.cell_usage()
        return held, cached

    def bounded_usage(self) -> Mapping[str, tuple[int, int, int]]:
        return dict(self._model.bounded_usage())

    def erase_prefixes(self, owner: str) -> None:
        self._model.erase_prefixes(owner)

    def flush(self) -> None:
        self._model.flush()


def _blank_slots(width: int) -> Slots:
    first, ones = np.zeros(1, np.int64), np.ones(width, np.float32)
    return Slots(np.zeros((1, width), np.int8), first, first, 0 * ones, ones, 0.0)


def _causal_model(checkpoint: Checkpoint, settings: Settings) -> Any:
    return start_or_spread(own_backend(checkpoint), checkpoint, settings)[1]
