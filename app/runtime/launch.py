"""A step on a `Network`, in three stages: the forward pass, the sampling and the outcomes.

Only the last waits for the device. The next pass may be launched before it, so no outcome is read
from the network's own buffers.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..contracts import Outcome
from ..kernels.interface import Batch
from ..kernels.ranking import Ranking
from ..kernels.transfers import Transfers
from ..models.network import Chosen, Network
from .bounded import BoundedLease, BoundedPools, with_bounded
from .paged import CellLease, pack
from .sampler import PromptScores, Sampler


class PagedLaunch:
    """The `Launch` of leases on KV cells."""

    _sampler: Sampler

    @torch.inference_mode()
    def __init__(
        self,
        network: Network,
        ranking: Ranking,
        bounded: BoundedPools | None,
        leases: Sequence[CellLease],
        after: "PagedLaunch | None",
        on_overflow: Callable[[str], None],
    ) -> None:
        """`on_overflow` is given the owner of any job whose logits turn out not to be finite."""
        self._network, self._ranking, self._on_overflow = network, ranking, on_overflow
        self._transfers = transfers = Transfers(network.kernels.device)
        packed, rows = pack(leases)
        batch, chosen, outputs = packed.batch, None, rows.output_rows
        if bounded:
            batch = with_bounded(batch, cast(Sequence[BoundedLease], leases), bounded)
        if rows.pending:
            assert after
            tokens, places = after._sampler.chosen(rows.pending)
            chosen = Chosen(tokens, places, [*rows.pending.values()])
        self._scored = {
            lease: PromptScores(lease, network.vocabulary, transfers)
            for lease in leases
            if lease.in_prompt and lease.request.reports_prompt
        }
        some = transfers.put(outputs, np.int64) if len(outputs) < len(packed.ids) else None
        wanted = batch
        if some and not self._scored:
            wanted = replace(
                batch, wanted=range(outputs[0], outputs[-1] + 1) if outputs else range(0)
            )
        hidden = network.forward(replace(packed, batch=wanted, chosen=chosen), transfers)
        for lease, scores in self._scored.items():
            own = hidden[rows.first_rows[lease] :]
            scores.score(own, partial(self._prompt_logits, batch, lease.adapter, own), ranking)
        if some:
            hidden = hidden[some.tensor]
            if batch.adapters is not None:
                batch = replace(batch, adapters=batch.adapters[some.array])
        self._logits: Tensor | None = network.logits(hidden, batch) if outputs else hidden
        needed = any(lease.request.keep_hidden or lease.request.slots for lease in leases)
        self._hidden = hidden.clone() if needed else None  # it may be read after the next pass
        self._first_outputs = rows.first_outputs

    def _prompt_logits(self, batch: Batch, adapter: int, hidden: Tensor, rows: slice) -> Tensor:
        adapters = np.full(rows.stop - rows.start, adapter, np.int32) if adapter else None
        return self._network.logits(hidden[rows], replace(batch, adapters=adapters))

    @torch.inference_mode()
    def sample(self, leases: Sequence[CellLease]) -> None:
        logits, self._logits = self._logits, None  # their memory is free for the next pass
        assert logits is not None
        self._leases, transfers = leases, self._transfers
        firsts = [self._first_outputs[lease] for lease in leases]
        self._sampler = Sampler(leases, firsts, self._network.vocabulary, transfers)
        transfers.send()
        self._sampler.rank(logits, self._hidden, self._ranking)
        transfers.send_back()

    def collect(self) -> list[Outcome]:
        self._transfers.receive()
        outcomes = self._sampler.outcomes()
        for lease, outcome in zip(self._leases, outcomes, strict=True):
            if outcome.error:
                self._on_overflow(lease.request.owner)
            elif lease in self._scored:
                outcome.prompt_tokens = self._scored[lease].tokens()
        return outcomes
