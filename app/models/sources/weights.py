"""Strict, lazy access to a checkpoint's tensors: each is read when taken, and all must be taken."""

import hashlib
import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatch

from torch import Tensor

from ...errors import StartupError
from ...kernels.interface import Matrix

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 5
# By name: a tensor's shape, and how to read it.
Readers = Mapping[str, tuple[Sequence[int], Callable[[], Tensor]]]
# Heads that training adds beside the language model's. They play no part in generating.
_OTHER_HEADS = ("v_head.*", "value_head.*", "score.*", "classification_head.*", "qa_outputs.*")


class Weights:
    """A checkpoint's tensors by name, less the leading "model." that only some checkpoints have."""

    def __init__(self, readers: Readers) -> None:
        self._readers = {name.removeprefix("model."): read for name, (_, read) in readers.items()}
        self.count = sum(math.prod(shape) for shape, _ in readers.values())
        self._unused = set(self._readers)
        self._taken, self._logged_at = 0, time.monotonic()

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise StartupError(
                f"the checkpoint lacks the weight {name}, which its config calls for"
            )
        self._log_progress()
        tensor = self._readers[name]()
        self._taken += tensor.numel() if name in self._unused else 0
        self._unused.discard(name)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise StartupError(
                f"the weight {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but the config calls for floats {list(shape)}"
            )
        return tensor

    def _log_progress(self) -> None:
        if time.monotonic() - self._logged_at >= PROGRESS_SECONDS:
            self._logged_at, share = time.monotonic(), 100 * self._taken // self.count
            logger.info("Loaded %d%% of %.1f billion weights", share, self.count / 1e9)

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        """Take a linear layer's weight. A quantized source overrides this to keep its own form."""
        return self.take(name, outputs, inputs)

    def first(self, *names: str) -> str:
        """The first of these names, of tied copies, that is stored."""
        return next((name for name in names if name in self), names[0])

    def fingerprint(self) -> str:
        """A hash of the start of each tensor, which is the same however the model is saved."""
        digest = hashlib.sha256()
        for name in sorted(self._readers):
            if not name.endswith(("lm_head.weight", "inv_freq")):  # saved by some tools only
                digest.update(self._readers[name]().flatten()[:256].bfloat16().float().numpy().data)
        return digest.hexdigest()[:32]

    def finish(self, *leftovers: str) -> None:
        """Refuse weights that nothing took, except those that match a pattern in `leftovers`."""
        unexpected = sorted(
            name
            for name in self._unused
            if not any(fnmatch(name, known) for known in (*leftovers, *_OTHER_HEADS))
        )
        if unexpected:
            raise StartupError(
                f"the checkpoint has {len(unexpected)} weights that its config does not explain: "
                + ", ".join(unexpected[:5])
            )
