"""SRT and WebVTT subtitles, as formats.

The libraries find the cues. Their writers would spell times anew and drop what they do not know,
so translations are put into the text as it was written.
"""

import html
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise

import regex
import srt
import webvtt

from ..errors import DatasetError
from ..text.segments import Mark, Passage, Segment, plain, tidied
from .files import line_end, line_numbers

LINE_WIDTH = 42  # characters, as broadcasters allow
MOST_JOINED, LONGEST_PAUSE = 4, 1.0  # cues that one sentence runs over, and seconds between two

_BREAK = regex.compile(r"\r{1,2}\n|[\r\n]")
_LINE = regex.compile(rf"(?P<text>[^\r\n]*+)(?:{_BREAK.pattern}|\Z)")
_TIMES = regex.compile(r"\s*+-?\d++[:.,，．。：]\d[\d:.,，．。：]*+\s*+[-–—][- ]*+>")
_OVERRIDE = r"\{(?:\\|[a-zA-Z]:)[^{}]{0,200}+\}"  # as `{\an8}`, which comes from other formats
_NAME = regex.compile(r"</?([a-zA-Z]*)")
# `<i>a</i>` and `<i>b</i>` on two lines are one span, since the lines are wrapped anew.
_SEAM = regex.compile(r"(?=</)(?<=(<(\w+)\b[^<>]*>)[^<>]*[^<>}\s] *)</\2>(\s++)\1(?= *[^<{\s])")
_CLOCK = regex.compile(r"<\d")  # the time at which a karaoke's word is sung
# What opens a speaker's turn and is no part of a sentence, and what stands on a line by itself.
_SPEAKER = r"(?:[-‐–—](?![\d-])|>>++|&gt;&gt;|[♪♫#](?=\s)|[♪♫])"
_LABEL = r"\p{Lu}[\p{Lu}\d .'-]{1,30}+:\s"
_SOUND = r"(?:\[[^\[\]\r\n]{1,80}+\]|\([^()\r\n]{1,80}+\))"
_ENDED = regex.compile(r"\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"']*$")
_RUNS_ON = regex.compile(r"[\p{L}\d,]$")
_PAUSES = ",.;:?!…،؟、。，！？"
_WIDE = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
# A line may not begin with what closes, nor with what would make it another speaker's.
_GAP = rf" ++(?![-‐–—?!:;»>])|(?<={_WIDE}|[、。，！？])(?={_WIDE})"


class _Syntax:
    """What differs between the two formats within a cue."""

    def __init__(self, tag: str, read: Callable[[str], str], write: Callable[[str], str]) -> None:
        self.read, self.write, tag = read, write, f"(?:{tag}|{_OVERRIDE})"
        self.tag = regex.compile(f"({tag})")
        self.gap = regex.compile(f"(?P<tag>{tag})|{_GAP}")
        self.opening = regex.compile(rf"(?:\s|{tag})*?(?:{_SPEAKER}\s*+)++")
        self.closing = regex.compile(rf"(?r)(?:\s*+[♪♫])++(?:\s|{tag})*")
        tags, end = f"{tag}{{0,9}}", r"(?<![ \t])[ \t]*+[\r\n]\s*+"
        between_turns = (
            rf"{end}(?={tags}(?:{_SPEAKER}|{_LABEL}|{_SOUND}{tags}[ \t]*+(?:[\r\n]|$)))",
            rf"(?=\s)(?<=(?:^|[\r\n]){tags}{_SOUND}{tags}){end}",
            rf"(?= )(?<=[.?!…]{tags}) ++(?={tags}- ?\p{{Lu}})",
            r"(?<=\S)\s*+(?=<v[ .])",
        )
        self.turn = regex.compile("|".join(between_turns))


def _inert(text: str) -> str:
    """SRT has no escapes, so an invisible word joiner keeps text from being read as markup."""
    return regex.sub(rf"(?={_SRT.tag.pattern}).|--(?=>)", "\\g<0>\u2060", text)


def _escaped(text: str) -> str:
    return regex.sub(rf"(?={_OVERRIDE}).", "&#123;", html.escape(text, quote=False))


_SRT = _Syntax(r"</?(?i:[bisu]|font|span|br)\b[^<>]{0,200}+>", str, _inert)
_VTT = _Syntax(r"</?[a-zA-Z\d][^<>]{0,200}+>", html.unescape, _escaped)


@dataclass(frozen=True, slots=True)
class _Turn:
    """One speaker's words in one cue, without the dashes and tags that stand around them."""

    start: int
    end: int
    segment: Segment
    lines: int
    times: tuple[float, float]
    alone: bool  # in its cue
    introduced: bool  # by a dash or a voice


_Cue = tuple[float, float, int]  # the seconds of its start and end, and how many lines it has


def srt_passages(text: str) -> list[Passage]:
    """Each speaker's turn, or the sentence that runs over several cues."""

    def parse(view: str) -> list[_Cue]:
        return [
            (cue.start.total_seconds(), cue.end.total_seconds(), len(_filled(cue.content)))
            for cue in srt.parse(view)
        ]

    if text.lstrip().startswith("WEBVTT"):
        raise DatasetError("this is WebVTT, not SRT; give --format vtt")
    return _passages(text, _SRT, parse, "00:01:02,500 --> 00:01:04,000")


def vtt_passages(text: str) -> list[Passage]:
    """Likewise, of WebVTT."""

    def parse(view: str) -> list[_Cue]:
        captions = webvtt.from_string(f"WEBVTT\n\n{view}").captions
        return [
            (c.start_time.in_milliseconds() / 1e3, c.end_time.in_milliseconds() / 1e3, len(c.lines))
            for c in captions
        ]

    if not text.lstrip().startswith("WEBVTT"):
        raise DatasetError("WebVTT begins with the line WEBVTT; if this is SRT, give --format srt")
    return _passages(text, _VTT, parse, "00:01:02.500 --> 00:01:04.000")


def _filled(content: str) -> list[str]:
    return [line for line in content.split("\n") if line]


def _passages(
    text: str, syntax: _Syntax, parse: Callable[[str], list[_Cue]], example: str
) -> list[Passage]:
    lines = list(_LINE.finditer(text))
    timings = [line for line in lines if _TIMES.match(line[0])]
    if not timings and syntax is _SRT and text.strip():
        raise DatasetError(f"there is no cue, which has a line such as {example}")
    cues = _tried(parse, "\n".join(_view(lines)))
    if cues is None or len(cues) != len(timings):  # both libraries may pass over a faulty cue
        faulty = (each for each in timings if not _tried(parse, f"{_short(each[0])}\ntext"))
        if not (line := next(faulty, None)):
            raise DatasetError("there is text outside the cues; each is a number, times and lines")
        raise DatasetError(
            f"line {line_numbers(text)(line.start())} should be like {example}; "
            f"got {_short(line[0])!r}"
        )
    turns: list[_Turn] = []
    rest = (line for line in lines if line[0].strip())
    for start, end, count in cues:
        next(line for line in rest if _TIMES.match(line[0]))
        if own := list(islice(rest, count)):
            turns += _turns(text, own[0].start(), own[-1].end("text"), (start, end), syntax)
    return [_passage(text, group, syntax, line_end(text)) for group in _sentences(turns)]


def _tried(parse: Callable[[str], list[_Cue]], view: str) -> list[_Cue] | None:
    try:
        return parse(view)
    except (srt.SRTParseError, webvtt.errors.MalformedCaptionError, ValueError, OverflowError):
        return None


def _short(line: str) -> str:
    return line.strip()[:80]


def _view(lines: Sequence[regex.Match[str]]) -> Iterator[str]:
    """What the libraries read. `srt` takes quadratic time over long runs of spaces or digits."""
    last = ""
    for line in lines:
        if _TIMES.match(line[0]):
            yield (last := _short(line[0]))
        elif line[0].strip():  # text that opens with a time would be taken for a cue
            yield (last := "1" if line[0].strip().isdecimal() else "text")
        elif last and not (line["text"] and _TIMES.match(last)):  # YouTube's first line is a space
            yield (last := "")


def _turns(
    text: str, start: int, end: int, times: tuple[float, float], syntax: _Syntax
) -> Iterator[_Turn]:
    cuts = [start + at for found in syntax.turn.finditer(text[start:end]) for at in found.span()]
    for first, last in zip([start, *cuts[1::2]], [*cuts[::2], end], strict=True):
        whole = text[first:last]
        opening, closing = syntax.opening.match(whole), syntax.closing.match(whole)
        left, right = opening.end() if opening else 0, closing.start() if closing else len(whole)
        before, inner, after = _peeled(_SEAM.sub(r"\3", whole[left:right]), syntax)
        if inner:
            first, last = first + left + before, first + right - after
            lines = 1 + len(_BREAK.findall(text, first, last))
            yield _Turn(first, last, inner, lines, times, not cuts, bool(opening) or "<v" in whole)


def _peeled(written: str, syntax: _Syntax) -> tuple[int, Segment, int]:
    """A turn's segment, between the lengths of the spaces and tags that go around all of it."""
    parts = syntax.tag.split(written)  # texts, with a tag between each two
    partners, first, last = _partners(parts), 0, len(parts) - 1
    while first < last:
        left, right = not parts[first].strip(), not parts[last].strip()
        if left and first + 1 not in partners:
            first += 2
        elif right and last - 1 not in partners:
            last -= 2
        elif left and right and partners[first + 1] == last - 1:
            first, last = first + 2, last - 2
        else:
            break

    def item(place: int) -> str | Mark:
        if place % 2 == 0:
            return syntax.read(regex.sub(r"(?<![ \t])[ \t]*+[\r\n]\s*+", " ", parts[place]))
        if place not in partners:
            return Mark("break" if parts[place][:3].lower() == "<br" else "point", parts[place])
        return Mark("open" if place < partners[place] else "close", parts[place])

    before = sum(map(len, parts[: first + 1])) - len(parts[first].lstrip())
    after = sum(map(len, parts[last:])) - len(parts[last].rstrip())
    parts[first] = parts[first].lstrip()
    parts[last] = parts[last].rstrip()
    return before, tidied(map(item, range(first, last + 1))), after


def _partners(parts: Sequence[str]) -> dict[int, int]:
    """The place of the tag that closes or opens each tag, where there is one."""
    partners: dict[int, int] = {}
    opened: list[tuple[str, int]] = []
    for place in range(1, len(parts), 2):
        name = found[1].lower() if (found := _NAME.match(parts[place])) else ""
        if not parts[place].startswith("</"):
            opened += [(name, place)] if name not in ("", "br") else []
        elif opened and opened[-1][0] == name:
            _, partner = opened.pop()
            partners |= {place: partner, partner: place}
    return partners


def _sentences(turns: Sequence[_Turn]) -> Iterator[Sequence[_Turn]]:
    """The turns in groups: one alone, or the few over which a sentence plainly runs."""

    def runs_on(one: _Turn, other: _Turn) -> bool:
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


def _passage(text: str, turns: Sequence[_Turn], syntax: _Syntax, newline: str) -> Passage:
    segment = tidied([item for turn in turns for item in (" ", *turn.segment)][1:])
    between = [text[one.end : other.start] for one, other in pairwise(turns)]
    clocks = [item for item in segment if isinstance(item, Mark) and _CLOCK.match(item.source)]
    widths = [len(plain(turn.segment)) for turn in turns]

    def wrapped(share: str, turn: _Turn, width: int) -> str:
        outgrown = turn.alone and width <= LINE_WIDTH < len(syntax.tag.sub("", share))
        return newline.join(_shares(share, [1] * max(turn.lines, 1 + outgrown), syntax))

    def write(translation: Segment) -> str:
        in_order = iter(clocks)  # times must rise, wherever their words went
        written = "".join(
            syntax.write(regex.sub(r"[\r\n]+", " ", item))
            if isinstance(item, str)
            else (next(in_order) if _CLOCK.match(item.source) else item).source
            for item in translation
        ).strip()
        shares = _shares(written, widths, syntax)
        shares += shares[-1:] * (len(turns) - len(shares))  # too few words: the last stay on screen
        cues = map(wrapped, shares, turns, widths)
        return "".join(cue + gap for cue, gap in zip(cues, [*between, ""], strict=True))

    return Passage(turns[0].start, turns[-1].end, segment, write)


def _shares(written: str, weights: Sequence[int], syntax: _Syntax) -> list[str]:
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
