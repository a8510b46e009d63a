"""A document's sentences, and its chunks, each of a size that a model can read."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import regex
import sentencex

from .codes import two_letters
from .paragraphs import LINE_BREAK, Prose
from .segments import Span, trimmed

TokenCount = Callable[[str], int]
SpanSize = Callable[[Span], int]  # in tokens

# sentencex takes quadratic time on Chinese, so it reads this many characters at once.
_WINDOW = 2000
_CHARACTERS_A_TOKEN = 8  # no more text than this is tried for one part
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\u3000-\u303f\uff00-\uffef]")
_UNQUOTED = str.maketrans(dict.fromkeys('"“”„«»「」', "_"))
_NOT_PROSE = regex.compile(r"\P{L}*|<?(?:https?://|www\.)\S+")
# sentencex takes these for ends: an Arabic title, which has one letter, and the dot in "3.X".
_NO_END = regex.compile(r"(?<=(?<![\p{L}\p{M}])\p{Arabic}\.\s*)|(?<=\.)[A-Za-z\d]")
# Where a sentence that is too long may be cut, the best first.
_CUTS = (
    regex.compile(r"[;:.!?؛؟](?=\s)|[；：。！？]|\s[–—-](?=\s)"),
    regex.compile(r"[,،](?=\s)|[，、]"),
    regex.compile(r"\S(?=\s)"),
    regex.compile(r"\X"),
)


def sentences(prose: Prose, language: str, count: TokenCount, most: int) -> Iterator[Span]:
    """Each sentence that has words. One of over `most` tokens comes as several clauses."""
    for paragraph in prose.paragraphs:
        line = LINE_BREAK.sub(lambda found: " " * len(found[0]), prose.text[slice(*paragraph)])
        for start, end in sentences_of_line(line, language, count, most):
            yield Span(paragraph.start + start, paragraph.start + end)


def sentences_of_line(line: str, language: str, count: TokenCount, most: int) -> Iterator[Span]:
    for start, end in pairwise(boundaries(line, two_letters(language))):
        for clause in _clauses(line, trimmed(line, start, end), count, most):
            if not _NOT_PROSE.fullmatch(line, *clause):
                yield clause


def space_after(sentence: str) -> str:
    """What goes before the next sentence. Chinese has nothing, where English needs a space."""
    return "" if not sentence or _UNSPACED.match(sentence[-1]) else " "


def chunks(spans: Iterable[Span], size: SpanSize, most: int) -> Iterator[Span]:
    """Runs of as many of these sentences as fit, with whatever lies between them."""
    listed, first = list(spans), 0
    ends = [span.end for span in listed]
    while first < len(listed):
        start = listed[first].start
        near = ends[first : bisect_right(ends, start + _CHARACTERS_A_TOKEN * most)]
        first += max(1, _how_many_fit(start, near, size, most))
        yield Span(start, ends[first - 1])


def boundaries(line: str, language: str) -> list[int]:
    """Where each sentence starts, and then where the last one ends."""
    starts, at = [0], 0
    while at < len(line):
        found = [at + start for start in _starts(line[at : at + _WINDOW], language)]
        starts += [start for start in found if not _NO_END.match(line, start)]
        # The window may have cut its last sentence, which is therefore read again.
        at = found[-1] if found and at + _WINDOW < len(line) else at + _WINDOW
    return [*starts, len(line)]


def _starts(window: str, language: str) -> list[int]:
    """sentencex keeps a quotation whole, and a translator would drop most of a long one."""

    def found_in(text: str) -> list[int]:
        return [each["start_index"] for each in sentencex.get_sentence_boundaries(language, text)]

    starts = set(found_in(window))
    if (unquoted := window.translate(_UNQUOTED)) != window:
        starts.update(s for s in found_in(unquoted) if "_" not in unquoted[max(s - 2, 0) : s + 1])
    return sorted(starts - {0})


def _clauses(text: str, sentence: Span, count: TokenCount, most: int) -> Iterator[Span]:
    def size(span: Span) -> int:
        return count(text[slice(*span)])

    start, end = sentence
    while start < end:
        reach = min(end, start + _CHARACTERS_A_TOKEN * most)
        is_short = end - start < most and text[start:end].isascii()  # a token has a letter at least
        if is_short or (reach == end and size(Span(start, end)) <= most):
            yield Span(start, end)
            return
        # A copy, since `\X` looks back over all the flags before it to pair their letters.
        cut, window = start + 1, text[start:reach]
        for pattern in _CUTS:
            ends = [start + found.end() for found in pattern.finditer(window)]
            if fitting := _how_many_fit(start, ends, size, most):
                cut = ends[fitting - 1]
                break
        yield trimmed(text, start, cut)
        start = cut
        while start < end and text[start].isspace():
            start += 1


def _how_many_fit(start: int, ends: Sequence[int], size: SpanSize, most: int) -> int:
    return bisect_left(ends, True, key=lambda end: size(Span(start, end)) > most)
