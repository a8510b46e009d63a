"""Sources of weights: one module for each kind of file, each of which yields `Weights`.

Access to a checkpoint's tensors is strict and lazy: each is read when taken, and all must be taken.
"""

import hashlib
import logging
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatch

from torch import Tensor

from ...errors import StartupError
from ...kernels.low_bit import Layout
from ...kernels.matrices import Matrix, Table

logger = logging.getLogger(__name__)

PROGRESS_SECONDS = 5
# By name: a tensor's shape, and how to read it.
Readers = Mapping[str, tuple[Sequence[int], Callable[[], Tensor]]]
# Heads that training adds beside the language model's. They play no part in generating.
_OTHER_HEADS = ("v_head.*", "value_head.*", "score.*", "classification_head.*", "qa_outputs.*")


__all__ = ["Weights"]


def renamed(name: str, prefixes: Iterable[str], renames: Mapping[str, str]) -> str:
    """A name without those prefixes that it starts with, and with these patterns replaced."""
    for prefix in prefixes:
        name = name.removeprefix(prefix)
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def unexplained(names: Iterable[str], leftovers: Iterable[str]) -> list[str]:
    """The names that match no pattern in `leftovers`, and are not of a head for training."""
    known = (*leftovers, *_OTHER_HEADS)
    return sorted(name for name in names if not any(fnmatch(name, each) for each in known))


class Weights:
    """A checkpoint's tensors by name, less the leading "model." that only some checkpoints have."""

    quantized = False  # its matrices are stored in fewer than 16 bits

    def __init__(self, readers: Readers) -> None:
        self._readers = readers
        self._stored_count = sum(math.prod(shape) for shape, _ in readers.values())
        self._taken, self._logged_at = 0, time.monotonic()
        self.rename(["model."], {})

    def rename(self, prefixes: Sequence[str], renames: Mapping[str, str]) -> None:
        """Give every tensor the name that a family knows it by. Nothing may be taken yet."""
        self._readers = {renamed(n, prefixes, renames): each for n, each in self._readers.items()}
        self._unused = set(self._readers)

    def transpose(self, name: str) -> None:
        """Swap the last two dimensions of a tensor, whenever it is read."""
        (*others, rows, columns), read = self._readers[name]
        self._readers = {**self._readers, name: ([*others, columns, rows], lambda: read().mT)}

    def contents(self, name: str) -> tuple[Layout | None, int]:
        """The layout in which `matrix` will give a stored tensor's weights, and how many it has."""
        return None, math.prod(self.shape(name))

    @property
    def count(self) -> int:
        return self.counts().total()

    def counts(self, leftovers: Iterable[str] = ()) -> Counter[Layout | None]:
        """How many weights there are in each layout, without those that will go unused."""
        counts = Counter[Layout | None]()
        for layout, count in map(self.contents, unexplained(self._readers, leftovers)):
            counts[layout] += count
        return counts

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def shape(self, name: str) -> list[int]:
        if name not in self._readers:
            raise StartupError(
                f"the checkpoint lacks the weight {name}, which its config calls for"
            )
        return list(self._readers[name][0])

    def claim(self, name: str, *shape: int) -> None:
        """Count a tensor as taken, if it has this shape."""
        if (stored := self.shape(name)) != list(shape):
            raise StartupError(
                f"the weight {name} is of shape {stored}, but the config calls for {list(shape)}"
            )
        self._log_progress()
        self._taken += math.prod(shape) if name in self._unused else 0
        self._unused.discard(name)

    def peek(self, name: str) -> Tensor:
        return self._readers[name][1]()

    def take(self, name: str, *shape: int) -> Tensor:
        self.claim(name, *shape)
        if not (tensor := self.peek(name)).is_floating_point():
            raise StartupError(
                f"the weight {name} is {tensor.dtype}, but the config calls for floats"
            )
        return tensor

    def _log_progress(self) -> None:
        if time.monotonic() - self._logged_at >= PROGRESS_SECONDS:
            self._logged_at, share = time.monotonic(), 100 * self._taken // self._stored_count
            logger.info("Loaded %d%% of the weights", share)

    def matrix(self, name: str, *shape: int) -> Matrix:
        """Take a linear layer's weight, or those of several experts one below the other.

        A quantized source overrides this to keep its own form.
        """
        return self.take(name, *shape).flatten(0, -2)

    def is_packed(self, name: str) -> bool:
        """Whether `matrix` puts this weight together from other tensors."""
        return False

    def table(self, name: str, rows: int, width: int) -> Table:
        """Take an embedding's weight. A quantized source may keep this in its own form too."""
        return self.take(name, rows, width)

    def first(self, *names: str) -> str:
        """The first of these names, of tied copies, that is stored."""
        return next((name for name in names if name in self), names[0])

    def fingerprint(self) -> str:
        """A hash of the start of each tensor, which is the same however the model is saved."""
        digest = hashlib.sha256()
        for name in sorted(self._readers):
            if not name.endswith(("lm_head.weight", "inv_freq")):  # saved by some tools only
                digest.update(self.peek(name).flatten()[:256].bfloat16().float().numpy().data)
        return digest.hexdigest()[:32]

    def finish(self, *leftovers: str) -> None:
        """Refuse weights that nothing took, except those that match a pattern in `leftovers`."""
        if unexpected := unexplained(self._unused, leftovers):
            raise StartupError(
                f"the checkpoint has {len(unexpected)} weights that its config does not explain: "
                + ", ".join(unexpected[:5])
            )
