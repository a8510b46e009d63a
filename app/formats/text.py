"""Plain text, as a format. It reads back exactly as it was written.

People put tags, links and emphasis into texts that they call plain. Where those pair up, they are
marks, which spares the model their syntax.
"""

from collections.abc import Callable
from functools import partial

import regex

from ..text.paragraphs import LINE_BREAK, Prose
from ..text.placeholders import ICU_MESSAGE, placeholders
from ..text.segments import ESCAPE, WRAP, Mark, MarkKind, Passage, Segment, tidied
from .files import edited

_LAYOUT = regex.compile(r"(?<!\s)(\s*[\r\n\t]\s*+| {3,}+|(?<![.?!:])  )")
_MARKUP = regex.compile(
    r"""(?P<word> <(?P<kept>code|kbd|samp|tt|var)> [^<>]{0,500}+ </(?P=kept)> )
    | (?P<break> </? (?:br|p|div|[uo]l|li|h[1-6r]|table|t[rdh]) (?:[\s/][^<>]{0,2000}+)? >
        | (?:\\[nrt])++ )
    | (?P<open> <(?P<name>\w[\w:-]{0,40}+) (?:\s[^<>]{0,2000}+)? > | !?(?P<name>\[)
        | (?<![\w*]) (?P<name>\*{1,3}+|_{1,2}+|~~) (?=[\w`<\[{%"'“]) )
    | (?P<close> </(?P<name>\w[\w:-]{0,40}+)>
        | (?P<name>\]) (?: \( (?:[^()\n]|\([^()\s]{0,200}+\)){0,2000}+ \) | \[[^\[\]]{0,100}+\] )?
        | (?<=[^\s*]) (?P<name>\*{1,3}+|_{1,2}+|~~) (?!\w) )""",
    regex.VERBOSE,
)
# The lines of a template's tag are no layout.
_TEMPLATE = regex.compile(ICU_MESSAGE + r"|\{\{[^{}]{0,300}+\}\}|\{%[^{}]{0,300}?%\}")
_DEEPEST = 16
_WRAPS = regex.compile(f"{WRAP}+")
_ESCAPED_QUOTE = regex.compile(r"""\\['"]|(?<=\w)''(?=\w)""")  # as Android and Java write them


def passages(text: str) -> list[Passage]:
    """Each paragraph, heading, list item and table cell. Its segment has its length."""
    read, write = _without_escapes(text)
    layout = _TEMPLATE.sub(lambda found: "{".ljust(len(found[0]), "x"), text)
    return [
        Passage(start, end, inline(_unwrapped(read[start:end], layout[start:end])), write)
        for start, end in Prose(layout).paragraphs
    ]


def whole(text: str) -> Passage:
    """All of a text as one passage, with its layout."""
    read, write = _without_escapes(text)
    return Passage(0, len(text), inline(read), write)


def escaped_quotes(text: str) -> dict[str, str]:
    """The quotation marks that a text always escapes, so that its translation must too."""
    found = set(_ESCAPED_QUOTE.findall(text))
    return {each[1]: each for each in found if each[1] not in text.replace(each, "")}


def segment(message: str) -> Segment:
    """A program's message, in which line breaks, tabs and columns are to stay."""
    parts = enumerate(_LAYOUT.split(message))
    groups = ([Mark("break", part)] if at % 2 else inline(part) for at, part in parts)
    return tidied(item for group in groups for item in group)


def written(translation: Segment) -> str:
    text = "".join(item if isinstance(item, str) else item.source for item in translation)
    return _WRAPS.sub(" ", text)


def inline(text: str) -> Segment:
    """A text with marks for its markup."""
    fixed = placeholders(text)
    hidden = {at for start, end in fixed if text[start] not in "<\\" for at in range(start, end)}
    marks: list[tuple[int, int, MarkKind]] = []
    opened: list[regex.Match[str]] = []
    for found in _MARKUP.finditer(text):
        if found.start() in hidden:
            continue
        name = "[" if found["name"] == "]" else found["name"]
        if found["open"]:
            opened = [*opened[-_DEEPEST:], found]
        elif not found["close"]:
            marks.append((*found.span(), "word" if found["word"] else "break"))
        elif partners := [at for at, each in enumerate(opened) if each["name"] == name]:
            if found[0] != "]":
                marks += [(*opened[partners[-1]].span(), "open"), (*found.span(), "close")]
            del opened[partners[-1] :]  # those that would cross this pair stay text
    items, done = Segment(), 0
    for start, end, kind in sorted(marks):
        items += [text[done:start], Mark(kind, text[start:end], text[start:end] * (kind == "word"))]
        done = end
    return tidied([*items, text[done:]])


def _without_escapes(text: str) -> tuple[str, Callable[[Segment], str]]:
    """A text of the same length with its quotation marks bare, and the way to write it back."""
    if not (escapes := escaped_quotes(text)):
        return text, written
    for quote, escape in escapes.items():
        text = text.replace(escape, ESCAPE + quote)
    return text, partial(_escaping, str.maketrans({**escapes, ESCAPE: ""}))


def _escaping(escapes: dict[int, str], translation: Segment) -> str:
    return written(translation).translate(escapes)


def _unwrapped(text: str, layout: str) -> str:
    wraps = LINE_BREAK.finditer(layout)
    return edited(text, ((*each.span(), WRAP * len(each[0])) for each in wraps))
