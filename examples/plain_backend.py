"""A whole backend in one file: any causal model, with no KV cache.

From the repository's root: python -m tokenmill --backend examples.plain_backend:PlainBackend
"""

from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM

from tokenmill.backends.base import Backend
from tokenmill.contracts import Limits, Outcome, Request, Row
from tokenmill.models.checkpoint import Checkpoint
from tokenmill.runtime.lease import RowLease
from tokenmill.runtime.sampler import choose
from tokenmill.settings import Settings


class PlainBackend(Backend[RowLease]):
    description = "float32 on cpu, with no cache"

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        self.model = AutoModelForCausalLM.from_pretrained(checkpoint.folder).float()
        context, input_tokens = self.lengths(checkpoint.config.max_position_embeddings)
        vocabulary = checkpoint.config.vocab_size
        self.limits = Limits(context, input_tokens, vocabulary, cells=8 * context, rows=8, beams=8)

    def admit(self, request: Request, rows: Sequence[Row]) -> RowLease:
        lease = RowLease(request, rows)
        lease.divisible = False  # every step reads the whole history anyway
        return lease

    @torch.inference_mode()
    def run(self, leases: Sequence[RowLease]) -> list[Outcome]:
        logits = []
        for lease in leases:
            ids = [[*lease.request.prompt, *row.ids] for row in lease.rows[: lease.planned_rows]]
            logits.append(self.model(torch.tensor(ids)).logits[:, -1])
        return choose(leases, torch.cat(logits))
