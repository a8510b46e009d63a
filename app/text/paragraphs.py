"""A document's layout: where its paragraphs are, between the breaks and marks that stay as is."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import regex

# Indentation, then any quote marks, headings, bullets, check boxes and numbers of list items.
_MARKS = regex.compile(
    r"[\s\ufeff]*+(?:>\s*+|[•◦▪‣]\s*+|\d{1,3}、|"
    r"(?:\#{1,6}|[-*+–—·]|\[[ xX]\]|\(?(?:\d{1,3}(?:\.\d{1,3}){0,5}|[a-z]|[ivx]{2,5})[.)]"
    r"|\(?[A-Z]\))\s++){0,12}"
)
_LINE = regex.compile(r"[^\r\n\v\f\x85\u2028\u2029]*+(?:\r\n|.|$)", regex.DOTALL)
_FENCE = regex.compile(r"\s*(```|~~~)[^`~]*$")
_CELL = regex.compile(r"[^\t]+")
_MARKDOWN_CELL = regex.compile(r"[^|]+")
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
    """Each paragraph, heading, list item and table cell. Fenced code is in none of them."""
    for filled, group in groupby(_lines(text), key=lambda line: line.start < line.end):
        if filled:
            yield from _unwrapped(text, list(group))


def _lines(text: str) -> Iterator[_Line]:
    """The lines, of which those of fenced code are empty. A table's cell counts as a line."""
    fence = None
    for line in _LINE.finditer(text):
        first, end = line.span()
        blank, found = _Line(first, first, 0, ""), _FENCE.match(line[0])
        if fence or found:
            fence = None if found and found[1] == fence else fence or (found and found[1])
            yield blank
            continue
        marks = _MARKS.match(line[0])
        assert marks  # it can be empty
        start, end = trimmed(text, first + marks.end(), end)
        if text.startswith("|", start, end) or "\t" in text[start:end]:
            cells = _MARKDOWN_CELL if text[start] == "|" else _CELL
            for cell in cells.finditer(text, start, end):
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


class Unwrapped:
    """A text as a model should see it: a line break within a paragraph is a space.

    A summarizer that copies a wrapped sentence would otherwise run its words together.
    """

    def __init__(self, text: str) -> None:
        self._text, self._paragraphs = text, list(paragraphs(text))

    def read(self, span: Span) -> str:
        low = bisect_right(self._paragraphs, span.start, key=lambda each: each.end)
        high = bisect_left(self._paragraphs, span.end, key=lambda each: each.start)
        pieces, at = [], span.start
        for paragraph in self._paragraphs[low:high]:
            start, end = max(paragraph.start, span.start), min(paragraph.end, span.end)
            pieces += [self._text[at:start], _on_one_line(self._text[start:end])]
            at = end
        return "".join([*pieces, self._text[at : span.end]])


def _on_one_line(paragraph: str) -> str:
    """Part of a paragraph, with a space for each line break and the marks that follow it."""
    first, *others = paragraph.splitlines()
    return " ".join([first.rstrip(), *(line.lstrip("> \t").rstrip() for line in others)])
