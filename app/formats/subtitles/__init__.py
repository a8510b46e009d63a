"""SRT and WebVTT subtitles, as formats: whole sentences out of the cues, and back into them."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, filterfalse, groupby, pairwise, zip_longest

import regex

from ...text.segments import Mark, Passage, Segment, plain, tidied
from ..files import Language, line_end
from .cues import Cue, srt_cues, vtt_cues
from .turns import SRT, VTT, Syntax, Turn, turns_of

LINE_WIDTH = 42  # characters, as broadcasters allow
MOST_JOINED, LONGEST_PAUSE = 4, 1.0  # cues that one sentence runs over, and seconds between two

_CLOCK = regex.compile(r"<\d")  # the time at which a karaoke's word is sung
_LANGUAGE = regex.compile(r"\A\s*+(?:.*\S.*\n)+?Language: *\K[\w-]+")
_ENDED = regex.compile(r"\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"']*$")
_RUNS_ON = regex.compile(r"[\p{L}\d,]$")
_PAUSES = ",.;:?!…،؟、。，！？"


def srt_passages(text: str) -> list[Passage]:
    """Each speaker's turn, or the sentence that runs over several cues."""
    return _passages(text, srt_cues(text), SRT)


def vtt_passages(text: str) -> list[Passage]:
    """Likewise, of WebVTT."""
    return _passages(text, vtt_cues(text), VTT)


def vtt_bytes(text: str, language: Language) -> bytes:
    """The file, with the new language if its header states one."""
    return _LANGUAGE.sub(language.tag, text).encode()


def _passages(text: str, cues: Iterable[Cue], syntax: Syntax) -> list[Passage]:
    turns, newline = [turn for cue in cues for turn in turns_of(text, cue, syntax)], line_end(text)
    return [_passage(text, group, syntax, newline) for group in _sentences(turns)]


def _sentences(turns: Sequence[Turn]) -> Iterator[Sequence[Turn]]:
    """The turns in groups: one alone, or the few over which a sentence plainly runs."""

    def runs_on(one: Turn, other: Turn) -> bool:
        return (
            all(each.alone and each.segment == [plain(each.segment)] for each in (one, other))
            and _RUNS_ON.search(plain(one.segment)) is not None
            and plain(other.segment)[0].islower()
            and not other.introduced
            and 0 <= round(other.times[0] - one.times[1], 3) <= LONGEST_PAUSE
        )

    starts = [place for place, pair in enumerate(pairwise(turns), 1) if not runs_on(*pair)]
    for start, end in pairwise([0, *starts, len(turns)] if turns else []):
        if end - start <= MOST_JOINED and _ENDED.search(plain(turns[end - 1].segment)):
            yield turns[start:end]
        else:
            yield from ([turn] for turn in turns[start:end])


def _passage(text: str, turns: Sequence[Turn], syntax: Syntax, newline: str) -> Passage:
    items = [item for turn in turns for item in (" ", *turn.segment)][1:]
    segment = tidied(filterfalse(_is_clock, items))
    between = [text[one.end : other.start] for one, other in pairwise(turns)]
    widths = [len(plain(turn.segment)) for turn in turns]

    def wrapped(share: str, turn: Turn, width: int) -> str:
        outgrown = turn.alone and width <= LINE_WIDTH < len(syntax.tag.sub("", share))
        return newline.join(_shares(share, [1] * max(turn.lines, 1 + outgrown), syntax))

    def write(translation: Segment) -> str:
        written = "".join(
            syntax.write(regex.sub(r"[\r\n]+", " ", item)) if isinstance(item, str) else item.source
            for item in translation
        ).strip()
        shares = _shares(_timed(written, items, syntax), widths, syntax)
        shares += shares[-1:] * (len(turns) - len(shares))  # too few words: the last stay on screen
        cues = map(wrapped, shares, turns, widths)
        return "".join(cue + gap for cue, gap in zip(cues, [*between, ""], strict=True))

    return Passage(turns[0].start, turns[-1].end, segment, write)


def _is_clock(item: str | Mark) -> bool:
    return isinstance(item, Mark) and _CLOCK.match(item.source) is not None


def _timed(written: str, source: Segment, syntax: Syntax) -> str:
    """A translation with its source's clocks, which divide the text's time and follow no word."""
    runs = [list(run) for _, run in groupby(source, _is_clock)]  # text first, then in turns
    clocks = ["".join(it.source for it in run if isinstance(it, Mark)) for run in runs[1::2]]
    shares = _shares(written, [len(plain(run)) + 1 for run in runs[::2]], syntax)
    pieces, done = [], 0
    for share, clock in zip_longest(shares, clocks, fillvalue=""):
        end = written.index(share, done) + len(share)
        pieces += [written[done:end], clock]
        done = end
    return "".join(pieces)


def _shares(written: str, weights: Sequence[int], syntax: Syntax) -> list[str]:
    """A text cut in about these proportions, by choice after punctuation. No share is empty."""
    gaps: list[regex.Match[str]] = []
    seen: list[int] = []  # characters before each gap, without the tags
    hidden = 0
    for found in syntax.gap.finditer(written):
        if found["tag"]:
            hidden += len(found[0])
        elif found.start() > hidden:
            gaps.append(found)
            seen.append(found.start() - hidden)
    unit, weights = (len(written) - hidden) / sum(weights), weights[: len(gaps) + 1]
    shares, done, free = [], 0, 0
    for count, weight in enumerate(accumulate(weights[:-1]), 1):
        aim, end = weight * unit, len(gaps) - (len(weights) - 1 - count)
        near = min(max(bisect_left(seen, aim), free), end - 1)
        _, best = min(
            (abs(seen[at] - aim) - 6 * (written[gaps[at].start() - 1] in _PAUSES), at)
            for at in range(max(free, near - 6), min(end, near + 6))
        )
        shares.append(written[done : gaps[best].start()])
        done, free = gaps[best].end(), best + 1
    return [*shares, written[done:]]
