"""Rotary position tables, for every RoPE scaling that the decoder families use."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import UnsupportedModelError

SCALINGS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope")


def _parameters(config: Any) -> dict[str, Any]:
    # transformers 5 gathers these under one key.
    return getattr(config, "rope_parameters", None) or {
        "rope_theta": config.rope_theta,
        "partial_rotary_factor": getattr(config, "partial_rotary_factor", 1.0),
        **(getattr(config, "rope_scaling", None) or {}),
    }


def rope_scaling(config: Any) -> str:
    parameters = _parameters(config)
    scaling: str = parameters.get("rope_type") or parameters.get("type") or "default"
    if scaling not in SCALINGS:
        raise UnsupportedModelError(f"the RoPE scaling {scaling!r} is not implemented")
    return scaling


def rotary_table(config: Any, head_size: int, context: int) -> Tensor:
    """[context, 2, half]. Scalings that vary with length are fixed at those for `context`."""
    if (scaling := rope_scaling(config)) == "default":
        parameters = _parameters(config)
        size = int(head_size * (parameters.get("partial_rotary_factor") or 1.0))
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
        gain = 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[scaling](config, "cpu", seq_len=context)
    angles = torch.outer(torch.arange(context).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1) * gain
