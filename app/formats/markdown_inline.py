"""The content of a Markdown block: its pieces, and the writing of their translation.

Whether a sign is markup depends on its neighbours, which a translation changes. So what is written
is read back, and only what was misread is escaped or spelled in another way.
"""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby
from typing import Any, NamedTuple, cast

import regex
from markdown_it import MarkdownIt, rules_inline
from markdown_it.common.utils import normalizeReference, unescapeAll
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from ..text.segments import Mark, Passage, Segment, plain, tidied
from . import html
from .pieces import Escapes, PieceKind, SourcePiece, closers, core, has_prose, runs

_ESCAPES = Escapes(regex.compile(r"(\\[!-/:-@\[-`{-~]|&#?[a-zA-Z0-9]{1,31};)"), unescapeAll)
_TEXT = regex.compile(r"(?:[^\\`*_~\[\]!<&${ ]| (?! \n))++")
_ATTRIBUTES = regex.compile(r"\{(?::|\ ?[#.]|\ ?[\w-]++=)[^{}\n]{0,200}+\}")
_WHOLE = regex.compile(
    rf"""(?P<break> (?: \ \  | \\ ) \n \ *+ )
    | (?P<point> \[\^[^\s\[\]]{{1,100}}+\] (?!\() )
    | (?P<edge> {_ATTRIBUTES.pattern} \Z )
    | \[\[ [^\[\]\n]{{1,200}}+ \]\] (?![(\[])
    | <[a-zA-Z][a-zA-Z\d+.-]{{1,31}}+:[^\s<>]*+> | <[\w.+-]++@[a-zA-Z\d.-]++>
    | \$\$ [^$`]++ \$\$ | \$`[^`]++`\$
    | (?<![a-zA-Z\d$]) \$ (?!\s) (?:(?!\]\()[^$`\n])++ (?<![\s\\]) \$ (?![a-zA-Z\d])
    | \\\( (?=[^()\n]{{0,200}}?(?:[=^_]|\\\w)) (?:(?!\\[()]).)++ \\\)
    | {html.TEMPLATE}""",
    regex.VERBOSE,
)
# Neither an address's underscores nor the spaces of a template in a destination are Markdown's.
_OPAQUE = regex.compile(
    rf"https?://[\w./#?=&%~+:@-]*[^\W_]|\]\((?:{html.TEMPLATE}|[^\s()\[\]])++", regex.ASCII
)
_HIDDEN = regex.compile(r" |(?<![^\W_])_|_(?![^\W_])")
_LABEL = regex.compile(r"\]\[(\p{L}[^\[\]]{1,100}+)\](?![(\[])")

_SHORT_REFERENCE = regex.compile(r"\](?:\[\])?+(?![(\[])")
_TAGS = {"*": "em", "_": "em", "**": "strong", "__": "strong", "~~": "del"}
# The signs of text to escape: always, once something was misread, and once the block was changed.
_ALWAYS = r"""\\(?![^\W_]) | <(?![\s\d=]) | &(?=\#?\w+;) | (?<![^\W_])_ | _(?![^\W_])
    | (?<=\{)[{%\#:.] | \{\Z"""
_DOUBTFUL = r"| [][`~$*<] | !\Z | \A[({]"
_STARTS_BLOCK = r"""| (?<=(?:\A|\n)[ \t]*) [-+*>\#=|:~`!?\[] | \#\Z
    | [.)] (?<=(?:\A|\n)[ \t]*\d{1,9}.) (?!\S)"""
# A backslash before one of these is lost on older parsers, on templates, or on an open code span.
_ENTITIES = {"<": "&lt;", "&": "&amp;", "{": "&#123;", "`": "&#96;"}
_MOST_ATTEMPTS = 7


class Place(NamedTuple):
    """What some content depends on, outside itself."""

    env: dict[str, Any]  # the parser's, with the definitions of links
    fits: Callable[[str], bool]  # whether the block would be the same with this content
    is_cell: bool


class _Markup(NamedTuple):
    """A mark's source."""

    spellings: tuple[str, ...]  # the source's own, and then safer ones
    key: int  # the same for both ends of a pair, which change their spelling together
    is_parsed: bool  # a placeholder is text to Markdown


def inline_passages(text: str, place: Place) -> Iterator[Passage]:
    """The passages of a block's content. Each spans the tags around its segment too."""
    for run in runs(list(_paired(text, _pieces(text, place.env)))):
        start, end, inner = run[0].start, run[-1].end, core(run)
        items, spelled = _items(text, run), _ESCAPES.spellings(text, run)
        if place.is_cell:
            spelled["|"] = "\\|"
        elif "|" not in plain(items):
            spelled["|"] = "&#124;"  # even an escaped bar makes a table of an underlined heading
        outside = "x" * (start > 0), "x" * (end < len(text))
        ends = items[: inner.start], items[inner.stop :]
        write = _Writer(place, text[start:end], outside, ends, spelled).write
        yield Passage(start, end, tidied(items[inner]), write)


def _whole(state: StateInline, silent: bool) -> bool:
    """The rule for plain text, and for what is copied whole."""
    kind, at = "text", state.pos
    if not (found := _TEXT.match(state.src, at, state.posMax)):
        found = _WHOLE.match(state.src, at, state.posMax)
        if not found or found[0].count("`") % 2:  # code binds more tightly
            return False
        kind = found.lastgroup or "word"
    if not silent:
        state.push(kind, "", 0).content = found[0]
    state.pos = found.end()
    return True


def _measured(rule: Callable[[StateInline, bool], bool], state: StateInline, silent: bool) -> bool:
    """A stock rule, whose last token is made to say where it ends."""
    count = len(state.tokens)
    if not rule(state, silent):
        return False
    if len(state.tokens) > count:
        if attributes := _ATTRIBUTES.match(state.src, state.pos, state.posMax):
            state.pos = attributes.end()
        state.tokens[-1].meta["end"] = state.pos
    return True


_PARSER = MarkdownIt("commonmark", {"maxNesting": 6}).enable("strikethrough")
_PARSER.disable(["newline", "autolink", "fragments_join"])
_PARSER.inline.ruler.at("text", _whole)
_PARSER.inline.ruler.at("backticks", partial(_measured, rules_inline.backtick))
_PARSER.inline.ruler.at("link", partial(_measured, rules_inline.link))
_PARSER.inline.ruler.at("image", partial(_measured, rules_inline.image))


def _pieces(text: str, env: dict[str, Any]) -> Iterator[SourcePiece]:
    """The pieces as the parser finds them. All markup is named, and Markdown's own by a sign."""
    source = _OPAQUE.sub(lambda found: _HIDDEN.sub("x", found[0]), text)
    # The definition for `[text][label]` may be in another part of the document, or a generator's.
    assumed = {normalizeReference(each): {"href": "", "title": ""} for each in _LABEL.findall(text)}
    env = {"references": ChainMap(assumed, env["references"])}
    return _flat(text, _PARSER.inline.parse(source, _PARSER, env, []), 0)


def _flat(text: str, tokens: Sequence[Token], origin: int) -> Iterator[SourcePiece]:
    at = origin
    for token in tokens:
        start, at = at, at + (len(token.markup or token.content) or token.type == "link_open")
        if "end" in token.meta:
            at = origin + token.meta["end"]
        if token.type == "image":
            yield SourcePiece("open", start, start + 2, "[")
            yield from _flat(text, token.children or [], start + 2)
            yield SourcePiece("close", start + 2 + len(token.content), at, "[")
        elif token.nesting:
            yield SourcePiece(
                "open" if token.nesting > 0 else "close", start, at, token.markup or "["
            )
        elif token.type in ("text", "text_special"):
            yield SourcePiece("text", start, at)
        elif token.type in ("break", "point", "edge"):
            yield SourcePiece(cast(PieceKind, token.type), start, at, "^")
        elif (tag := html.token(text[start:at])).end == at - start and ":" not in tag.name:
            seen = token.content if token.type == "code_inline" else tag.seen
            yield tag._replace(start=start, end=at, name=tag.name or "`", seen=seen)
        else:
            yield SourcePiece("word", start, at, "`", text[start:at].strip("<>"))


def _paired(text: str, found: Iterator[SourcePiece]) -> Iterator[SourcePiece]:
    """The pieces, well nested. A tag that is not closed, as `<name>`, is a word."""
    row: list[SourcePiece] = []
    for is_text, group in groupby(found, key=lambda piece: piece.kind == "text"):
        run = list(group)
        row += _ESCAPES.read(text, run[0].start, run[-1].end) if is_text else run
    closer = _matched(row)
    at, paired = 0, {*closer, *closer.values()}
    while at < len(row):
        piece = row[at]
        if at in closer and (one := _as_one(row, at, closer[at])):
            piece, at = one, closer[at]
        elif piece.kind in ("open", "close") and at not in paired:
            piece = piece._replace(kind="word", seen=text[piece.start : piece.end])
        yield piece
        at += 1


def _matched(row: list[SourcePiece]) -> dict[int, int]:
    """The index of each pair's end. A block's tag, and a pair around an edge, are made edges."""
    closer: dict[int, int] = {}
    opened: list[int] = []
    edge = -1
    for at, piece in enumerate(row):
        is_kept = piece.kept or (opened and row[opened[-1]].name == piece.name)
        if piece.kind == "edge" or (html.is_block(piece) and not is_kept):
            row[at], edge = piece._replace(kind="edge"), at
        elif piece.kind == "open":
            opened.append(at)
        elif piece.kind == "close":
            while not piece.name[0].isalpha() and row[opened[-1]].name != piece.name:
                opened.pop()  # Markdown's own pairs are sure
            if opened and row[opened[-1]].name == piece.name:
                if (first := opened.pop()) > edge or row[first].kept:
                    closer[first] = at
                else:
                    row[first], row[at] = (row[end]._replace(kind="edge") for end in (first, at))
    return closer


def _as_one(row: Sequence[SourcePiece], first: int, last: int) -> SourcePiece | None:
    """The one piece that a pair is, if it has nothing to translate."""
    whole = row[first]._replace(end=row[last].end)
    if whole.kept or (whole.name == "[" and not has_prose(row[first:last])):
        return whole._replace(kind="word", seen="".join(each.seen for each in row[first:last]))
    is_point = html.is_point(whole.name, row[first + 1 : min(last, first + 9)])
    return whole._replace(kind="point") if is_point else None


def _items(text: str, run: Sequence[SourcePiece]) -> Segment:
    """An item for each piece."""
    openers = {last: first for first, last in closers(run).items()}
    items: Segment = []
    for at, piece in enumerate(run):
        if piece.kind == "text" or piece.kind == "edge":
            items.append(piece.seen)
            continue
        source, opener = text[piece.start : piece.end], run[openers.get(at, at)]
        spellings: tuple[str, ...] = (source,)
        if piece.kind in ("word", "point"):
            spellings = (source, f" {source} ")
        elif tag := _TAGS.get(piece.name):
            stars = [source.replace("_", "*")] * ("_" in source)
            spellings = (source, *stars, f"<{tag}>" if piece.kind == "open" else f"</{tag}>")
        elif short := _SHORT_REFERENCE.match(source):  # its text was its label
            spellings = (f"][{text[opener.end : piece.start]}]{source[short.end() :]}",)
        markup = _Markup(spellings, opener.start, piece.name != "")
        items.append(Mark(piece.kind, markup, piece.seen))
    return items


class _Writer(NamedTuple):
    """The way to write one passage."""

    place: Place
    source: str
    outside: tuple[str, str]  # a letter for each side on which the block goes on
    ends: tuple[Segment, Segment]  # what stands around the segment
    spelled: dict[str, str]

    def write(self, translation: Segment) -> str:
        """The plainest spelling that reads back as it was meant, or else the source."""
        items = tidied([*self.ends[0], *translation, *self.ends[1]])
        careful = any(self.outside)  # a sign could pair with one in the rest of the block
        misfits = 0  # after one, the starts of lines are escaped; after two, there is one line
        steps: Counter[int] = Counter()
        for _ in range(_MOST_ATTEMPTS if plain(items).strip() else 0):
            signs = _ALWAYS + _DOUBTFUL * careful + _STARTS_BLOCK * (misfits > 0)
            parts = [self._part(item, signs, steps, misfits > 1) for item in items]
            written = "".join(parts)
            has_strays, lost = self._misread(items, parts)
            if has_strays or lost:
                steps.update(lost if careful else ())
                careful = True
            elif self.place.fits(written.join(self.outside)):
                return written
            else:
                misfits += 1
        return self.source

    def _part(self, item: str | Mark, signs: str, steps: Counter[int], one_line: bool) -> str:
        if isinstance(item, str):
            part = regex.sub(rf"(?x) (?P<must> {signs} ) | [^\w\ ]", self._escaped, item)
        elif one_line and item.kind == "break":
            part = "<br>"
        else:
            part = item.source.spellings[: steps[item.source.key] + 1][-1]
        return regex.sub(r"\n *+", " ", part) if one_line else part

    def _escaped(self, found: "regex.Match[str]") -> str:
        sign = found[0]
        if not found["must"]:
            return self.spelled.get(sign, sign)
        if sign == "\\" and self.place.is_cell:  # even a doubled one escapes the bar after it
            return "&#92;"
        return _ENTITIES.get(sign, "\\" + sign)

    def _misread(self, items: Segment, parts: list[str]) -> tuple[bool, set[int]]:
        """Whether text has become markup, and the keys of the marks that have ceased to be."""
        found = {p.start: p for p in _pieces("".join(parts), self.place.env) if p.kind != "text"}
        text, lost = [], set()
        for item, part, end in zip(items, parts, accumulate(map(len, parts)), strict=True):
            if isinstance(item, str) or not item.source.is_parsed:
                text.append(part)
                continue
            text.append(" " * len(part))
            piece = found.get(end - len(part.lstrip(" ")))
            is_exact = piece and (piece.kind, piece.end) == (item.kind, end)
            if item.kind != "break" and not (is_exact if item.kind in ("open", "close") else piece):
                lost.add(item.source.key)
        unmarked = "".join(text)
        return any(unmarked[p.start : p.end].strip() for p in found.values()), lost
