"""The typed parts that a reply is made of, and the stages of the pipeline that makes them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Literal, NamedTuple

PartKind = Literal[
    "text",
    "marker",  # a special token as it is written, such as `<|im_end|>`
    "reasoning",
    "calls",  # tool calls as the model writes them, on their way to becoming the next two
    "call",  # a tool's name, which starts a call
    "arguments",  # more of that call's JSON
]


class Part(NamedTuple):
    """A run of output of one kind."""

    kind: PartKind
    text: str


def fold(parts: Iterable[Part], *kinds: PartKind) -> str:
    """Join the parts of these kinds."""
    return "".join([part.text for part in parts if part.kind in kinds])


class Stage(ABC):
    """One step of the output pipeline. It sees every part, markers too, and may hold some back."""

    @property
    def holding(self) -> bool:
        """Whether `finish` would return anything."""
        return False

    @abstractmethod
    def feed(self, part: Part) -> list[Part]:
        """Take the next part, and return those that are now certain."""

    def finish(self) -> list[Part]:
        """Return what was held back, since the sequence has ended."""
        return []


class TextFilter(Stage):
    """A stage that rewrites text, and lets other parts pass."""

    @abstractmethod
    def filter(self, new: str) -> str: ...

    def feed(self, part: Part) -> list[Part]:
        return [Part("text", self.filter(part.text)) if part.kind == "text" else part]
