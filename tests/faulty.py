"""Decoders that misbehave."""

import threading
import time

import torch

from tokenmill.backends.decoder import DecoderBackend
from tokenmill.contracts import Outcome

RAISES, POISONS, KILLS, HANGS = 50, 51, 52, 53
BREAKS_THE_DEVICE, NEEDS_A_SMALL_BATCH = 55, 56
ENDLESS = 54  # runs in every step and never gets a token, so it lasts until it is cancelled
STEP_SECONDS = 0.02
NAME, STALLING = "tests.faulty:FaultyBackend", "tests.faulty:StallingBackend"


def stall(leases, outcomes, length):
    """A step's outcomes, with no token for a reply that has reached `length`.

    Such a reply lasts until it is cancelled. One that is only long may end before a test stops it.
    """
    if any(stalled := [lease.rows[0].length >= length for lease in leases]):
        time.sleep(STEP_SECONDS)
    return [Outcome() if held else each for held, each in zip(stalled, outcomes, strict=True)]


class StallingBackend(DecoderBackend):
    """A decoder whose replies stall at their tenth token."""

    def run(self, leases):
        return stall(leases, super().run(leases), 10)


class FaultyBackend(DecoderBackend):
    """A decoder that takes 20 ms a step, and that a prompt's first token can make misbehave."""

    def __init__(self, checkpoint, settings):
        super().__init__(checkpoint, settings)
        self.network.decoder.embedding.tokens[POISONS] = torch.nan
        self.hanging, self.released = threading.Event(), threading.Event()
        self.largest_batch, self.broken = 0, False

    def run(self, leases):
        time.sleep(STEP_SECONDS)
        self.largest_batch = max(self.largest_batch, len(leases))
        firsts = {lease.request.prompt[0] for lease in leases}
        under_way = {lease.request.prompt[0] for lease in leases if len(lease.rows[0].ids) > 2}
        if HANGS in firsts:
            self.hanging.set()
            self.released.wait()
        self.broken |= BREAKS_THE_DEVICE in firsts
        if self.broken or (NEEDS_A_SMALL_BATCH in firsts and len(leases) > 4):
            raise RuntimeError("the device failed")
        if KILLS in under_way:
            raise SystemExit
        outcomes = super().run(leases)
        if RAISES in under_way:
            raise RuntimeError("a secret detail")
        return [
            Outcome() if lease.request.prompt[0] == ENDLESS else outcome
            for lease, outcome in zip(leases, outcomes, strict=True)
        ]
