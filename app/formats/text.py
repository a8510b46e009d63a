"""Plain text, as a format. Nothing in it is escaped, so it reads back exactly as it was written.

People put tags, links and emphasis into texts that they call plain. Where those pair up, they are
marks, which spares the model their syntax.
"""

import regex

from ..text.paragraphs import LINE_BREAK, Prose
from ..text.placeholders import is_unnumbered, placeholders
from ..text.segments import WRAP, Mark, MarkKind, Passage, Segment, tidied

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
_DEEPEST = 16
_WRAPS = regex.compile(f"{WRAP}+")


def passages(text: str) -> list[Passage]:
    """Each paragraph, heading, list item and table cell. Its segment has its length."""
    return [
        Passage(start, end, inline(LINE_BREAK.sub(_padding, text[start:end])), written)
        for start, end in Prose(text).paragraphs
    ]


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
    fixed = list(placeholders(text))
    # Tags and links may move, which the `%s` in an address must not, if there is another.
    can_move = sum(is_unnumbered(text[start:end]) for start, end in fixed) < 2
    hidden = {at for start, end in fixed if text[start] not in "<\\" for at in range(start, end)}
    marks: list[tuple[int, int, MarkKind]] = []
    opened: list[regex.Match[str]] = []
    for found in _MARKUP.finditer(text):
        if found.start() in hidden or (not can_move and is_unnumbered(found[0])):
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


def _padding(wrap: "regex.Match[str]") -> str:
    return WRAP * len(wrap[0])
