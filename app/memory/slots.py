"""The `associative` rule: how a text becomes groups of slots, and how a job gets them to read."""

import asyncio
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..contracts import Floats, Request, Slots
from ..errors import GenerationError
from ..kernels.slots import SHARE, SHARPNESS, affinities, as_keys
from ..service.bridge import Bridge
from ..service.model import Model
from .store.learned import SlotGroup
from .threads import Threads

# Varied text that is no caller's, by which a model's hidden states are measured. Stored keys were
# standardized by it, so it must not change without a migration.
REFERENCE = """\
The committee met on Tuesday to review the budget, and agreed that the bridge should be repaired\
 before winter. "We cannot wait another year," the mayor said.
Water boils at a lower temperature on a mountain, because the air pressure there is lower. This \
is why cooks must leave rice in the pot for longer.
If the file does not exist, the function raises an error. Otherwise it returns a list of lines:
def read(path):
    with open(path) as file:
        return [line.strip() for line in file]
She walked down to the harbour at dawn, when the boats were still out, and counted the gulls on \
the wall. Nobody had told her that it would be so cold.
The tenant shall pay the rent on the first day of each month, and may not sublet the premises \
without the owner's written consent.
Sure! Here are three steps that you can try:
1. Restart the router.
2. Check that the cable is plugged in.
3. Call your provider if the light stays red.
In 1848 the railway reached the valley, and its population rose from 2,300 to 15,000 within ten \
years.
Le train part à huit heures. Der Zug kommt heute später an. El tren sale por la mañana.
"""

STRETCH = 512  # tokens that are learned in one context
PROBES = 128  # of the reference's positions, on which the threshold is set
UNRELATED_SHARE = 0.012  # what the slots may take there, and so about what they cost there
LEAST_COSINE = 0.6  # of the threshold; few slots would otherwise answer to any related text


class _Reference(NamedTuple):
    """What the reference text shows of a model's hidden states."""

    mean: Tensor
    deviation: Tensor
    probes: Tensor  # as keys


class SlotMaker:
    """One model's maker of slots."""

    def __init__(self, model: Model, bridge: Bridge, threads: Threads) -> None:
        self._model, self._bridge, self._threads = model, bridge, threads
        self._reference: _Reference | None = None
        self._measuring = asyncio.Lock()

    def tokens(self, text: str) -> list[int]:
        """The tokens to learn of a text: on lines of its own, as it would be among others."""
        tokenizer, most = self._model.tokenizer, self._model.settings.memory_slots
        text = tokenizer.escape(text.strip()[-most * tokenizer.longest_piece :])
        return tokenizer.encode(f"\n{text}\n", add_special_tokens=False) if text else []

    async def slot_groups(
        self, owner: str, texts: Sequence[tuple[Sequence[int], bytes]], adapter: Hashable = None
    ) -> list[SlotGroup]:
        """The slots of some texts, each given as its tokens and its episodes' digests."""
        most = self._model.settings.memory_slots
        stretches = [
            (stretch, digests)
            for ids, digests in texts
            for stretch in self._stretches(ids[-most - 1 :])
        ]
        mean, deviation, _ = await self._measured(owner)
        states = await self._hidden_states(owner, [stretch for stretch, _ in stretches], adapter)

        def slot_groups() -> list[SlotGroup]:
            keys = (as_keys(torch.from_numpy(each), mean, deviation).numpy() for each in states)
            return [
                SlotGroup(own, np.array(stretch[1:], np.int32), digests)
                for own, (stretch, digests) in zip(keys, stretches, strict=True)
            ]

        return await self._threads.arithmetic.run(owner, slot_groups)

    async def slots(self, owner: str, slot_groups: Sequence[SlotGroup]) -> Slots | None:
        if not slot_groups:
            return None
        build = partial(self._slots, slot_groups, await self._measured(owner))
        return await self._threads.arithmetic.run(owner, build)

    def _slots(self, slot_groups: Sequence[SlotGroup], reference: _Reference) -> Slots | None:
        most, vocabulary = self._model.settings.memory_slots, self._model.backend.limits.vocabulary
        tokens = np.concatenate([group.tokens for group in slot_groups])[-most:]
        order = np.argsort(tokens, kind="stable")
        # An import brings the tokens of other models too, which nobody could check at the time.
        if not len(order := order[(tokens[order] >= 0) & (tokens[order] < vocabulary)]):
            return None
        keys = np.concatenate([group.keys for group in slot_groups])[-most:][order]
        distinct, counts = np.unique(tokens[order].astype(np.int64), return_counts=True)
        threshold = _threshold(affinities(reference.probes, torch.from_numpy(keys)))
        mean, deviation = reference.mean.numpy(), reference.deviation.numpy()
        return Slots(keys, distinct, counts.cumsum() - 1, mean, deviation, threshold)

    async def _measured(self, owner: str) -> _Reference:
        async with self._measuring:
            if not self._reference:
                ids = self._model.tokenizer.encode(REFERENCE, add_special_tokens=False)
                states = await self._hidden_states(owner, self._stretches(ids), None)
                measure = partial(_measure, np.concatenate(states)[1:])  # the first is unlike any
                self._reference = await self._threads.arithmetic.run(owner, measure)
        return self._reference

    def _stretches(self, ids: Sequence[int]) -> list[Sequence[int]]:
        """Stretches that overlap by one token, since a stretch's first token is not learned."""
        limits, before = self._model.backend.limits, self._model.tokenizer.frame[0]
        size = max(2, min(STRETCH, limits.input_tokens, limits.cells - 1) - len(before))
        return [ids[start : start + size] for start in range(0, len(ids) - 1, size - 1)]

    async def _hidden_states(
        self, owner: str, stretches: Sequence[Sequence[int]], adapter: Hashable
    ) -> list[Floats]:
        """For each stretch, the final hidden state before each of its tokens but the first."""
        before = self._model.tokenizer.frame[0]
        requests = [
            Request([*before, *stretch], 1, owner=owner, variant=adapter, prompt_hidden=True)
            for stretch in stretches
        ]
        states = []
        for request, end in zip(requests, await self._bridge.run(requests), strict=True):
            places = range(len(before) + 1, len(request.prompt))
            states.append(np.array([end.prompt_tokens[place].hidden for place in places]))
            if not np.isfinite(states[-1]).all():
                raise GenerationError("the model's hidden states are not finite; none was stored")
        return states


def _measure(states: Floats) -> _Reference:
    hidden = torch.from_numpy(states)
    mean, deviation = hidden.mean(0), hidden.std(0).clamp(min=1e-6)
    probes = hidden[torch.linspace(0, len(hidden) - 1, min(PROBES, len(hidden))).long()]
    return _Reference(mean, deviation, as_keys(probes, mean, deviation))


def _threshold(affinity: Tensor) -> float:
    """The lowest at which the slots take no more than UNRELATED_SHARE at these positions."""
    totals = affinity.logsumexp(1)
    trials = SHARPNESS * torch.linspace(LEAST_COSINE, 2, 281, dtype=torch.float64)
    shares = SHARE * (totals - trials[:, None]).sigmoid().mean(1)
    return float(trials[(shares[:-1] > UNRELATED_SHARE).sum()])
