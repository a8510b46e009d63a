"""What a translation keeps: placeholders, what the tokenizer lacks, and a glossary's terms."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from unicodedata import category

import regex

from ..text.placeholders import placeholders
from ..text.segments import LETTER, TRADEMARK, Mark, Segment, Span, divided, is_word
from ..text.tokenizer import Tokenizer
from .glossary import Glossary

# A word, or a sign with what modifies it. In scripts without spaces, each letter is such a sign.
# `m²`, `H₂O` and `Acme™` are words, but a longer word does not own its footnote's number.
_RUN = regex.compile(
    rf"(?:{LETTER}{{1,2}}+\p{{No}}++)++{LETTER}*+|{LETTER}++(?:\d*+[™℠®])?"
    r"|\S[\p{M}\p{Emoji_Modifier}\u200d\U000e0020-\U000e007f]*+"
)
_RESPELLED = regex.compile(r"[\p{No}\p{So}]")  # SentencePiece reads `²` as `2`, and `™` as `TM`
_EMOJI = regex.compile(r"\p{Emoji_Presentation}|.?\ufe0f")
_PLAINER = dict(zip("‘’‚“”„«»–—‐‑", '\'\'\'"""""----', strict=True))
_JOINER = regex.compile(r"[-/:.=,|@#+_]{1,3}")  # as in `%s:%d`
_ENDING = regex.compile(r"\d++|[a-z]{1,2}+(?!\w)")  # as in `%dms`
# A word with tags or points within it, in a view that has a control character for each.
_TAGGED = regex.compile(
    rf"(?<!\w)\w++\x01(?P<brand>{TRADEMARK.pattern})\x02"
    r"|(?<![^\s(\x01])\w++(?:\x01\w{1,4}+\x02\w*+|\x03\w++)++"
)
_NO_SIGNS = str.maketrans("\1\2\3", "   ")
_PROSE = regex.compile(r"\p{Ll}{3}|\p{Lo}")
_VIEWS = {"word": "\ufffc", "break": "\n"}


@dataclass(frozen=True, slots=True, eq=False)
class Kept(Mark):
    """A word that the model is not to translate. Its `source` is the items that it stands for."""

    term: str = ""  # the glossary's translation, which takes their place
    lacking: bool = False  # it is kept because the tokenizer cannot spell it


class Alphabet:
    """The characters that a tokenizer has."""

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int] = ()) -> None:
        unknown = tokenizer.pretrained.unk_token_id
        # GPT-2 calls its end token so, though it can spell anything.
        self.unknown: int | None = None if unknown in (*ends, *tokenizer.frame[0]) else unknown
        self._tokenizer, self._lacks = tokenizer, lru_cache(1 << 14)(self._is_lacking)
        # Quotation marks and dashes are prose, so the model reads their nearest that it has.
        self.substitutes = {ord(odd): plain for odd, plain in _PLAINER.items() if self._lacks(odd)}

    def lacking(self, text: str) -> Iterator[Span]:
        """Each word or sign that would be lost. Half a word would be of no use to the model."""
        if odd := {each for each in set(text) if each not in _PLAINER and self._lacks(each)}:
            for run in _RUN.finditer(text):
                if not odd.isdisjoint(run[0]) and self._lacks(run[0]):
                    yield Span(*run.span())

    def _is_lacking(self, text: str) -> bool:
        tokenizer = self._tokenizer
        if text.isspace() or category(text[0]) in ("Cc", "Cf"):
            return False
        if _EMOJI.match(text):  # even a model that can spell one often drops it
            return True
        ids = tokenizer.encode(text, add_special_tokens=False)
        return self.unknown in ids or bool(
            _RESPELLED.search(text) and tokenizer.decode(ids).strip() != text
        )


def protected(segment: Segment, alphabet: Alphabet, glossary: Glossary) -> Segment:
    """The segment with a `Kept` mark in the place of all that is to be kept."""
    segment = _with_formulas_kept(segment)
    views = [item if isinstance(item, str) else _VIEWS.get(item.kind, "") for item in segment]
    text, found = "".join(views), list(_found(segment, views, alphabet, glossary))
    if not found:
        return _merged(segment)
    spans: dict[int, tuple[int, str, bool]] = {}  # by start: the end, the term, whether lacking
    starts = accumulate(map(len, views), initial=0)
    marked = {at for at, item in zip(starts, segment, strict=False) if isinstance(item, Mark)}
    first = done = 0
    for (start, end), term, lacking in sorted(found, key=lambda each: (each[0][0], -each[0][1])):
        is_next = (
            start - done < 2 and not text[done:start].strip(" ") and not {done, start} & marked
        )
        if lacking and spans and spans[first][2] and is_next:
            spans[first], done = (end, "", True), end
        elif start >= done or (end > done and not term):
            first = max(start, done)
            spans[first], done = (end, term, lacking), end
    pieces = divided(segment, views, [(start, end) for start, (end, *_) in spans.items()])
    items = pieces[0]
    for (_, term, lacking), inner, gap in zip(
        spans.values(), pieces[1::2], pieces[2::2], strict=True
    ):
        # A term may run through tags. They go to one side of it, which keeps their order.
        marks = [item for item in inner if isinstance(item, Mark)]
        kept = Kept("word", [item for item in inner if isinstance(item, str)], "", term, lacking)
        items += [*marks, kept, *gap] if marks and marks[0].kind == "open" else [kept, *marks, *gap]
    return _merged(items)


def restored(items: Iterable[str | Mark], with_terms: bool = True) -> Segment:
    """The items with what each `Kept` mark stands for."""
    segment: Segment = []
    for item in items:
        if isinstance(item, Kept):
            segment += [item.term] if item.term and with_terms else item.source
        else:
            segment.append(item)
    return segment


def _with_formulas_kept(segment: Segment) -> Segment:
    """A tag can only be put around whole words, so `H<sub>2</sub>O` is kept with its own."""
    if len(segment) < 3:
        return segment
    signs = {"open": "\1", "close": "\2", "point": "\3"}
    views = [
        item.translate(_NO_SIGNS) if isinstance(item, str) else signs.get(item.kind, " ")
        for item in segment
    ]
    words = _TAGGED.finditer("".join(views))
    found = [it.span() for it in words if it["brand"] or not _PROSE.search(it[0])]
    pieces = enumerate(divided(segment, views, found))
    return [item for at, piece in pieces for item in ([Kept("word", piece)] if at % 2 else piece)]


def _found(
    segment: Segment, views: list[str], alphabet: Alphabet, glossary: Glossary
) -> Iterator[tuple[Span, str, bool]]:
    """Each span to keep, with its term and whether it is lacking. The first of equal ones wins."""
    starts = zip(accumulate(map(len, views), initial=0), segment, strict=False)
    texts = [(at, item) for at, item in starts if isinstance(item, str)]
    fixed = [Span(at + start, at + end) for at, text in texts for start, end in placeholders(text)]

    def is_within_fixed(place: int) -> bool:
        after = bisect_left(fixed, (place,))
        return after > 0 and place < fixed[after - 1].end

    for span, term in glossary.terms("".join(views)):
        if not any(map(is_within_fixed, span)):
            yield span, term, False
    yield from ((span, "", False) for span in fixed)
    for at, text in texts:
        for start, end in alphabet.lacking(text):
            if not is_within_fixed(at + end):
                yield Span(at + start, at + end), "", True


def _merged(segment: Segment) -> Segment:
    """Words that are written as one become one, so that the model cannot part them."""
    items: Segment = []

    def is_fixed(item: str | Mark) -> bool:
        return is_word(item) and not (isinstance(item, Kept) and item.term)

    def grow(more: Segment) -> None:
        if not isinstance(last := items[-1], Kept):
            last = items[-1] = Kept("word", [last])
        last.source.extend(restored(more))

    for at, item in enumerate(segment):
        if not (items and is_fixed(items[-1])):
            items.append(item)
        elif isinstance(item, Mark):
            grow([item]) if is_fixed(item) else items.append(item)
        elif _JOINER.fullmatch(item) and any(map(is_fixed, segment[at + 1 : at + 2])):
            grow([item])
        elif ending := _ENDING.match(item):
            grow([ending[0]])
            items += filter(None, [item[ending.end() :]])
        else:
            items.append(item)
    return items
