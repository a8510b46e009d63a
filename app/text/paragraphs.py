"""A document's layout: where its paragraphs are, between the breaks and marks that stay as is."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import regex

from .markdown import line_kinds

# Indentation, then any quote marks, headings, bullets, check boxes and numbers of list items.
_MARKS = regex.compile(
    r"[\s\ufeff]*+(?:>\s*+|[•◦▪‣]\s*+|\d{1,3}、|"
    r"(?:\#{1,6}|[-*+–—·]|\[[ xX]\]|\(?(?:\d{1,3}(?:\.\d{1,3}){0,5}|[a-z]|[ivx]{2,5})[.)]"
    r"|\(?[A-Z]\))\s++){0,12}"
)
_LINE = regex.compile(r"([^\r\n\v\f\x85\u2028\u2029]*+)(?:\r\n|.|$)", regex.DOTALL)
_CLOSING_HASHES = regex.compile(r"\s#++\s*+$")
_CELL = regex.compile(r"[^\t]+")
_BARRED_CELL = regex.compile(r"(?:\\.|[^|])+")
_ENDS_SENTENCE = regex.compile(r"[\p{Sentence_Terminal}:…][\p{Pe}\p{Pf}\"']*$")
_SHORTEST_WRAPPED, _NARROWEST_PAGE = 30, 60  # characters in a line


class Span(NamedTuple):
    """A run of a text's characters."""

    start: int
    end: int


class _Line(NamedTuple):
    """A line's text, without the marks before it and the spaces after it."""

    start: int
    end: int
    width: int  # marks included
    marks: str  # without their spaces


def trimmed(text: str, start: int, end: int) -> Span:
    """The span without the spaces at its ends."""
    inner = text[start:end]
    end = start + len(inner.rstrip())
    return Span(min(start + len(inner) - len(inner.lstrip()), end), end)


def paragraphs(text: str) -> Iterator[Span]:
    """Each paragraph, heading, list item and table cell. Code is in none of them."""
    for filled, group in groupby(_lines(text), key=lambda line: line.start < line.end):
        if filled:
            yield from _unwrapped(text, list(group))


def _lines(text: str) -> Iterator[_Line]:
    """The lines, of which those that are copied are empty. A table's cell counts as a line."""
    lines = list(_LINE.finditer(text))
    for line, kind in zip(lines, line_kinds([line[1] for line in lines]), strict=True):
        first, end = line.span(1)
        blank = _Line(first, first, 0, "")
        if kind == "copied":
            yield blank
            continue
        marks = _MARKS.match(line[1])
        assert marks  # it can be empty
        if kind == "heading" and (closing := _CLOSING_HASHES.search(line[1], marks.end())):
            end = first + closing.start()
        start, end = trimmed(text, first + marks.end(), end)
        barred = (kind == "table row" and "|" in line[1]) or text.startswith("|", start, end)
        if barred or "\t" in text[start:end]:
            for cell in (_BARRED_CELL if barred else _CELL).finditer(text, start, end):
                yield from (blank, _Line(*trimmed(text, *cell.span()), 0, ""), blank)
        else:
            yield _Line(start, end, end - first, "".join(marks[0].split()))


def _unwrapped(text: str, lines: Sequence[_Line]) -> Iterator[Span]:
    """Join the lines that a page's width broke, and keep those that their writer did."""
    page, last = max(line.width for line in lines), lines[-1]
    runs_on = any(text[line.start].islower() for line in lines[1:])
    ends = _ENDS_SENTENCE.search(text, max(last.start, last.end - 3), last.end)
    is_prose = page >= _NARROWEST_PAGE and (ends or runs_on)
    start = lines[0].start
    for above, below in pairwise(lines):
        word = text[below.start : below.end].split(maxsplit=1)[0]
        ran_out = is_prose and above.width + 1 + len(word) > 0.9 * page
        wrapped = above.width >= _SHORTEST_WRAPPED and (ran_out or word[0].islower())
        if not wrapped or below.marks.strip(">") or "#" in above.marks:
            yield Span(start, above.end)
            start = below.start
    yield Span(start, last.end)


class Prose:
    """A text with its paragraphs."""

    def __init__(self, text: str) -> None:
        self.text, self.paragraphs = text, list(paragraphs(text))

    def read(self, span: Span) -> str:
        """A span as a model should see it: a line break within a paragraph is a space.

        A summarizer that copies a wrapped sentence would otherwise run its words together.
        """
        low = bisect_right(self.paragraphs, span.start, key=lambda each: each.end)
        high = bisect_left(self.paragraphs, span.end, key=lambda each: each.start)
        pieces, at = [], span.start
        for paragraph in self.paragraphs[low:high]:
            start, end = max(paragraph.start, span.start), min(paragraph.end, span.end)
            pieces += [self.text[at:start], _on_one_line(self.text[start:end])]
            at = end
        return "".join([*pieces, self.text[at : span.end]])


def _on_one_line(paragraph: str) -> str:
    """Part of a paragraph, with a space for each line break and the marks that follow it."""
    first, *others = paragraph.splitlines()
    return " ".join([first.rstrip(), *(line.lstrip("> \t").rstrip() for line in others)])
