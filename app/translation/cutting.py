"""The cutting of a segment into its sentences, and the joining of their translations."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import regex

from ..errors import InvalidRequestError
from ..text.placeholders import unnumbered
from ..text.segments import Mark, Segment, Span, divided, plain, tidied, trimmed
from ..text.sentences import TokenCount, sentences_of_line, space_after
from .glossary import Glossary
from .kept import Alphabet, Kept, protected, restored
from .sentence import MOST_MARKS, Sentence

_SPACES = dict.fromkeys(map(ord, "\t\n\v\f\r\x85\u2028\u2029"), " ")
_BLANKS = _SPACES | dict.fromkeys(map(ord, "\u034f\u200b\u200c"), " ")  # mail is padded with these
_RUNS_ON = regex.compile(r"(?<=[\p{L}\d,] *)\n(?= *\p{Ll})")
_NAME_LETTERS = 3  # so few are no sign of another language
_LINE = regex.compile(r"[^\n]+")
_LONGER_NAME = 2  # tokens that a stand-in's name may gain among a whole chunk's


@dataclass(frozen=True, slots=True)
class Cut:
    """A segment's sentences, and what is copied before, between and after them."""

    gaps: Sequence[Segment]
    sentences: Sequence[Sentence]

    def joined(self, translations: Sequence[Segment]) -> Segment:
        items = [*self.gaps[0]]
        for number, (translation, gap) in enumerate(zip(translations, self.gaps[1:], strict=True)):
            is_tight = number + 1 < len(translations) and not plain(gap)
            items += [*translation, *gap, space_after(plain(translation)) * is_tight]
        return tidied(items)

    def spans(self) -> Iterator[Span]:
        """Where each sentence was, if the source of each mark is its own text."""

        def length(items: Segment) -> int:
            return sum(len(item if isinstance(item, str) else item.source) for item in items)

        at = 0
        for gap, sentence in zip(self.gaps, self.sentences, strict=False):
            start = at + length(gap)
            yield Span(start, at := start + length(restored(sentence.items, with_terms=False)))


@dataclass(slots=True)
class Cutter:
    """The cutter for one text's segments."""

    alphabet: Alphabet
    glossary: Glossary
    language: str
    count: TokenCount
    most: int | None  # tokens in a sentence; None leaves each segment whole
    term_room: float = math.inf  # characters that the glossary may still put into the text
    in_chunks: bool = False  # whether as many sentences as fit are taken for one
    met_unreadable: bool = False  # whether the tokenizer lacked most of the letters of one

    def cut(self, segment: Segment) -> Cut:
        items = protected(segment, self.alphabet, self.glossary)
        self.term_room -= sum(len(item.term) for item in items if isinstance(item, Kept))
        if self.term_room < 0:
            raise InvalidRequestError.about(
                "with the terms of {glossary} in it, {inputs} is over MAX_DOCUMENT_CHARACTERS"
            )
        lacking = restored(item for item in items if isinstance(item, Kept) and item.lacking)
        self.met_unreadable |= _letters(lacking) > max(_letters(items), _NAME_LETTERS)
        table = self.alphabet.substitutes | (_SPACES if self.most else {})
        views = list(map(_view, items))
        pieces = divided(items, views, self._spans("".join(views)))
        if self.in_chunks and self.most:
            pieces = self._chunked(pieces, self.most, pinned=any(unnumbered(segment)))
        gaps, sentences = [pieces[0]], []
        for inner, after in zip(pieces[1::2], pieces[2::2], strict=True):
            if any(map(_is_prose, inner)):
                inner = _with_own_tags(gaps[-1], inner, after)
                sentences.append(Sentence([_translated(item, table) for item in inner]))
                gaps.append(after)
            else:
                gaps[-1] += [*inner, *after]
        return Cut([restored(gap) for gap in gaps], sentences)

    def _spans(self, view: str) -> list[Span]:
        if self.most is None:
            return [trimmed(view, 0, len(view))] if view.strip() else []
        return [
            Span(line.start() + start, line.start() + end)
            for line in _LINE.finditer(_RUNS_ON.sub(" ", view))
            for start, end in sentences_of_line(line[0], self.language, self.count, self.most)
        ]

    def _chunked(self, pieces: Sequence[Segment], most: int, pinned: bool) -> list[Segment]:
        """Gaps and sentences in turn, with as many neighbours joined as the model can read.

        `pinned` leaves room for a chunk to run again with a name for each of its tags.
        """
        joined, tokens, marks = [pieces[0]], math.inf, 0
        for inner, after in zip(pieces[1::2], pieces[2::2], strict=True):
            gap = joined[-1]
            more_tokens, more_marks = self._size([*gap, *inner], pinned)
            tokens, marks = tokens + more_tokens, marks + more_marks
            if tokens <= most and marks <= MOST_MARKS and "\n" not in map(_view, gap):
                joined[-2:] = [tidied([*joined[-2], *gap, *inner]), after]
            else:
                joined += [inner, after]
                tokens, marks = self._size(inner, pinned)
        return joined

    def _size(self, items: Segment, pinned: bool) -> tuple[float, int]:
        """The most tokens that the model reads for these items within a chunk, and their marks."""
        marks = [item for item in items if isinstance(item, Mark)]
        if len(marks) > MOST_MARKS:
            return math.inf, len(marks)
        spelled = [_translated(item, self.alphabet.substitutes) for item in items]
        names = sum(pinned or mark.kind == "word" for mark in marks)
        return self.count(Sentence(spelled, pinned=pinned).text) + _LONGER_NAME * names, len(marks)


def _view(item: str | Mark) -> str:
    """What the search for sentences reads. An emoji is a space, so one at an end stays there."""
    if isinstance(item, str):
        return item.translate(_BLANKS)
    if isinstance(item, Kept) and item.lacking and not any(map(str.isalnum, plain(item.source))):
        return " "
    if isinstance(item, Kept) and item.term:
        return "X" + regex.sub(r"\W+", " ", item.term).strip()
    return "Xx" if item.kind == "word" else "\n" * (item.kind == "break")


def _is_prose(item: str | Mark) -> bool:
    if isinstance(item, str):
        return any(map(str.isalpha, item))
    return isinstance(item, Kept) and bool(item.term)


def _letters(items: Segment) -> int:
    return sum(sum(map(str.isalpha, item)) for item in items if isinstance(item, str))


def _translated(item: str | Mark, table: dict[int, str]) -> str | Mark:
    return item.translate(table) if isinstance(item, str) else item


def _with_own_tags(before: Segment, inner: Segment, after: Segment) -> Segment:
    """A sentence with the tags that start or end just at its edge, which leave the gaps."""
    depths = list(accumulate(map(_nesting, inner), initial=0))
    unopened, unclosed = -min(depths), depths[-1] - min(depths)
    first, last = len(before), 0
    while len(before) - first < unopened and first and _nesting(before[first - 1]) > 0:
        first -= 1
    while last < min(unclosed, len(after)) and _nesting(after[last]) < 0:
        last += 1
    whole = [*before[first:], *inner, *after[:last]]
    del before[first:], after[:last]
    return whole


def _nesting(item: str | Mark) -> int:
    return 0 if isinstance(item, str) else (item.kind == "open") - (item.kind == "close")
