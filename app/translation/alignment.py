"""Alignment: which words of a translation each tag goes around.

A word belongs to a tag if the model expects it from the tag's text alone, and no longer from the
sentence without that text. This needs only likelihoods, which every model has; cross-attention
was right less often, and a decoder has none.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate

import regex

from ..text.segments import LETTER, Mark, Span

_QUOTES = str.maketrans(dict.fromkeys("“”„«»‘’‚「」'", '"'))
_HOLE = "..."
# In nats. A word joins its tag's others if it gains more than the first. One word's gain is capped,
# or it would pull in all the words between itself and the rest.
_LEAST_GAIN, _MOST_GAIN = 2.5, 8.0
_SLIGHT = 0.01
_LEAST_SHARE = 0.65  # of the length that a tag's words should have, below which any gain will do

Gains = Sequence[float]  # for each unit of the output: above 0, it belongs to the tag


@dataclass(slots=True, eq=False)
class Tag:
    """A pair of marks, with where they stood in the model's text. A point or a break is one mark.

    An end that lies in another sentence is None, and holds the tag to that end of this one.
    """

    opening: Mark | None
    start: int
    end: int = 0
    closing: Mark | None = None
    children: list["Tag"] = field(default_factory=list)

    @property
    def is_single(self) -> bool:
        return self.opening is not None and self.opening.kind != "open"

    @property
    def runs_on(self) -> bool:
        return self.closing is None and not self.is_single


class Alignment:
    """One sentence's tags, on their way into its translation."""

    def __init__(
        self, source: str, tags: Sequence[Tag], names: Collection[str], output: str
    ) -> None:
        self._source, self._tags, self._names, self._output = source, tags, names, output
        self._unit = _unit_pattern(frozenset(names))
        self._source_units, self._units = (
            [Span(*found.span()) for found in self._unit.finditer(text)]
            for text in (source, output)
        )
        self._texts = [output[start:end] for start, end in self._units]
        self._spans = {tag: self._span(tag) for tag in _descendants(tags)}
        self._gains = {span: self._evident(span) for span in self._spans.values()}
        self._weighed: set[Span] = set()

    def probes(self) -> dict[Span, tuple[str, str]]:
        """For each span that only the model can place: its text alone, and the rest of the text."""
        text, breaks = self._source, set(map(self._spans.get, filter(_is_break, self._spans)))
        return {
            span: (text[span.start : span.end], text[: span.start] + _HOLE + text[span.end :])
            for span, gains in self._gains.items()
            if gains is None and span not in breaks
        }

    def weigh(self, span: Span, tokens: Sequence[Span], *logprobs: Sequence[float]) -> None:
        """Take the output's tokens, with their likelihoods after the text and after each probe."""
        self._weighed.add(span)
        gains, at = [0.0] * len(self._units), 0
        for (start, end), whole, alone, without in zip(tokens, *logprobs, strict=True):
            while at + 1 < len(gains) and self._units[at].end <= start:
                at += 1
            if end > start:
                gains[at] += (whole + alone) / 2 - without
        self._gains[span] = [
            min(max(gain, -_MOST_GAIN), _MOST_GAIN) - _LEAST_GAIN for gain in gains
        ]

    def placed(self) -> list[tuple[int, Mark]]:
        """Each mark with its offset in the output, in order."""
        marks = list(self._placed(self._tags, range(len(self._units))))
        offsets = accumulate((at for at, _ in marks), max)
        return [(at, mark) for at, (_, mark) in zip(offsets, marks, strict=True)]

    def _span(self, tag: Tag) -> Span:
        """The whole units that a tag touches. One that has none goes by its neighbour."""
        units, end = self._source_units, tag.end + self._leads(tag)
        own = [unit for unit in units if unit.start < end and tag.start < unit.end]
        own = own or [unit for unit in units if unit.start < tag.start][-1:] or units[:1]
        return Span(own[0].start, own[-1].end)

    def _leads(self, tag: Tag) -> bool:
        """Whether it is a point at the start of a word, which it then stays in front of."""
        around = self._source[max(tag.start - 1, 0) : tag.start + 1]
        is_point = tag.is_single and not _is_break(tag)
        return is_point and len(around) == 2 and around[0].isspace() and not around[1].isspace()

    def _evident(self, span: Span) -> Gains | None:
        """The gains, if a span has all the words, or none, or was copied as it is."""
        source, texts = self._source, self._texts
        own = self._unit.findall(text := source[span.start : span.end])
        if not _has_word(source[: span.start] + source[span.end :]):
            return [1.0] * len(texts)
        if not _has_word(text):
            return self._by_place(span)
        copies = [at for at in range(len(texts)) if texts[at : at + len(own)] == own]
        if len(copies) == 1 == source.count(text):
            return [1.0 if at - copies[0] in range(len(own)) else -1.0 for at in range(len(texts))]
        return None

    def _by_place(self, span: Span) -> Gains:
        """A guess, for line breaks and for a model that scores no prompts."""
        scale = len(self._output) / len(self._source)
        middle, reach = scale * (span.start + span.end) / 2, scale * (span.end - span.start) / 2
        return [(reach - abs((a + b) / 2 - middle)) / len(self._output) for a, b in self._units]

    def _gains_of(self, tag: Tag) -> Gains:
        """With what is certain: a stand-in is its own, and punctuation goes by the source's."""
        span = self._spans[tag]
        own = self._unit.findall(self._source[span.start : span.end].translate(_QUOTES))
        ends = {each for each in (own[0], own[-1]) if not _has_word(each)}
        ends |= {closing for opening, closing in ("()", "[]") if opening in own}
        gains = []
        near = self._by_place(span)
        for text, gain, tie in zip(self._texts, self._gains[span] or near, near, strict=True):
            if text in self._names:
                gain = _MOST_GAIN if text in own else -_MOST_GAIN
            elif not _has_word(text):
                gain = (1 if text.translate(_QUOTES) in ends else -1) * (
                    _SLIGHT if _has_word("".join(own)) else 1
                )
            gains.append(gain + tie * _SLIGHT / 2)
        return gains

    def _placed(self, tags: Sequence[Tag], room: range) -> Iterator[tuple[int, Mark]]:
        shares = self._shares(tags, room)
        for tag in sorted(tags, key=lambda tag: (*_order(tag, shares[tag]), self._leads(tag))):
            share = shares[tag]
            end = self._units[share.stop - 1].end if share.stop else 0
            if tag.opening:
                is_before = share or (self._leads(tag) and share.start in room)
                yield self._units[share.start].start if is_before else end, tag.opening
            yield from self._placed(tag.children, share)
            if tag.closing:
                yield end, tag.closing

    def _shares(self, tags: Sequence[Tag], room: range) -> dict[Tag, range]:
        """Each sibling's units. It takes its best one that is free, and then grows from there."""
        gains = {tag: self._gains_of(tag) for tag in tags}
        owners = self._seeds([t for t in tags if t.end > t.start and not t.is_single], room, gains)
        shares: dict[Tag, range] = {}
        for seed, tag in list(owners.items()):
            left = _reach(range(seed - 1, room.start - 1, -1), gains[tag], owners)
            right = _reach(range(seed + 1, room.stop), gains[tag], owners)
            shares[tag] = range(seed - left, seed + right + 1)
            while (at := self._lacked(tag, shares[tag], gains[tag], room, owners)) is not None:
                shares[tag] = range(min(at, shares[tag].start), max(at + 1, shares[tag].stop))
            owners |= dict.fromkeys(shares[tag], tag)
        for tag in (tag for tag in tags if tag not in shares):
            at = max(room, key=gains[tag].__getitem__, default=room.start - 1) + 1
            while _is_break(tag) and at < room.stop and self._clings(at):
                at += 1
            if owner := owners.get(at - 1):
                is_before = owner.runs_on or (self._leads(tag) and owner.opening)
                at = shares[owner].start if is_before else shares[owner].stop
            elif room and self._leads(tag):
                at -= 1
            at = room.start if tag.opening is None else room.stop if tag.runs_on else at
            shares[tag] = range(at, at)
        return shares

    def _lacked(
        self, tag: Tag, share: range, gains: Gains, room: range, owners: Mapping[int, Tag]
    ) -> int | None:
        """The next word for a share that is too short. A noun gains little after its adjective."""
        source, weighed = self._spans[tag], self._spans[tag] in self._weighed
        length = self._units[share[-1]].end - self._units[share[0]].start
        scale = len(self._output) / len(self._source)
        is_phrase = " " in self._source[source.start : source.end]
        if not (weighed and is_phrase) or length >= _LEAST_SHARE * scale * (
            source.end - source.start
        ):
            return None
        beside = [at for at in (share.start - 1, share.stop) if at in room and at not in owners]
        words = [at for at in beside if _has_word(self._texts[at]) and gains[at] > -_LEAST_GAIN]
        return max(words, key=gains.__getitem__, default=None)

    def _seeds(
        self, tags: Sequence[Tag], room: range, gains: Mapping[Tag, Gains]
    ) -> dict[int, Tag]:
        """A unit for each tag, for as long as there are any. The surest choose first."""
        choices = []
        for tag in tags:
            has_word = _has_word(self._source[tag.start : tag.end])
            held = room[:1] if tag.opening is None else room[-1:] if tag.runs_on else None
            choices += [
                ((not held, has_word != _has_word(self._texts[at]), -gains[tag][at]), at, tag)
                for at in held or room
            ]
        owners: dict[int, Tag] = {}
        for _, at, tag in sorted(choices, key=lambda choice: choice[0]):
            if at not in owners and tag not in owners.values():
                owners[at] = tag
        return owners

    def _clings(self, at: int) -> bool:
        """Whether a unit is punctuation that follows the one before it directly."""
        return self._units[at].start == self._units[at - 1].end and not _has_word(self._texts[at])


@lru_cache(256)
def _unit_pattern(names: frozenset[str]) -> "regex.Pattern[str]":
    """A stand-in, a word, or any other character, such as a letter of a script with no spaces."""
    name = rf"(?:{'|'.join(names) or '(?!)'})(?!\d)"
    word = rf"(?:(?!{name})(?:{LETTER}|[\d_]))++"
    return regex.compile(rf"{name}|{word}(?:[-'’.,]{word})*+|\S\p{{M}}*+")


def _reach(units: range, gains: Gains, owners: Mapping[int, Tag]) -> int:
    """How many of these units, from the first on, add most to a tag."""
    free = next((count for count, at in enumerate(units) if at in owners), len(units))
    sums = list(accumulate((gains[at] for at in units[:free]), initial=0.0))
    return sums.index(max(sums))


def _order(tag: Tag, share: range) -> tuple[bool, bool, int, int]:
    return tag.opening is not None, tag.runs_on, share.start, share.stop


def _descendants(tags: Sequence[Tag]) -> Iterator[Tag]:
    for tag in tags:
        yield tag
        yield from _descendants(tag.children)


def _is_break(tag: Tag) -> bool:
    return tag.opening is not None and tag.opening.kind == "break"


def _has_word(text: str) -> bool:
    return any(map(str.isalnum, text))
