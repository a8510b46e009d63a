"""The read of an associative memory: slots whose keys are like the hidden state lend their tokens.

    weight(slot) = exp(SHARPNESS * cosine(key, hidden) - threshold)
    p(token)     = (1 - SHARE * total / (1 + total)) * p_model(token)
                   + SHARE * (the weights of that token's slots) / (1 + total)

The 1 stands for an empty slot, which takes nearly all the weight where no key is alike. A row's
result depends on its own hidden state alone, so beams, drafts and cached prefixes need no care.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ..contracts import Slots
from ..kernels.ranking import Ranking

SHARPNESS, SHARE = 20.0, 0.3
KEY_RMS = 24  # of a key's int8 entries, which leaves room for five times that
# On a GPU, so many jobs' slots stay there. Further jobs send theirs at each step.
MOST_RESIDENT = 16


class _Tensors(NamedTuple):
    """The arrays of `Slots`, on a device."""

    keys: Tensor
    tokens: Tensor
    ends: Tensor
    mean: Tensor
    deviation: Tensor


_resident: WeakKeyDictionary[Slots, _Tensors] = WeakKeyDictionary()


def as_keys(hidden: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Hidden states, standardized and of one length, as int8. Their products are exact."""
    standard = (hidden.double() - mean) / deviation
    unit = torch.nn.functional.normalize(standard, dim=1)
    return unit.mul_(KEY_RMS * hidden.shape[1] ** 0.5).round_().clamp_(-127, 127).to(torch.int8)


def affinities(queries: Tensor, keys: Tensor, ranking: Ranking) -> Tensor:
    """SHARPNESS times each cosine, float64 [queries, keys]."""
    return ranking.products(queries, keys).double() * (SHARPNESS / (KEY_RMS**2 * keys.shape[1]))


def mix_in(slots: Slots, logits: Tensor, hidden: Tensor, ranking: Ranking) -> None:
    """Raise the logits of the slots' tokens, in place. `logits` is float32 [rows, vocabulary]."""
    keys, tokens, ends, mean, deviation = _on_device(slots, logits.device)
    affinity = affinities(as_keys(hidden, mean, deviation), keys, ranking)
    # Differences of a running sum add in one order, which a GPU's scattered additions do not.
    running = affinity.sub_(slots.threshold).exp_().cumsum_(1).index_select(1, ends)
    weights = running.clone()
    weights[:, 1:] -= running[:, :-1]
    gains = weights.clamp_(min=0) * (SHARE / (1 + (1 - SHARE) * running[:, -1:]))
    # The other logits stay as they are, since the repetition penalty reads their signs.
    log_total = ranking.peaks(logits) - ranking.peaks(ranking.normalized(logits.clone()))
    probabilities = (logits.index_select(1, tokens) - log_total).double().exp_()
    logits.index_copy_(1, tokens, gains.add_(probabilities).log_().float() + log_total)


def _on_device(slots: Slots, device: torch.device) -> _Tensors:
    if tensors := _resident.get(slots):
        return tensors
    arrays: list[np.ndarray] = [getattr(slots, name) for name in _Tensors._fields]
    tensors = _Tensors(*(torch.from_numpy(array).to(device) for array in arrays))
    if device.type == "cpu" or len(_resident) < MOST_RESIDENT:
        _resident[slots] = tensors
    return tensors
