"""A backend whose model says what a test tells it to, as far as the grammar lets it."""

import math

import torch

from tests.faulty import stall
from tokenmill.backends.base import Backend
from tokenmill.contracts import Limits
from tokenmill.runtime.lease import RowLease
from tokenmill.runtime.sampler import choose


class Scripted(Backend):
    """Off its script, it writes noise that leans towards whatever ends a value or a call."""

    description = "a script"
    script = ()
    stalls_at = math.inf

    def __init__(self, checkpoint, settings):
        super().__init__(checkpoint, settings)
        tokenizer = checkpoint.load_tokenizer()
        self.limits = Limits(8192, 8000, len(tokenizer), 1 << 16, rows=8, beams=8, draft_tokens=7)
        self.leaning = torch.zeros(len(tokenizer))
        for text in ['"', "}", "]", ",", ")", "<", "\\", "\n"]:
            self.leaning[tokenizer.encode(f"a{text}", add_special_tokens=False)[-1]] = 4
        self.leaning[list(tokenizer.get_added_vocab().values())] = 4

    def admit(self, request, rows):
        lease = RowLease(request, rows)
        lease.divisible = False
        return lease

    def run(self, leases):
        places = [
            row.length + ahead
            for lease in leases
            for row in lease.rows[: lease.planned_rows]
            for ahead in range(lease.outputs)
        ]
        logits = self.leaning.repeat(len(places), 1)
        for scores, place in zip(logits, places, strict=True):
            if place < len(self.script):
                scores[self.script[place]] = 60
        return stall(leases, choose(leases, logits), self.stalls_at)
