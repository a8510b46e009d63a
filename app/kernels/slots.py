"""The read of an associative memory: slots whose keys are like the hidden state lend their tokens.

    weight(slot) = exp(SHARPNESS * cosine(key, hidden) - threshold)
    p(token)     = (1 - SHARE * total / (1 + total)) * p_model(token)
                   + SHARE * (the weights of that token's slots) / (1 + total)

The 1 stands for an empty slot, which takes nearly all the weight where no key is alike. A row's
result depends on its own hidden state alone, so beams, drafts and cached prefixes need no care.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..contracts import Slots

SHARPNESS, SHARE = 20.0, 0.3
# A token passes the model's likeliest only with this much of the weight, and else stays second.
# Vague reads would steer greedy search to the caller's commonest phrases, where it loops.
SURE, SECOND = 2 / 3, 0.99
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


def arrays_of(slots: Slots) -> tuple[NDArray[Any], ...]:
    return tuple(getattr(slots, name) for name in _Tensors._fields)


def as_keys(hidden: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Hidden states, standardized and of one length, as int8."""
    standard = (hidden.double() - mean) / deviation
    unit = torch.nn.functional.normalize(standard, dim=1)
    return unit.mul_(KEY_RMS * hidden.shape[1] ** 0.5).round_().clamp_(-127, 127).to(torch.int8)


def affinities(queries: Tensor, keys: Tensor) -> Tensor:
    """SHARPNESS times each cosine, float64 [queries, keys]."""
    products = queries.float() @ keys.float().T  # whole numbers, and so exact
    return products.double() * (SHARPNESS / (KEY_RMS**2 * keys.shape[1]))


def mix_in(slots: Slots, logits: Tensor, hidden: Tensor) -> None:
    """Raise the logits of the slots' tokens, in place. `logits` is float32 [rows, vocabulary]."""
    keys, tokens, ends, mean, deviation = _on_device(slots, logits.device)
    affinity = affinities(as_keys(hidden, mean, deviation), keys)
    # Differences of a running sum add in one order, which a GPU's scattered additions do not.
    running = affinity.sub_(slots.threshold).exp_().cumsum_(1).index_select(1, ends)
    weights = running.clone()
    weights[:, 1:] -= running[:, :-1]
    total, peak = running[:, -1:], logits.amax(1, keepdim=True)
    # From here on, probabilities are in units of the likeliest token's.
    mass = (-logits.log_softmax(1).amax(1, keepdim=True)).exp()
    own = (logits.index_select(1, tokens) - peak).double().exp_()
    mixed = own + weights.clamp_(min=0) * (mass * SHARE / (1 + (1 - SHARE) * total))
    may_lead = (own == 1) | (weights > SURE * (1 + total))
    mixed = torch.where(may_lead, mixed, mixed.minimum(own.clamp(min=SECOND)))
    # The other logits stay as they are, since the repetition penalty reads their signs.
    logits.index_copy_(1, tokens, mixed.log_().float() + peak)


def _on_device(slots: Slots, device: torch.device) -> _Tensors:
    if tensors := _resident.get(slots):
        return tensors
    tensors = _Tensors(*(torch.from_numpy(array).to(device) for array in arrays_of(slots)))
    if device.type == "cpu" or len(_resident) < MOST_RESIDENT:
        _resident[slots] = tensors
    return tensors
