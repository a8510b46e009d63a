"""Segments: what a format gives to be translated, and what it gets back."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any, Literal, NamedTuple

# A pattern for a letter of a script that has spaces between its words.
LETTER = r"(?:(?![\p{Han}\p{Hiragana}\p{Katakana}ー\p{Line_Break=Complex_Context}])[\p{L}\p{M}])"
TRADEMARK = re.compile("[™℠®]|TM")  # as a superscript, it is a part of its name
WRAP = "\u2000"  # a space that fills the place of a line's wrap, so that offsets stay true
ESCAPE = "\u2061"  # likewise, an invisible sign for the backslash before a quotation mark

MarkKind = Literal[
    "open",  # with the `close` that matches it, a tag: it goes around the translation of its words
    "close",
    "word",  # has a word's place in the sentence, as inline code has
    "point",  # takes no room, as a footnote's number or an anchor; it stays by its neighbour
    "break",  # a line break or a tab, which ends a sentence unless that plainly runs on
]


class Span(NamedTuple):
    """A run of a text's characters."""

    start: int
    end: int


def trimmed(text: str, start: int, end: int) -> Span:
    """The span without the spaces at its ends."""
    inner = text[start:end]
    end = start + len(inner.rstrip())
    return Span(min(start + len(inner) - len(inner.lstrip()), end), end)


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
        run = list(group)
        segment += ["".join(map(str, run))] if is_text else run
    return segment


def is_word(item: str | Mark) -> bool:
    return isinstance(item, Mark) and item.kind == "word"


def divided(
    segment: Segment, views: Sequence[str], spans: Iterable[tuple[int, int]]
) -> list[Segment]:
    """The items before the first span, in it, before the next, and so on to the end.

    The spans are of the joined `views`, one for each item. A mark whose view is empty, and that
    stands at a span's edge, is outside it.
    """
    edges = [edge for span in spans for edge in span]
    pieces: list[Segment] = [[] for _ in range(len(edges) + 1)]
    at = 0
    for item, view in zip(segment, views, strict=True):
        place = bisect_right(edges, at)
        if isinstance(item, Mark):
            pieces[place - (not view and place % 2 == 1 and edges[place - 1] == at)].append(item)
        else:
            cuts = [edge - at for edge in edges[place : bisect_left(edges, at + len(item))]]
            for number, (start, end) in enumerate(pairwise([0, *cuts, len(item)]), place):
                pieces[number] += filter(None, [item[start:end]])
        at += len(view)
    return pieces
