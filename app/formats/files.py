"""A file to translate, as its format reads it, and what the formats that are text share."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from babel.core import get_global

from ..text.codes import two_letters
from ..text.segments import Passage, Segment

MOST_TEXT = 64_000_000  # bytes of a text file, or of a Word file's XML; memory takes many more

Translations = Sequence[Segment | None]  # one for each segment; None leaves it as it is
Edit = tuple[int, int, str]  # a start, an end, and what goes between them

_LINE_END = re.compile(r"\r\n?|\n")
_RIGHT_TO_LEFT = ("Adlm", "Arab", "Hebr", "Nkoo", "Rohg", "Syrc", "Thaa")


@dataclass(frozen=True, slots=True)
class SourceFile:
    """A file's segments, and the way to write the file with their translations."""

    segments: Sequence[Segment]
    places: Sequence[str]  # of each segment, as a person would look for it
    write: Callable[[Translations], bytes]
    warnings: Sequence[str] = ()  # writing may add to them


@dataclass(frozen=True, slots=True)
class Language:
    """A language as files declare it, whatever a model calls it."""

    code: str
    script: str
    region: str
    tag: str  # as in `pt-BR`, with a script or a region only if that was asked for

    @classmethod
    def of(cls, given: str) -> "Language":
        code, likely = two_letters(given), get_global("likely_subtags")
        rest = re.split("[-_]", given)[1:]
        script = next((each.title() for each in rest if len(each) == 4), "")
        region = next((each.upper() for each in rest if len(each) < 4 and each != "XX"), "")
        keys = (f"{code}_{script}", f"{code}_{region}", code)
        _, its_script, its_region = next(filter(None, map(likely.get, keys)), "__").split("_")
        unusual = "" if script in likely.get(code, "") else script
        tag = "-".join(filter(None, (code, unusual, region)))
        return cls(code, script or its_script, region or its_region, tag)

    @property
    def right_to_left(self) -> bool:
        return self.script in _RIGHT_TO_LEFT


def line_numbers(text: str) -> Callable[[int], int]:
    """A function from a place in the text to the number of its line."""
    starts = [0, *(found.end() for found in _LINE_END.finditer(text))]
    return lambda place: bisect_right(starts, place)


def line_end(text: str) -> str:
    return found[0] if (found := _LINE_END.search(text)) else "\n"


def edited(text: str, edits: Iterable[Edit]) -> str:
    pieces, done = [], 0
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        pieces += [text[done:start], new]
        done = end
    return "".join([*pieces, text[done:]])


def spliced(
    text: str, find: Callable[[str], list[Passage]], encode: Callable[[str], bytes] = str.encode
) -> SourceFile:
    """A text file in which nothing changes but the passages that are found in it."""
    passages = find(text)

    def write(translations: Translations) -> bytes:
        pairs = zip(passages, translations, strict=True)
        edits = [(p.start, p.end, p.write(new)) for p, new in pairs if new and new != p.segment]
        return encode(edited(text, edits))

    line = line_numbers(text)
    places = [f"line {line(each.start)}" for each in passages]
    return SourceFile([each.segment for each in passages], places, write)
