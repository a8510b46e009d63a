"""A causal model with a memory for each caller, which it sees as one vector before the prompt."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..contracts import Lease, Outcome, Request, Row
from ..errors import ModelTooLargeError, StartupError
from ..memory.archive import is_sound
from ..memory.rules import State, VectorMemory
from ..models.checkpoint import MEMORY_FILES
from ..models.weights import open_weights
from .base import Backend
from .decoder import DecoderBackend
from .registry import own_backend

if TYPE_CHECKING:
    from ..models.checkpoint import Checkpoint
    from ..settings import Settings
    from .transformers import TransformersBackend

logger = logging.getLogger(__name__)

_RATES = ("update_alpha", "surprise_momentum", "surprise_lr")
EXPORTED_EPISODE_BYTES = 410


class MemoryBackend(Backend[Lease]):
    """The engine runs the wrapped model as it is. The service reads and writes around a job."""

    defaults = {  # noqa: RUF012
        "do_sample": True,
        "temperature": 0.7,
        "top_p": 0.95,
        "max_new_tokens": 20,
        "use_memory": True,
        "update_rule": "ema",
    }

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        config = checkpoint.config
        if config.is_encoder_decoder:
            raise StartupError("the memory backend needs a causal model; use BACKEND=seq2seq")
        initial, rates = _initial_state(checkpoint), _rates(config)
        self._model: Any = _causal_model(checkpoint, settings)
        self.limits, self.description = self._model.limits, self._model.description
        tokens = torch.arange(self.limits.vocabulary).split(4096)
        norms = torch.cat([self._model.embed(part.tolist()).norm(dim=1) for part in tokens])
        cap = settings.memory_max_norm * float(norms.mean())
        fingerprint = open_weights(checkpoint.folder).fingerprint()
        self.memory = VectorMemory(initial, self._model.embed, fingerprint, cap, **rates)
        episodes = settings.max_episodes * EXPORTED_EPISODE_BYTES
        self.payload_bytes = 2 * initial.matrix.nbytes + episodes

    def admit(self, request: Request, rows: Sequence[Row]) -> Lease | None:
        lease: Lease | None = self._model.admit(request, rows)
        return lease

    def run(self, leases: Sequence[Lease]) -> list[Outcome]:
        return list(self._model.run(leases))

    def cell_usage(self) -> tuple[int, int]:
        held, cached = self._model.cell_usage()
        return held, cached


def _causal_model(
    checkpoint: Checkpoint, settings: Settings
) -> DecoderBackend | TransformersBackend:
    if own_backend(checkpoint) == "decoder":
        try:
            return DecoderBackend(checkpoint, settings)
        except ModelTooLargeError:
            if settings.device not in ("auto", "cuda") or torch.cuda.device_count() < 2:
                raise
            logger.info("The model is too large for one GPU; transformers will spread it")
    from .transformers import TransformersBackend

    return TransformersBackend(checkpoint, settings)


def _rates(config: Any) -> dict[str, float]:
    rates = {name: value for name in _RATES if (value := getattr(config, name, None)) is not None}
    for name, value in rates.items():
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise StartupError(f"{name} in config.json must be from 0 to 1, got {value!r}")
    return rates


def _initial_state(checkpoint: Checkpoint) -> State:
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
