"""A document's layout: where its paragraphs are, between the breaks and marks that stay as is.

Any text is read as Markdown, since nothing says whether it is. Plain text also has indented
paragraphs and rules of tildes, so a block that may be one of those is judged by its words.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

import regex
from markdown_it import MarkdownIt, rules_block
from markdown_it.rules_block import StateBlock
from markdown_it.token import Token

from .segments import Span, trimmed

# Indentation, then any quote marks, headings, bullets, check boxes and numbers of list items.
_MARKS = regex.compile(
    r"[\s\ufeff]*+(?:>\s*+|[•◦▪‣]\s*+|\d{1,3}、|"
    r"(?:\#{1,6}|[-*+–—·]|\[[ xX]\]|\(?(?:\d{1,3}(?:\.\d{1,3}){0,5}|[a-z]|[ivx]{2,5})[.)]"
    r"|\(?[A-Z]\))\s++){0,12}"
)
_LINE = regex.compile(r"([^\r\n\v\f\x85\u2028\u2029]*+)(?:\r\n|.|$)", regex.DOTALL)
LINE_BREAK = regex.compile(r"[\r\n\v\f\x85\u2028\u2029][\s>]*")  # within a paragraph
_CLOSING_HASHES = regex.compile(r"\s#++\s*+$")
_CELL = regex.compile(r"[^\t]+")
_BARRED_CELL = regex.compile(r"(?:\\.|[^|])+")
_ENDS_SENTENCE = regex.compile(r"[\p{Sentence_Terminal}:…][\p{Pe}\p{Pf}\"']*$")
_SHORTEST_WRAPPED, _NARROWEST_PAGE = 30, 60  # characters in a line

LineKind = Literal["prose", "copied", "heading", "table row"]


def table_rule(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """The rule for tables. The stock one pads short rows, to 65,536 cells for 2 kB of source."""
    if not rules_block.table(state, line, end, True):
        return False
    if silent:
        return True
    enders = state.md.block.ruler.getRules("blockquote")
    parent, state.parentType = state.parentType, "table"
    for at in range(line, end + 1):
        if at > line + 1 and (
            at == end
            or state.isEmpty(at)
            or not 0 <= state.sCount[at] - state.blkIndent < 4
            or any(rule(state, at, end, True) for rule in enders)
        ):
            break
        row = state.push("row", "", 0)
        row.content = state.src[state.bMarks[at] + state.tShift[at] : state.eMarks[at]]
        row.map = [at, at + 1]
    state.line, state.parentType = at, parent
    return True


_PARSER = MarkdownIt("commonmark", {"inline_definitions": True}).enable("table").disable("inline")
_PARSER.block.ruler.at("table", table_rule, {"alt": ["paragraph", "reference"]})
# A quotation ends with its marks. Looking for lazy lines beyond them takes quadratic time.
_PARSER.block.ruler.push(
    "unquoted", lambda state, *_: state.parentType == "blockquote", {"alt": ["blockquote"]}
)
# YAML or TOML, which opens with a key or a comment. Two rules with prose between them do not.
FRONT_MATTER = regex.compile(
    r"(---|\+\+\+)[ \t]*\n(?=(?:[ \t]*(?:#.*)?\n)*+(?:\[|[\w\"'.-]+[ \t]*[:=]))"
    r"(?:.*\n)*?(?:\1|\.\.\.)[ \t]*(?=\n|\Z)"
)
_RAW_HTML = regex.compile(r"\s*<(?:[!?]|(?:pre|script|style|textarea)\b)", regex.IGNORECASE)
_ONLY_TAGS = regex.compile(r"[\s>]*+(?:</?[a-zA-Z][^<>]*+>\s*+)++")
_SIGN_OF_CODE = regex.compile(r"[={}<\\`~]|\w_\w|\w\(|\$(?!\d)|\s--\w|//|^\s*#", regex.MULTILINE)
_SIGN_OF_PROSE = regex.compile(
    r"\A\P{L}*+(?:\p{Lu}[\p{Ll} '’]|\p{Lo})|\p{L}\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"']*\s*\Z"
)


class _Line(NamedTuple):
    """A line's text, without the marks before it and the spaces after it."""

    start: int
    end: int
    width: int  # marks included
    marks: str  # without their spaces


def paragraphs(text: str) -> Iterator[Span]:
    """Each paragraph, heading, list item and table cell. Code is in none of them."""
    for filled, group in groupby(_lines(text), key=lambda line: line.start < line.end):
        if filled:
            yield from _unwrapped(text, list(group))


def _lines(text: str) -> Iterator[_Line]:
    """The lines, of which those that are copied are empty. A table's cell counts as a line."""
    lines = list(_LINE.finditer(text))
    for line, kind in zip(lines, line_kinds([line[1] for line in lines]), strict=True):
        first, end = line.span(1)
        blank = _Line(first, first, 0, "")
        if kind == "copied":
            yield blank
            continue
        marks = _MARKS.match(line[1])
        assert marks  # it can be empty
        if kind == "heading" and (closing := _CLOSING_HASHES.search(line[1], marks.end())):
            end = first + closing.start()
        start, end = trimmed(text, first + marks.end(), end)
        barred = (kind == "table row" and "|" in line[1]) or text.startswith("|", start, end)
        if barred or "\t" in text[start:end]:
            for cell in (_BARRED_CELL if barred else _CELL).finditer(text, start, end):
                yield from (blank, _Line(*trimmed(text, *cell.span()), 0, ""), blank)
        else:
            yield _Line(start, end, end - first, "".join(marks[0].split()))


def _unwrapped(text: str, lines: Sequence[_Line]) -> Iterator[Span]:
    """Join the lines that a page's width broke, and keep those that their writer did."""
    page, last = max(line.width for line in lines), lines[-1]
    runs_on = any(text[line.start].islower() for line in lines[1:])
    ends = _ENDS_SENTENCE.search(text, max(last.start, last.end - 3), last.end)
    is_prose = page >= _NARROWEST_PAGE and (ends or runs_on)
    start = lines[0].start
    for above, below in pairwise(lines):
        word = text[below.start : below.end].split(maxsplit=1)[0]
        ran_out = is_prose and above.width + 1 + len(word) > 0.9 * page
        wrapped = above.width >= _SHORTEST_WRAPPED and (ran_out or word[0].islower())
        if not wrapped or below.marks.strip(">") or "#" in above.marks:
            yield Span(start, above.end)
            start = below.start
    yield Span(start, last.end)


class Prose:
    """A text with its paragraphs."""

    def __init__(self, text: str) -> None:
        self.text, self.paragraphs = text, list(paragraphs(text))

    def read(self, span: Span) -> str:
        """A span as a model should see it: a line break within a paragraph is a space.

        A summarizer that copies a wrapped sentence would otherwise run its words together.
        """
        low = bisect_right(self.paragraphs, span.start, key=lambda each: each.end)
        high = bisect_left(self.paragraphs, span.end, key=lambda each: each.start)
        pieces, at = [], span.start
        for paragraph in self.paragraphs[low:high]:
            start, end = max(paragraph.start, span.start), min(paragraph.end, span.end)
            pieces += [self.text[at:start], _on_one_line(self.text[start:end])]
            at = end
        return "".join([*pieces, self.text[at : span.end]])


def _on_one_line(paragraph: str) -> str:
    """Part of a paragraph, with a space for each line break and the marks that follow it."""
    first, *others = paragraph.splitlines()
    return " ".join([first.rstrip(), *(line.lstrip("> \t").rstrip() for line in others)])


def line_kinds(lines: Sequence[str]) -> list[LineKind]:
    """The kind of each line. The lines have no line breaks."""
    kinds: list[LineKind] = ["prose"] * len(lines)
    source = "\n".join(lines).removeprefix("\ufeff")
    if front := FRONT_MATTER.match(source):
        count = front[0].count("\n") + 1
        kinds[:count] = ["copied"] * count
        source = "\n" * (count - 1) + source[front.end() :]
    for token in _PARSER.parse(source):
        if token.map:
            for number, kind in _kinds(token, range(*token.map), lines):
                kinds[number] = kind
    return kinds


def _kinds(token: Token, span: range, lines: Sequence[str]) -> Iterator[tuple[int, LineKind]]:
    if token.type == "row":
        yield span[0], "table row"
    elif token.type == "heading_open":
        yield span[-1], "heading" if token.markup.startswith("#") else "copied"  # its underline
    else:
        yield from ((number, "copied") for number in _copied(token, span, lines))


def _copied(token: Token, span: range, lines: Sequence[str]) -> Iterator[int]:
    if token.type == "html_block":
        raw = _RAW_HTML.match(token.content)
        yield from (number for number in span if raw or _ONLY_TAGS.fullmatch(lines[number]))
    elif token.type == "code_block":
        yield from _code(span, lines)
    elif token.type == "fence":
        inner = span[1 : 1 + len(token.content.splitlines())]
        is_open = len(inner) + 1 == len(span)
        is_rule = token.markup[0] == "~" and not token.info and token.content.startswith("\n")
        yield from (number for number in span if number not in inner)
        yield from _code(inner, lines) if is_open or is_rule else inner
    elif token.type in ("definition", "hr"):
        yield from span


def _code(span: range, lines: Sequence[str]) -> Iterator[int]:
    """The lines of a doubtful block, but for its paragraphs that read as prose."""
    for _, group in groupby(span, key=lambda number: bool(lines[number].strip())):
        numbers = list(group)
        text = "\n".join(lines[number] for number in numbers)
        if _SIGN_OF_CODE.search(text) or not _SIGN_OF_PROSE.search(text):
            yield from numbers
