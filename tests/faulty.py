"""A decoder that takes 20 ms a step, and that a prompt's first token can make misbehave."""

import threading
import time

import torch

from tokenmill.backends.decoder import DecoderBackend

RAISES, POISONS, KILLS, HANGS = 50, 51, 52, 53
STEP_SECONDS = 0.02
NAME = "tests.faulty:FaultyBackend"


class FaultyBackend(DecoderBackend):
    def __init__(self, checkpoint, settings):
        super().__init__(checkpoint, settings)
        self.network.decoder.embedding.tokens[POISONS] = torch.nan
        self.hanging, self.released = threading.Event(), threading.Event()

    def run(self, leases):
        time.sleep(STEP_SECONDS)
        firsts = {lease.request.prompt[0] for lease in leases}
        under_way = {lease.request.prompt[0] for lease in leases if len(lease.rows[0].ids) > 2}
        if HANGS in firsts:
            self.hanging.set()
            self.released.wait()
        if KILLS in under_way:
            raise SystemExit
        outcomes = super().run(leases)
        if RAISES in under_way:
            raise RuntimeError("a secret detail")
        return outcomes
