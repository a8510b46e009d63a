"""The eyes of the families that have them: how a picture becomes tokens, and then vectors.

transformers' image processors resize and normalize, in their Pillow forms. Its whole processors are
of no use, since most need torchvision, and all must decode a picture to count its tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import transformers
from torch import Tensor

from ...errors import StartupError
from ...kernels.interface import Kernels
from ..adapters import Adapter
from ..checkpoint import Checkpoint
from ..sources import Weights

# From the image processor's result to [tokens, width]. It calls the function between its layers.
Tower = Callable[[Mapping[str, Any], Callable[[], None]], Tensor]


@dataclass(frozen=True, slots=True)
class Fit:
    """How a model reads a picture of some size."""

    text: str  # in place of the chat template's placeholder, with a token for each vector
    vectors: int
    options: Mapping[str, Any] = field(default_factory=dict)  # for the image processor
    columns: int = 0  # as a `PictureSpan`'s


class TowerWeights:
    """A tower's weights as floats, with what a LoRA adapter adds to them."""

    def __init__(self, weights: Weights, adapter: Adapter | None, renames: Mapping[str, str]):
        weights.rename((), renames)
        self._weights, self._adapter = weights, adapter and adapter.renamed(["model."], renames)

    def take(self, name: str, *shape: int) -> Tensor:
        if len(shape) != 2:
            return self._weights.take(name, *shape).float()
        matrix = self._weights.matrix(name, *shape).to_dense().float()
        update = self._adapter and self._adapter.take(name.removesuffix(".weight"), *shape)
        return matrix + update.up @ update.down if update else matrix


class Vision(ABC):
    """One checkpoint's way with pictures."""

    parts: ClassVar[tuple[str, ...]]  # the modules that hold the tower's weights
    renames: Mapping[str, str] = {}  # of those weights, as a `Family`'s
    image_processor: ClassVar[str]  # transformers' class
    grows: ClassVar[bool] = False  # its tokens follow a picture's size, up to many thousands

    def __init__(self, checkpoint: Checkpoint, spell: Callable[[int], str]) -> None:
        """`spell` gives the text of a token."""
        self.checkpoint, self.config, self.spell = checkpoint, checkpoint.config, spell
        self.token: int = self.config.image_token_id  # that stands for a vector

    @classmethod
    def longest_span(cls, checkpoint: Checkpoint) -> int:
        """The most vectors that attend to each other both ways, if any do."""
        return 0

    @property
    def placeholder(self) -> str:
        """What stands for a picture in the chat template's text, until a `Fit` replaces it."""
        return self.spell(self.token)

    @property
    def markup(self) -> str:
        """All that the chat template writes for a picture."""
        return self.placeholder

    @cached_property
    def processor(self) -> Any:
        if (kind := getattr(transformers, self.image_processor, None)) is None:
            raise StartupError(
                f"transformers {transformers.__version__} has no {self.image_processor}; upgrade it"
            )
        try:
            return kind.from_pretrained(self.checkpoint.folder)
        except (OSError, ValueError) as error:
            raise StartupError(
                f"{self.checkpoint.name} has no usable preprocessor_config.json"
            ) from error

    @abstractmethod
    def fit(self, height: int, width: int, most: int) -> Fit:
        """Choose the model's usual size for a picture, or a smaller one with at most these vectors.

        Where the model has none so small, it is the smallest.
        """

    @abstractmethod
    def load(self, weights: TowerWeights, kernels: Kernels) -> Tower: ...


def within(names: Iterable[str], parts: Sequence[str]) -> list[str]:
    """Those names of weights or layers that belong to any of these modules."""
    return [name for name in names if name.removeprefix("model.").partition(".")[0] in parts]
