"""Segments: what a format gives to be translated, and what it gets back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

MarkKind = Literal[
    "open",  # with the `close` that matches it, a tag: it goes around the translation of its words
    "close",
    "word",  # has a word's place in the sentence, as inline code has
    "point",  # takes no room, as a footnote's number or an anchor; it stays by its neighbour
    "break",  # a line break or a tab, which ends a sentence unless that plainly runs on
]


@dataclass(frozen=True, slots=True, eq=False)
class Mark:
    """Something in a segment that is not prose. A translation has this very object, once."""

    kind: MarkKind
    source: Any = ""  # the format's own: markup as it was written, or an element of a tree
    text: str = ""  # of a `word`: what a reader sees


# A paragraph, a heading, a cell or a message. Its strings are plain text, with no escapes, and its
# tags are well nested. A translation nests them as they were, though siblings may change places.
Segment = list[str | Mark]


@dataclass(frozen=True, slots=True)
class Passage:
    """A segment with its place in a text, and the way to write its translation for that place."""

    start: int
    end: int
    segment: Segment
    write: Callable[[Segment], str]


def plain(segment: Segment) -> str:
    """What a reader sees of a segment."""
    return "".join(
        item if isinstance(item, str) else "\n" if item.kind == "break" else item.text
        for item in segment
    )


def tidied(items: Iterable[str | Mark]) -> Segment:
    """The segment of these items, in which no string is empty or follows another."""
    segment: Segment = []
    for is_text, group in groupby(filter(None, items), key=lambda item: isinstance(item, str)):
        segment += ["".join(map(str, group))] if is_text else group
    return segment
