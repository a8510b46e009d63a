"""A cue's text, as the turns of its speakers."""

import html
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import regex

from ...text.segments import Mark, Segment, tidied
from .cues import LINE_BREAK, Cue

_OVERRIDE = r"\{(?:\\|[a-zA-Z]:)[^{}]{0,200}+\}"  # as `{\an8}`, which comes from other formats
_NAME = regex.compile(r"</?([a-zA-Z]*)")
# `<i>a</i>` and `<i>b</i>` on two lines are one span, since the lines are wrapped anew.
_SEAM = regex.compile(r"(?=</)(?<=(<(\w+)\b[^<>]*>)[^<>]*[^<>}\s] *)</\2>(\s++)\1(?= *[^<{\s])")
# What opens a speaker's turn and is no part of a sentence, and what stands on a line by itself.
_SPEAKER = r"(?:[-‐–—](?![\d-])|>>++|&gt;&gt;|[♪♫#](?=\s)|[♪♫])"
_LABEL = r"\p{Lu}[\p{Lu}\d .'-]{1,30}+:\s"
_SOUND = r"(?:\[[^\[\]\r\n]{1,80}+\]|\([^()\r\n]{1,80}+\))"
_WIDE = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
# A line may not begin with what closes, nor with what would make it another speaker's.
_GAP = rf" ++(?![-‐–—?!:;»>])|(?<={_WIDE}|[、。，！？])(?={_WIDE})"


class Syntax:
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
    return regex.sub(rf"(?={SRT.tag.pattern}).|--(?=>)", "\\g<0>\u2060", text)


def _escaped(text: str) -> str:
    return regex.sub(rf"(?={_OVERRIDE}).", "&#123;", html.escape(text, quote=False))


SRT = Syntax(r"</?(?i:[bisu]|font|span|br)\b[^<>]{0,200}+>", str, _inert)
VTT = Syntax(r"</?[a-zA-Z\d][^<>]{0,200}+>", html.unescape, _escaped)


@dataclass(frozen=True, slots=True)
class Turn:
    """One speaker's words in one cue, without the dashes and tags that stand around them."""

    start: int
    end: int
    segment: Segment
    lines: int
    times: tuple[float, float]
    alone: bool  # in its cue
    introduced: bool  # by a dash or a voice


def turns_of(text: str, cue: Cue, syntax: Syntax) -> Iterator[Turn]:
    start, end, times = cue
    cuts = [start + at for found in syntax.turn.finditer(text[start:end]) for at in found.span()]
    for first, last in zip([start, *cuts[1::2]], [*cuts[::2], end], strict=True):
        whole = text[first:last]
        opening, closing = syntax.opening.match(whole), syntax.closing.match(whole)
        left, right = opening.end() if opening else 0, closing.start() if closing else len(whole)
        before, inner, after = _peeled(_SEAM.sub(r"\3", whole[left:right]), syntax)
        if inner:
            first, last = first + left + before, first + right - after
            lines = 1 + len(LINE_BREAK.findall(text, first, last))
            yield Turn(first, last, inner, lines, times, not cuts, bool(opening) or "<v" in whole)


def _peeled(written: str, syntax: Syntax) -> tuple[int, Segment, int]:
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
