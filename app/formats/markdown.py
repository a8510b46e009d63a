"""Markdown, as a format: CommonMark, GitHub's extensions, and the commonest of site generators.

A block is read through a view of the same length as its source, in which each line break is `\\n`
and the marks of quotations are spaces. An offset in the one is an offset in the other.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import dropwhile, pairwise
from typing import Any

import regex
from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token

from ..text.paragraphs import FRONT_MATTER, table_rule
from ..text.segments import Passage, Segment, tidied, trimmed
from . import html
from .markdown_inline import Place, inline_passages

_LINE = regex.compile(r"([^\r\n]*+)(?:\r\n?|\n|\Z)")
_CELL = regex.compile(r"(?:\\\||[^|])++")
_GAP = regex.compile(r"\n[ \t]*+")
_WRAP = regex.compile(r"(?<![ \t])(?:[ \t]*+[\r\n])++")
_MOST_LAZY_LINES = 12
_EXTENSION = regex.compile(
    r"""(?P<holds> (?P<note> \[\^[^\s\[\]]++\]: )
      | (?: (?: !!! | \?\?\?\+? ) \ *+ [\w-]++ (?:\ [\w-]++){0,3} | ===[+!]? (?=\ +") )
        (?: \ ++ "(?P<title>.*)" )? [ \t]*+$ )
    | :::++ (?: \ ?\w++ (?: \[(?P<title>.*)\] | \ ++ (?P<title>\w[^={}\n]*+)$ ) )? .*
    | \[![\w-]++\] [+-]? (?: \ ++ (?P<title>.*) )? $
    | (?: \$\$ (?: [^$\n] | \n(?![\ \t>]*+\n) )*+ \$\$
        | \{[{%]<?\ *+highlight\b (?s:(?!\{[{%]<?\ *+highlight\b).)*? (?:end|/)highlight\b .*
        | \{%(?:(?!%\}).)*+%\} | \{\{[<%](?:(?!\}\}).)*+\}\} | \{:[^{}\n]*+\} | \[\[?_?TOC_?\]\]?
        | import\ (?: [\w{},*\ ]++ (?<=\ from\ ) )? ["'][^"'\n]++["'];?
        | export\ (?: (?:const|let|var)\ \w++\ *+[=:] | (?:default\ )?(?:async\ )?function\b
                   | [{*] )
          (?: .++ | \n(?![\ \t]*+(?:\n|\Z)) )*+
      ) [ \t]*+$""",
    regex.VERBOSE | regex.MULTILINE,
)
# Prose at the top level, but in a list the rest of a rule, or on a lazy line the next item.
_ENDS_ITEM = regex.compile(r"\A[-*][-* \t]*+(?:\n|\Z)|\n(?:[-+*]|[0-9]{1,9}[.)])(?!\S)")
_LEAD = regex.compile(r"\[[ xX]\]\s++|\[\^[^\s\[\]]++\]:\s*+")  # a check box, or a note's name


def passages(text: str) -> list[Passage]:
    """Each paragraph, heading, cell and title, and the passages of each block of HTML."""
    text = text.replace("\0", "\ufffd")
    lines = list(_LINE.finditer(text, text.startswith("\ufeff")))
    source = "\n".join(line[1] for line in lines)
    if front := FRONT_MATTER.match(source):
        source = "\n" * front[0].count("\n") + source[front.end() :]
    env: dict[str, Any] = {"references": {}}
    found: list[Passage] = []
    outline = [" "] * len(text)  # the blocks of HTML alone, since an element may span several
    for before, token in pairwise([Token("", "", 0), *_BLOCKS.parse(source, env)]):
        if token.type not in ("inline", "html_block", "row") or not token.content.strip():
            continue
        start, view = _viewed(text, lines, token)
        if token.type == "html_block":
            outline[start : start + len(view)] = view
        gaps = {g[0]: text[start + g.start() : start + g.end()] for g in _GAP.finditer(view)}
        for at, each in _within(view, before, token, env):
            span = start + at + each.start, start + at + each.end
            found.append(Passage(*span, each.segment, partial(_indented, each.write, gaps)))
    # With the space, what is never closed ends beyond the text, and hides nothing.
    pieces = html.pieces("".join(outline) + " ")
    kept = [piece for piece in pieces if piece.kind != "text" and piece.end <= len(text)]
    starts, ends = [p.start for p in kept], [0, *(p.end for p in kept)]
    return [each for each in found if ends[bisect_left(starts, each.start)] <= each.start]


def _viewed(text: str, lines: Sequence["regex.Match[str]"], token: Token) -> tuple[int, str]:
    """Where a block's content starts, and its view."""
    assert token.map
    contents = [each.strip(" \t") for each in token.content.rstrip().split("\n")]
    own = list(dropwhile(lambda line: contents[0] not in line[1], lines[slice(*token.map)]))
    starts = [line.start() + line[1].rfind(each) for line, each in zip(own, contents, strict=False)]
    view = [
        text[start : line.end(1)] + "\n".ljust(following - line.end(1))
        for line, (start, following) in zip(own, pairwise(starts), strict=False)
    ]
    return starts[0], "".join(view) + contents[-1]


def _within(
    view: str, before: Token, token: Token, env: dict[str, Any]
) -> Iterator[tuple[int, Passage]]:
    """A block's passages, each with the offset in the view from which it is measured."""
    if token.type == "html_block":  # its first tag makes it one, and must stay first
        yield from ((0, each) for each in html.gathered(view, list(html.pieces(view))[1:]))
        return
    if token.type == "row":
        spans = [tuple(trimmed(view, *cell.span())) for cell in _CELL.finditer(view)]
    else:
        spans = [(lead.end() if (lead := _LEAD.match(view)) else 0, len(view))]
    for start, end in spans:
        marks = "# " if before.markup.startswith("#") and before.nesting > 0 else ""
        if token.info == "title" or (token.type == "row" and start):
            marks = "x"  # like them, a letter keeps what follows from starting a block
        place = Place(env, partial(_fits, marks), token.type == "row")
        yield from ((start, each) for each in inline_passages(view[start:end], place))


def _fits(marks: str, content: str) -> bool:
    """Whether all of it is the content of one paragraph or heading, when it follows these marks."""
    source = _GAP.sub("\n", marks + content)
    tokens = _BLOCKS.parse(source)
    return (
        [token.type for token in tokens[1:-1]] == ["inline"]
        and tokens[1].map == [0, source.count("\n") + 1]
        and tokens[1].content.strip() == source.removeprefix(marks.rstrip("x")).strip()
        and not (_LEAD.match(source) or _ENDS_ITEM.search(source))
    )


def _indented(write: Callable[[Segment], str], gaps: dict[str, str], translation: Segment) -> str:
    """A translation with no blank line, whose line breaks are followed by its block's marks."""
    wrap, usual = "\n" if gaps else " ", next(iter(gaps.values()), " ")
    items = [_WRAP.sub(wrap, it) if isinstance(it, str) else it for it in tidied(translation)]
    for at, strip in ((0, str.lstrip), (-1, str.rstrip)):
        if items and isinstance(end := items[at], str):
            items[at] = strip(end, " \t\n")
    return _GAP.sub(lambda gap: gaps.get(gap[0], usual), write(items))


def _extension(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """The rule for footnotes, admonitions, formulas and lines of templates."""
    found = _EXTENSION.match(state.src, state.bMarks[line] + state.tShift[line])
    if not found or state.is_code_block(line):
        return False
    if silent:
        return True
    state.line = min(end, line + 1 + found[0].count("\n"))
    if found["title"]:
        title = state.push("inline", "", 0)
        title.content, title.map, title.info = found["title"], [line, line + 1], "title"
    if found["holds"]:
        state.push("holder_open", "", 1)
        state.blkIndent += 4
        if found["note"]:
            rules_block.paragraph(state, line, end, False)
        state.md.block.tokenize(state, state.line, end)
        state.blkIndent -= 4
        state.push("holder_close", "", -1)
    return True


def _unquoted(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """The rule that ends a quotation. Looking for lazy lines without a bound is quadratic."""
    return state.parentType == "blockquote" and line - state.line > _MOST_LAZY_LINES


_BLOCKS = MarkdownIt("commonmark", {"maxNesting": 40}).enable("table").disable("inline")
_BLOCKS.block.ruler.at("table", table_rule, {"alt": ["paragraph", "reference"]})
_BLOCKS.block.ruler.after("fence", "extension", _extension, {"alt": ["paragraph", "blockquote"]})
_BLOCKS.block.ruler.push("unquoted", _unquoted, {"alt": ["blockquote"]})
