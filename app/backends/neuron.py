"""Mistral and Llama on AWS Inferentia2, stepped by our engine through transformers-neuronx."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..contracts import Limits, Outcome, Request, Row
from ..errors import StartupError
from ..runtime.lease import RowLease
from ..runtime.sampler import choose
from . import neuron_sdk
from .base import Backend

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings

DEFAULT_POSITIONS = 4096
JSON_NUMBER_BYTES = 22  # a float as Python writes it, with its comma and space


class SlotLease(RowLease):
    """A lease on one slot of the device's KV cache."""

    divisible = False

    def __init__(
        self, request: Request, rows: Sequence[Row], slots: list[SlotLease | None], longest: int
    ) -> None:
        super().__init__(request, rows)
        self.slot, self._slots = slots.index(None), slots
        self.filled = False  # the slot holds this job's prompt
        self._longest = longest  # prefill
        slots[self.slot] = self

    @property
    def preemptible(self) -> bool:
        """Whether one prefill could read all of it again. It takes vectors or ids, not both."""
        return self.request.embeddings is None and self.known <= self._longest

    def pending(self) -> tuple[int, int]:
        """The token and position for a decode call. Harmless if the job sits that step out."""
        return (self.rows[0].ids[-1], self.computed) if self.computed else (0, self.known)

    def close(self) -> None:
        if self._slots[self.slot] is self:
            self._slots[self.slot] = None


class NeuronBackend(Backend[SlotLease]):
    """The backend for Inferentia2. Each job has a cache slot to itself."""

    default_model = "mistralai/Mistral-7B-Instruct-v0.2"
    text_is_chat = True
    defaults = {  # noqa: RUF012
        "do_sample": True,
        "temperature": 0.1,
        "top_k": 100,
        "top_p": 0.1,
        "no_repeat_ngram_size": 3,
        "max_new_tokens": 256,
    }

    @classmethod
    def preflight(cls, settings: Settings) -> None:
        if settings.draft_model_id:  # said now, rather than after a long compilation
            raise StartupError("the neuron backend checks no drafts; leave DRAFT_MODEL_ID unset")
        neuron_sdk.require_sdk()

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        config = checkpoint.config
        neuron_sdk.check_model(config)
        if checkpoint.adapter:
            raise StartupError("the neuron backend takes no LoRA adapters; merge this one first")
        if settings.quantize == "int4":
            raise StartupError("the neuron backend has no QUANTIZE=int4; use int8 or none")
        context, input_tokens = self.lengths(config.max_position_embeddings)
        if not settings.max_total_tokens:
            context = min(context, max(DEFAULT_POSITIONS, (settings.max_input_tokens or 0) + 1))
        plan = neuron_sdk.plan(checkpoint, settings, context)
        input_tokens = min(input_tokens, context - 1, plan.buckets[-1])
        self._model = neuron_sdk.load(checkpoint, settings, plan)
        self._slots: list[SlotLease | None] = [None] * plan.slots
        weights = "s8" if plan.quantized else plan.amp
        self.description = f"{weights} weights on {plan.tp_degree} NeuronCores, {plan.slots} slots"
        self.payload_bytes = input_tokens * config.hidden_size * JSON_NUMBER_BYTES
        self.limits = Limits(
            context,
            input_tokens,
            config.vocab_size,
            cells=context * plan.slots,
            rows=plan.slots,
            step_tokens=settings.max_batch_prefill_tokens or 512,
            embedding_width=config.hidden_size,
        )

    def admit(self, request: Request, rows: Sequence[Row]) -> SlotLease | None:
        if None not in self._slots:
            return None
        return SlotLease(request, rows, self._slots, self.limits.input_tokens)

    @torch.inference_mode()
    def run(self, leases: Sequence[SlotLease]) -> list[Outcome]:
        """Decode all slots in one call, then prefill each new one: the SDK cannot mix the two."""
        logits = self._decode() if any(lease.computed for lease in leases) else {}
        logits |= {lease: self._prefill(lease) for lease in leases if not lease.computed}
        return choose(leases, torch.stack([logits[lease] for lease in leases]))

    def cell_usage(self) -> tuple[int, int]:
        return sum(lease.computed for lease in self._slots if lease), 0

    def _decode(self) -> dict[SlotLease, Tensor]:
        # The device runs every slot, and overwrites the first entry of any that is not listed.
        live = [lease for lease in self._slots if lease and lease.filled]
        ids, positions = (
            torch.tensor([lease.pending() for lease in live]).T[:, :, None].contiguous()
        )
        slots = torch.tensor([lease.slot for lease in live])
        return dict(zip(live, self._model(ids, cache_ids=positions, start_ids=slots), strict=True))

    def _prefill(self, lease: SlotLease) -> Tensor:
        ids, positions = torch.tensor(lease.planned_ids()), torch.arange(lease.planned)[None]
        if lease.planned == 1:  # one column would count as a decode; the highest position is last
            ids, positions = pad(ids, (0, 1)), pad(positions, (0, 1))
        where = {"cache_ids": positions, "start_ids": torch.tensor([lease.slot])}
        if (vectors := lease.planned_embeddings()) is None:
            logits: Tensor = self._model(ids, **where)
        else:  # the SDK has no public way in for embeddings
            padded, *rest = self._model._preprocess(ids, **where)
            hidden = pad(torch.from_numpy(vectors), (0, 0, 0, padded.shape[1] - len(vectors)))
            logits = self._model._forward(hidden.T[:, :, None].contiguous(), *rest)
        lease.filled = True
        return logits[0]
