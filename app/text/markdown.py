"""A text's Markdown blocks, as a CommonMark parser finds them: which lines are not prose.

Any text is read so, since nothing says whether it is Markdown. Plain text also has indented
paragraphs and rules of tildes, so a block that may be one of those is judged by its words.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal

import regex
from markdown_it import MarkdownIt
from markdown_it.token import Token

LineKind = Literal["prose", "copied", "heading", "table row"]

_PARSER = MarkdownIt("commonmark", {"inline_definitions": True}).enable("table").disable("inline")
# A quotation ends with its marks. Looking for lazy lines beyond them takes quadratic time.
_PARSER.block.ruler.push(
    "unquoted", lambda state, *_: state.parentType == "blockquote", {"alt": ["blockquote"]}
)
# YAML or TOML, which opens with a key or a comment. Two rules with prose between them do not.
_FRONT_MATTER = regex.compile(
    r"(---|\+\+\+)[ \t]*\n(?=(?:[ \t]*(?:#.*)?\n)*+(?:\[|[\w\"'.-]+[ \t]*[:=]))"
    r"(?:.*\n)*?(?:\1|\.\.\.)[ \t]*(?=\n|\Z)"
)
_RAW_HTML = regex.compile(r"\s*<(?:[!?]|(?:pre|script|style|textarea)\b)", regex.IGNORECASE)
_ONLY_TAGS = regex.compile(r"[\s>]*+(?:</?[a-zA-Z][^<>]*+>\s*+)++")
_SIGN_OF_CODE = regex.compile(r"[={}<\\`~]|\w_\w|\w\(|\$(?!\d)|\s--\w|//|^\s*#", regex.MULTILINE)
_SIGN_OF_PROSE = regex.compile(
    r"\A\P{L}*+(?:\p{Lu}[\p{Ll} '’]|\p{Lo})|\p{L}\p{Sentence_Terminal}[\p{Pe}\p{Pf}\"']*\s*\Z"
)


def line_kinds(lines: Sequence[str]) -> list[LineKind]:
    """The kind of each line. The lines have no line breaks."""
    kinds: list[LineKind] = ["prose"] * len(lines)
    source = "\n".join(lines).removeprefix("\ufeff")
    if front := _FRONT_MATTER.match(source):
        count = front[0].count("\n") + 1
        kinds[:count] = ["copied"] * count
        source = "\n" * (count - 1) + source[front.end() :]
    for token in _PARSER.parse(source):
        if token.map:
            for number, kind in _kinds(token, range(*token.map), lines):
                kinds[number] = kind
    return kinds


def _kinds(token: Token, span: range, lines: Sequence[str]) -> Iterator[tuple[int, LineKind]]:
    if token.type == "tr_open":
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
