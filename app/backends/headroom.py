"""How large a step can be, and how much of a GPU's memory the largest leaves for the KV pool."""

import numpy as np
import torch

from ..contracts import Constraints, Limits, Request, Row, Sampling
from ..kernels.interface import Batch, StepBounds
from ..kernels.transfers import Transfers
from ..models.network import Network, Packed
from ..runtime.lease import RowLease
from ..runtime.sampler import choose

# Of the card, for what a rehearsal leaves out: long histories on their way to the sampler, kernels
# that CUDA loads at their first use, fragmentation, and the writes of the memory backend.
MARGIN_SHARE = 0.025


def step_bounds(limits: Limits) -> StepBounds:
    """The scheduler may overdraw a step's budget for its last job, and for its assured one."""
    indivisible = max(limits.rows, limits.encoder * limits.input_tokens)
    drafts = 2 * limits.draft_tokens
    rows = max(limits.step_tokens, limits.rows + drafts) + limits.step_tokens // 2 + 2 * indivisible
    longest = min(limits.context + limits.encoder * limits.input_tokens, limits.cells)
    return StepBounds(rows, max(rows, limits.rows * longest))


@torch.inference_mode()
def room_for_pool(network: Network, limits: Limits, top_n: int) -> int:
    """The bytes that stay free with every graph captured and the worst step run."""
    device, bounds = network.kernels.device, step_bounds(limits)
    network.allocate(1, bounds)
    source = _blank_pass(bounds.rows) if limits.encoder else None
    packed = _blank_pass(bounds.rows, source, limits.embedding_width)
    hidden = network.forward(packed, Transfers(device))[: limits.rows]
    choose([_costliest_job(limits.rows, top_n)], network.logits(hidden, packed.batch), hidden)
    # torch keeps what it has once allocated, so the driver's figure is that of the peak.
    free, total = torch.cuda.mem_get_info(device)
    return free - int(max(MARGIN_SHARE * total, network.kernels.attention_share * free))


def _blank_pass(rows: int, source: Packed | None = None, embedding_width: int = 0) -> Packed:
    """Rows that share one cell and attend to nothing, which takes no less memory."""
    zeros, spans = np.zeros(rows, np.int32), np.empty((0, 4), np.int32)
    vectors = [(0, np.zeros((rows, embedding_width), np.float32))] if embedding_width else []
    batch = Batch(zeros, zeros, zeros, spans, spans)
    return Packed([0] * rows, batch, vectors, source)


def _costliest_job(rows: int, top_n: int) -> RowLease:
    request = Request(
        [0],
        1,
        search=Sampling(0, temperature=2, top_k=1 << 30, top_p=0.9, min_p=0.1, typical_p=0.9),
        sequences=rows,
        constraints=Constraints(repetition_penalty=2, mask_tokens=[0]),
        logprobs="raw",
        top_n_tokens=top_n,
        keep_hidden=True,
    )
    lease = RowLease(request, [Row(index) for index in range(rows)])
    lease.plan(1, ())
    return lease
