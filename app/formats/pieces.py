"""Pieces of marked-up text, and the choice of those to translate, for HTML and Markdown alike."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Literal, NamedTuple

import regex

from ..text.placeholders import placeholders
from ..text.segments import MarkKind

PieceKind = MarkKind | Literal["text", "edge"]

_SPACE = " \t\n\r\f\ufeff"
_LETTER = regex.compile(r"\p{L}")


class SourcePiece(NamedTuple):
    """A run of the source: text, a mark to be, or an edge, which no passage crosses."""

    kind: PieceKind
    start: int
    end: int
    name: str = ""  # of a tag
    seen: str = ""  # what a reader sees of a word or of text
    kept: bool = False  # whether it starts an element that is not to be translated


class Escapes(NamedTuple):
    """A format's ways to write a character other than as itself."""

    pattern: "regex.Pattern[str]"  # with one group, around it all
    decode: Callable[[str], str]

    def decoded(self, source: str) -> str:
        return self.pattern.sub(lambda found: self.decode(found[0]), source)

    def read(self, text: str, start: int, end: int) -> Iterator[SourcePiece]:
        """A run of text, of which each placeholder and the space at each end is a piece."""
        parts = self.pattern.split(text[start:end])
        units = [unit for at, part in enumerate(parts) for unit in ([part] if at % 2 else part)]
        signs = "".join(self.decode(unit)[:1] or "\ufffd" if unit[1:] else unit for unit in units)
        places = list(accumulate(map(len, units), initial=start))
        words = set(spans := list(placeholders(signs)))
        first, last = len(signs) - len(signs.lstrip(_SPACE)), len(signs.rstrip(_SPACE))
        cuts = [0, first, *(at for span in spans for at in span), max(first, last), len(signs)]
        for low, high in pairwise(cuts):
            if source := text[places[low] : places[high]]:
                kind: PieceKind = "word" if (low, high) in words else "text"
                yield SourcePiece(kind, places[low], places[high], seen=self.decoded(source))

    def spellings(self, text: str, run: Sequence[SourcePiece]) -> dict[str, str]:
        """The signs that the run's text always escapes, perhaps to hide them from a template."""
        parts = self.pattern.split(" ".join(text[p.start : p.end] for p in run if p.kind == "text"))
        bare, escaped = set("".join(parts[::2])), {self.decode(each): each for each in parts[1::2]}
        return {
            sign: escape
            for sign, escape in escaped.items()
            if len(sign) == 1 and sign > " " and not sign.isalnum() and sign not in bare
            if escape[0] != "&" or escape[-1] == ";"
        }


def has_prose(run: Sequence[SourcePiece]) -> bool:
    """Whether there is a letter outside its marks."""
    return any(piece.kind == "text" and _LETTER.search(piece.seen) for piece in run)


def closers(run: Sequence[SourcePiece]) -> dict[int, int]:
    """The index of each opening piece's closing one. The run is well nested."""
    found, opened = {}, []
    for at, piece in enumerate(run):
        if piece.kind == "open":
            opened.append(at)
        elif piece.kind == "close":
            found[opened.pop()] = at
    return found


def runs(row: Sequence[SourcePiece]) -> Iterator[list[SourcePiece]]:
    """Each run of prose between edges, or each of its links if only they have any, as in menus."""
    for is_edge, group in groupby(row, key=lambda piece: piece.kind == "edge"):
        run = [] if is_edge else list(group)
        links: list[list[SourcePiece]] = []
        between: list[SourcePiece] = []
        depth = 0
        for piece in run:
            is_link = piece.name in ("a", "label", "[") or "-" in piece.name
            if is_link and piece.kind == "open":
                links += [] if depth else [[]]
                depth += 1
            (links[-1] if depth else between).append(piece)
            depth -= is_link and piece.kind == "close"
        yield from [run] if has_prose(between) else filter(has_prose, links)


def core(run: Sequence[SourcePiece]) -> slice:
    """A run with prose, less what only stands at its ends: spaces, pictures, and tags around it."""
    closer = closers(run)
    idle = [p.kind not in ("open", "close") and not p.seen.strip(_SPACE) for p in run]
    first, last = 0, len(run) - 1
    while True:
        if idle[first]:
            first += 1
        elif idle[last]:
            last -= 1
        elif closer.get(first) == last:
            first, last = first + 1, last - 1
        else:
            return slice(first, last + 1)
