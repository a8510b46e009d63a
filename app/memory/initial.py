"""The memory that a checkpoint starts with: its first state, and its rates of learning."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import StartupError
from ..models.checkpoint import Checkpoint
from ..models.hub import MEMORY_FILES
from .rules import State, is_sound

_RATES = ("update_alpha", "surprise_momentum", "surprise_lr")


def learning_rates(config: Any) -> dict[str, float]:
    rates = {name: value for name in _RATES if (value := getattr(config, name, None)) is not None}
    for name, value in rates.items():
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise StartupError(f"{name} in config.json must be from 0 to 1, got {value!r}")
    return rates


def has_own_memory(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint was made to read a memory's vector."""
    return (
        hasattr(checkpoint.config, "memory_size") or (checkpoint.folder / MEMORY_FILES[0]).exists()
    )


def initial_state(checkpoint: Checkpoint) -> State:
    size = getattr(checkpoint.config, "memory_size", 512)
    if not isinstance(size, int) or size < 1:
        raise StartupError(f"memory_size in config.json must be 1 or more, got {size!r}")
    shape = (size, checkpoint.config.get_text_config().hidden_size)
    matrix, momentum = (_read(checkpoint.folder / name, shape) for name in MEMORY_FILES)
    if matrix is None:  # rows of zeros could never come to differ
        matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) / math.sqrt(
            shape[1]
        )
    return State(matrix, torch.zeros(shape) if momentum is None else momentum)


def _read(path: Path, shape: tuple[int, int]) -> Tensor | None:
    if not path.exists():
        return None
    try:
        value = torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        raise StartupError(f"{path} is not plain tensors; save it again with torch.save") from error
    if isinstance(value, dict) and len(value) == 1:
        (value,) = value.values()
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        raise StartupError(f"{path} must hold a dense tensor, or a state dict with just one")
    if value.shape != shape:
        raise StartupError(f"{path} is {list(value.shape)}, but the config calls for {list(shape)}")
    tensor = value.detach().float().contiguous()
    if not is_sound(State(tensor, tensor)):
        raise StartupError(f"{path} has numbers that are huge or not finite")
    return tensor
