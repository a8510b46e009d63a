"""Where the cues of SRT and WebVTT are.

The libraries find them. Their writers would spell times anew and drop what they do not know, so
translations are put into the text as it was written.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import regex
import srt
import webvtt

from ...errors import DatasetError
from ..files import line_numbers

LINE_BREAK = regex.compile(r"\r{1,2}\n|[\r\n]")
_LINE = regex.compile(rf"(?P<text>[^\r\n]*+)(?:{LINE_BREAK.pattern}|\Z)")
_TIMES = regex.compile(r"\s*+-?\d++[:.,，．。：]\d[\d:.,，．。：]*+\s*+[-–—][- ]*+>")
_UNTIMED = regex.compile(rf"\n\r?\n(?P<number>\d++)[ \t]*+[\r\n]\s*+(?!{_TIMES.pattern})\S")

_Parsed = tuple[float, float, int]  # the seconds of a cue's start and end, and its number of lines


class Cue(NamedTuple):
    """The place of a cue's lines, and the seconds at which they appear and go."""

    start: int
    end: int
    times: tuple[float, float]


def srt_cues(text: str) -> Iterator[Cue]:
    def parse(view: str) -> list[_Parsed]:
        return [
            (cue.start.total_seconds(), cue.end.total_seconds(), len(_filled(cue.content)))
            for cue in srt.parse(view)
        ]

    if text.lstrip().startswith("WEBVTT"):
        raise DatasetError("this is WebVTT, not SRT; give --format vtt")
    example = "00:01:02,500 --> 00:01:04,000"
    if text.strip() and not any(_TIMES.match(line[0]) for line in _LINE.finditer(text)):
        raise DatasetError(f"there is no cue, which has a line such as {example}")
    if untimed := _UNTIMED.search(text):  # the library would add it to the cue before
        line = line_numbers(text)(untimed.start("number"))
        raise DatasetError(f"the cue numbered on line {line} has no times, such as {example}")
    return _cues(text, parse, example)


def vtt_cues(text: str) -> Iterator[Cue]:
    def parse(view: str) -> list[_Parsed]:
        captions = webvtt.from_string(f"WEBVTT\n\n{view}").captions
        return [
            (c.start_time.in_milliseconds() / 1e3, c.end_time.in_milliseconds() / 1e3, len(c.lines))
            for c in captions
        ]

    if not text.lstrip().startswith("WEBVTT"):
        raise DatasetError("WebVTT begins with the line WEBVTT; if this is SRT, give --format srt")
    return _cues(text, parse, "00:01:02.500 --> 00:01:04.000")


def _filled(content: str) -> list[str]:
    return [line for line in content.split("\n") if line]


def _cues(text: str, parse: Callable[[str], list[_Parsed]], example: str) -> Iterator[Cue]:
    lines = list(_LINE.finditer(text))
    timings = [line for line in lines if _TIMES.match(line[0])]
    cues = _tried(parse, "\n".join(_view(lines)))
    if cues is None or len(cues) != len(timings):  # both libraries may pass over a faulty cue
        faulty = (each for each in timings if not _tried(parse, f"{_short(each[0])}\ntext"))
        if not (line := next(faulty, None)):
            raise DatasetError("there is text outside the cues; each is a number, times and lines")
        raise DatasetError(
            f"line {line_numbers(text)(line.start())} should be like {example}; "
            f"got {_short(line[0])!r}"
        )
    rest = (line for line in lines if line[0].strip())
    for start, end, count in cues:
        next(line for line in rest if _TIMES.match(line[0]))
        if own := list(islice(rest, count)):
            yield Cue(own[0].start(), own[-1].end("text"), (start, end))


def _tried(parse: Callable[[str], list[_Parsed]], view: str) -> list[_Parsed] | None:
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
            yield from ("", last := "")  # `srt` wants two after a cue that has no text
