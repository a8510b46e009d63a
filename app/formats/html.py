"""HTML, as a format. It is read as a row of tags and text, so that no byte has to be rebuilt.

`html.parser` gives no end offsets, knows no templates, and takes quadratic time on unclosed tags.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from html import unescape

import regex
from markdown_it.common.html_blocks import block_names

from ..text.placeholders import ICU_MESSAGE
from ..text.segments import TRADEMARK, Mark, Passage, Segment, tidied
from .pieces import Escapes, SourcePiece, core, has_prose, runs

_RAW = {"script", "style", "textarea", "xmp", "iframe", "noembed", "title"}  # these hold no tags
_BLOCKS = {*block_names, *_RAW, "pre", "button", "select", "datalist", "hgroup", "meta"}
_BLOCKS |= {"noscript", "template", "audio", "video", "canvas", "object"}
_KEPT = {*_RAW - {"title"}, "pre", "code", "kbd", "samp", "var", "tt", "svg", "math", "rt", "rp"}
_VOID = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source"}
_VOID |= {"param", "track", "wbr"}
_POINTS = {"wbr", "source", "area", "rt", "rp"}
_ENDED_BY = {"p": _BLOCKS, "li": {"li"}, "tr": {"tr"}, "option": {"option", "optgroup"}}
_ENDED_BY |= {name: {"dt", "dd"} for name in ("dt", "dd")}
_ENDED_BY |= {name: {"td", "th", "tr"} for name in ("td", "th")}

# None runs past the next of its kind, and a tag always matches, so no search is made twice.
_TEMPLATES = r"""
    \{\{ (?:(?!\{\{).){0,1000}? \}\}\}? | \{% (?:(?!\{%).){0,1000}? %\}
  | \{\# (?:(?!\{\#).){0,1000}? \#\} | <% (?:(?!<%).)*? %> | <\?(?:php|=|\s) (?:(?!<\?).)*? \?>"""
TEMPLATE = f"(?sx:{_TEMPLATES}|{ICU_MESSAGE})"
_TOKEN = regex.compile(
    rf"""(?P<template>{TEMPLATE})
    | <!-- (?: -?> | .*? (?:--!?>|\Z) ) | <!\[CDATA\[ .*? (?:\]\]>|\Z)
    | < (?P<closes>/)? (?P<name> [a-zA-Z][^\s/>{{]*+ )
      (?: {TEMPLATE} | (?P<empty>/(?=>)) | [^>=]
        | =\s*+ (?: "(?:{TEMPLATE}|[^"])*+"? | '(?:{TEMPLATE}|[^'])*+'? | (?:{TEMPLATE}|[^\s>])*+ )
      )*+ >?
    | <[!?/] [^>]*+ >?""",
    regex.VERBOSE | regex.DOTALL,
)
_STATEMENT = regex.compile(
    r"\{[%#]|\{\{[-~\s]*+(?:[#/^!<%]|(?:if|else|end|range|with)\b)|<%(?![=-])|<\?(?!=|php\s+echo)"
)
# A comment within a sentence, unless it is a directive, such as `<!--[if IE]>` or `<!-- /ko -->`.
_REMARK = regex.compile(r"<!--\s*+(?![\[#/<]|ko\s|wp:)[^<>]*+>")
# The text of these is the name of a glyph.
_ICON = regex.compile(r"""<(?:mat-icon\b|[^>]*?["'\s=]material-(?:icons|symbols)\b)""")
_ATTRIBUTE = regex.compile(r"""([^\s=/>]++)(?:\s*+=\s*+(?|"([^"]*+)|'([^']*+)|([^\s>]*+)))?""")
# The digits are counted, since `unescape` raises on a number with thousands.
_ENTITIES = Escapes(
    regex.compile(r"(&(?:#[0-9]{1,8}|#[xX][0-9a-fA-F]{1,8}|[a-zA-Z][a-zA-Z0-9]{1,31});?)"), unescape
)
_STARTS_TEMPLATE = regex.compile(r"\{(?=[{%#]|\Z)")


def passages(text: str) -> list[Passage]:
    """Each run of text and inline tags, between the tags of blocks."""
    return gathered(text, list(pieces(text)))


def gathered(text: str, row: Sequence[SourcePiece]) -> list[Passage]:
    """The passages among these pieces of a text."""
    found = []
    for run in runs(_paired(text, row)):
        part = run[core(run)]
        spelled = {"&": "&amp;", "<": "&lt;", ">": "&gt;"} | _ENTITIES.spellings(text, part)
        write = partial(_written, str.maketrans(spelled))
        segment = tidied(_item(text, piece) for piece in part)
        found.append(Passage(part[0].start, part[-1].end, segment, write))
    return found


def pieces(text: str) -> Iterator[SourcePiece]:
    """The whole text, in which an element that is not to be translated is one piece."""
    tokens, at = list(_tokens(text)), 0
    around: Counter[str] = Counter()
    while at < len(tokens):
        piece, at = tokens[at], at + 1
        if piece.kept:
            at = _element_end(tokens, at, around)
            piece = _element(text, piece, tokens[at - 1])
        elif piece.name in _BLOCKS:
            around[piece.name] = max(0, around[piece.name] + (-1 if piece.kind == "close" else 1))
        yield piece._replace(kind="edge") if is_block(piece) else piece


def _element(text: str, first: SourcePiece, last: SourcePiece) -> SourcePiece:
    """A kept element. One with no end tag must not move, or it would take in what it passed."""
    whole = partial(SourcePiece, start=first.start, end=last.end, name=first.name)
    if first.name in _POINTS:
        return whole("point")
    if (last.kind, last.name) != ("close", first.name) or is_block(first):
        return whole("edge")
    if _ICON.match(text, first.start, first.end):
        return whole("point")
    bare = _TOKEN.sub(lambda found: found["template"] or "", text[first.start : last.end])
    return whole("word", seen=_ENTITIES.decoded(bare))


def is_block(piece: SourcePiece) -> bool:
    """Whether it is a tag that no sentence runs through."""
    return piece.name in _BLOCKS


def _tokens(text: str) -> Iterator[SourcePiece]:
    at = 0
    while found := _TOKEN.search(text, at):
        if at < found.start():
            yield SourcePiece("text", at, found.start())
        yield (piece := _token(found))
        at = piece.end
        if piece.kind == "open" and piece.name in _RAW:
            closing = regex.compile(rf"(?i)</{piece.name}[\s/>]|\Z").search(text, at)
            assert closing  # it can be the end
            yield SourcePiece("text", piece.end, at := closing.start())
    if at < len(text):
        yield SourcePiece("text", at, len(text))


def token(source: str) -> SourcePiece:
    """The tag, comment or template that the source starts with. Anything else is a word."""
    found = _TOKEN.match(source)
    return _token(found) if found else SourcePiece("word", 0, len(source), seen=source)


def _token(found: "regex.Match[str]") -> SourcePiece:
    name = (found["name"] or "").lower()
    piece = partial(SourcePiece, start=found.start(), end=found.end(), name=name)
    if _REMARK.match(found[0]):
        return piece("point")
    if not name:  # a template's statements must stay in their order
        is_word = found["template"] and not _STATEMENT.match(found[0])
        return piece("word", seen=found[0]) if is_word else piece("edge")
    if name in _VOID or found["empty"]:
        return piece("break" if name == "br" else "point" if name in _POINTS else "word")
    if found["closes"]:
        return piece("close")
    attributes = dict(_ATTRIBUTE.findall(found[0].lower()))
    refuses = attributes.get("translate") == "no"
    refuses |= "notranslate" in attributes.get("class", "").split()
    return piece("open", kept=refuses or name in _KEPT or bool(_ICON.match(found[0])))


def _element_end(tokens: Sequence[SourcePiece], first: int, around: Counter[str]) -> int:
    """The index after the element whose content starts at `first`. It may have no end tag."""
    name = tokens[first - 1].name
    inside: Counter[str] = Counter()
    for at in range(first, len(tokens)):
        each = tokens[at]
        if each.kind == "open":
            in_list = any(inside[holder] for holder in ("ul", "ol", "dl", "table"))
            if each.name in _ENDED_BY.get(name, ()) and not in_list:
                return at
            inside[each.name] += 1
        elif each.kind == "close":
            if inside[each.name]:
                inside[each.name] -= 1
            elif each.name == name or around[each.name]:
                return at + (each.name == name)
    return len(tokens)


def _paired(text: str, row: Sequence[SourcePiece]) -> list[SourcePiece]:
    """The pieces, of which a tag is an edge unless it is closed in order within its block."""
    out: list[SourcePiece] = []
    opened: list[int] = []
    for piece in row:
        if piece.kind == "text":
            out += _ENTITIES.read(text, piece.start, piece.end)
        elif piece.kind == "close" and opened and out[opened[-1]].name == piece.name:
            first = opened.pop()
            out[first] = out[first]._replace(kind="open")
            if is_point(piece.name, out[first + 1 : first + 9]):
                out[first:] = [SourcePiece("point", out[first].start, piece.end, piece.name)]
            else:
                out.append(piece)
        elif piece.kind == "open":
            opened.append(len(out))
            out.append(piece._replace(kind="edge"))
        elif piece.kind in ("close", "edge"):
            opened.clear()
            out.append(piece._replace(kind="edge"))
        else:
            out.append(piece)
    return out


def is_point(name: str, inner: Sequence[SourcePiece]) -> bool:
    """Whether an element is an anchor, an icon or a footnote's number, by its first 8 pieces."""
    if name == "sup" and len(inner) < 8 and not has_prose(inner):
        return not any(TRADEMARK.match(each.seen) for each in inner)
    return len(inner) < 2 and all(each.kind == "point" for each in inner)


def _item(text: str, piece: SourcePiece) -> str | Mark:
    if piece.kind == "text" or piece.kind == "edge":
        return piece.seen
    return Mark(piece.kind, text[piece.start : piece.end], piece.seen)


def _written(spelled: dict[int, str], translation: Segment) -> str:
    return "".join(
        _STARTS_TEMPLATE.sub("&#123;", item.translate(spelled))
        if isinstance(item, str)
        else item.source
        for item in tidied(translation)
    )
