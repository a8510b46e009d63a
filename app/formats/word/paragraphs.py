"""A Word paragraph's runs, as a segment."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from docx.oxml.ns import qn

from ...text.segments import Mark, MarkKind, Segment, plain, tidied
from .elements import PROPERTIES, Element, R, T, content_of, is_code, is_filled, is_set, tags, value

_ASIDE = ("point", "break")
_INDEX = re.compile(r"[\d,()\[\]*†‡+−–-]+")  # a power, or a citation's number
_ORDINAL_ENDINGS = ("st", "nd", "rd", "th")
_FIELD, _INSTRUCTION = tags("fldChar instrText")
_HOLDERS = tags("hyperlink ins moveTo sdt smartTag customXml dir bdo")
_BREAKS = tags("br cr tab ptab")
_WORDS = (*tags("sym object fldSimple sdt ruby pgNum"), qn("m:oMath"), qn("m:oMathPara"))
_STALE = tags("proofErr lastRenderedPageBreak softHyphen")  # they describe the source's words
_UNSEEN = tags("lang noProof rtl cs")  # properties in which runs that look alike may differ


@dataclass(frozen=True, slots=True)
class RunChild:
    """A child of a run, with that run, or an element that stands between runs."""

    element: Element
    run: Element = None

    @property
    def text(self) -> str | None:
        """Its prose, if it is that."""
        if self.run is None or is_set(self.run, "w:vanish") or is_code(self.run, "w:rStyle"):
            return None
        if self.element.tag == qn("w:noBreakHyphen"):
            return "-"
        return (self.element.text or "") if self.element.tag == T else None

    @property
    def raised(self) -> str:
        """Its text, if that is a superscript."""
        text = self.text
        return text if text and value(self.run, "w:vertAlign") == "superscript" else ""

    @property
    def field_step(self) -> str | None:
        """`begin`, `separate` or `end`."""
        return self.element.get(qn("w:fldCharType")) if self.element.tag == _FIELD else None


@dataclass(frozen=True, slots=True)
class Styled:
    """The source of an `open` mark."""

    model: Element  # a run that looks as the text within does
    holder: Element = None  # a link, an insertion or a content control that is around it
    before: Sequence[RunChild] = ()


@dataclass(slots=True)
class _Stretch:
    """Text that looks alike, or marks, which have no look."""

    items: Segment
    look: bytes | None = None
    model: Element = None


@dataclass(slots=True)
class Paragraph:
    """A paragraph's segment, and the marks before and after it, which stay there."""

    element: Element
    model: Element
    segment: Segment
    before: Segment
    after: Segment


def read_paragraph(element: Element) -> Paragraph | None:
    if is_code(element, "w:pStyle") or any(map(is_filled, element.iterancestors(qn("w:sdt")))):
        return None
    items, model = _segment(list(_pieces(element)))
    if not _has_prose(items):
        return None
    inner = [at for at, it in enumerate(items) if isinstance(it, str) or it.kind not in _ASIDE]
    start, end = inner[0], inner[-1] + 1
    return Paragraph(element, model, items[start:end], items[:start], items[end:])


def _has_prose(items: Segment) -> bool:
    return any(isinstance(item, str) and item.strip() for item in items)


def _pieces(holder: Element) -> Iterator[RunChild]:
    for child in content_of(holder):
        parts = [RunChild(each, child) for each in child] if child.tag == R else [RunChild(child)]
        yield from (part for part in parts if part.element.tag not in (*PROPERTIES, *_STALE))


def _segment(pieces: Sequence[RunChild]) -> tuple[Segment, Element]:
    """The items, and a run with the plainest look that is common. Any other look is a tag."""
    stretches = _merged(_stretches(pieces))
    lengths = Counter[bytes | None]()
    for each in stretches:
        lengths[each.look] += 0 if each.look is None else 1 + len(plain(each.items).strip())
    common = [look for look, n in lengths.most_common() if look and 5 * n >= lengths.total()]
    usual = min(common, key=len, default=max(lengths, key=lengths.__getitem__, default=None))
    items: Segment = []
    for each in stretches:
        differs = each.look not in (None, usual)
        items += _tagged(Styled(each.model), each.items) if differs else each.items
    model = next((each.model for each in stretches if each.look == usual), None)
    return _with_points_joined(tidied(items)), model


def _tagged(span: Styled, items: Segment, after: Sequence[RunChild] = ()) -> Segment:
    return [Mark("open", span), *items, Mark("close", after)]


def _stretches(pieces: Sequence[RunChild]) -> Iterator[_Stretch]:
    ends, at = _field_ends(pieces), 0
    while at < len(pieces):
        piece, end = pieces[at], ends.get(at, at) + 1
        if end > at + 1:
            yield _Stretch(_field(pieces[at:end]))
        elif (text := piece.text) in ("", " "):  # its look would be a tag around no word
            yield _Stretch([text])
        elif text and (item := _within_word(piece)):
            yield _Stretch([item])
        elif text and not (text.isspace() and is_set(piece.run, "w:u")):  # a form's blank
            yield _Stretch([text], _look(piece.run), piece.run)
        elif piece.element.tag in _HOLDERS and not is_filled(piece.element):
            items, model = _segment(list(_pieces(piece.element)))
            if _has_prose(items):
                yield _Stretch(_tagged(Styled(model, piece.element), items))
            else:
                yield _Stretch([_mark([piece])])
        else:
            yield _Stretch([_mark([piece])])
        at = end


def _within_word(piece: RunChild) -> str | Mark | None:
    """What stands for a raised part of a word, whose tag would spread to all of it."""
    raised = piece.raised
    if _INDEX.fullmatch(raised):
        return Mark("point", [piece])
    return raised if raised in _ORDINAL_ENDINGS else None


def _field_ends(pieces: Sequence[RunChild]) -> dict[int, int]:
    """Where each outermost field that is whole among these ends. A table of contents is not."""
    ends, begun = {}, []
    for at, piece in enumerate(pieces):
        if piece.field_step == "begin":
            begun.append(at)
        elif piece.field_step == "end" and begun:
            ends[begun.pop()] = at
    return ends


def _field(pieces: Sequence[RunChild]) -> Segment:
    """A link's text is prose. Any other field's is Word's to compute."""
    steps = [piece.field_step for piece in pieces]
    start = steps.index("separate") + 1 if "separate" in steps else len(pieces)
    code = "".join(it.element.text or "" for it in pieces[:start] if it.element.tag == _INSTRUCTION)
    if (
        code.split()[:1] == ["HYPERLINK"]
        and "begin" not in steps[1:start]
        and steps.count("begin") < 9
    ):
        items, model = _segment(pieces[start:-1])
        if _has_prose(items):
            return _tagged(Styled(model, before=pieces[:start]), items, pieces[-1:])
    return [_mark(pieces)]


def _mark(pieces: Sequence[RunChild]) -> Mark:
    element, run = pieces[0].element, pieces[0].run
    hidden = element.tag in tags("del moveFrom") or (run is not None and is_set(run, "w:vanish"))
    floats = element.tag not in _WORDS and element.find(f".//{qn('w:txbxContent')}") is not None
    texts = [] if hidden or floats else [t for it in pieces for t in it.element.iter(T)]
    text = "".join(each.text or "" for each in texts)
    in_line = element.tag in _WORDS or element.find(qn("wp:inline")) is not None
    kind: MarkKind = "word" if text or (in_line and not hidden) else "point"
    return Mark("break" if element.tag in _BREAKS else kind, pieces, text)


def _look(run: Element) -> bytes:
    """What is equal in runs that a reader cannot tell apart."""
    properties = () if run.rPr is None else run.rPr.iterdescendants("{*}*")
    described = (
        (each.tag, sorted(item for item in each.items() if item[0] != qn("w:hint")))
        for each in properties
        if each.tag not in _UNSEEN
    )
    return repr([each for each in described if each != (qn("w:rFonts"), [])]).encode()


def _merged(stretches: Iterable[_Stretch]) -> list[_Stretch]:
    """Stretches of one look are one, even with points or a space of another look between."""
    merged: list[_Stretch] = []
    between: list[_Stretch] = []
    for each in stretches:
        if all(
            it.kind == "point" if isinstance(it, Mark) else it in ("", " ") for it in each.items
        ):
            between.append(each)
            continue
        if merged and each.look is not None and each.look == merged[-1].look:
            merged[-1].items += [item for one in (*between, each) for item in one.items]
        else:
            merged += [*between, each]
        between = []
    return merged + between


def _with_points_joined(items: Segment) -> Segment:
    joined: Segment = []
    for is_point, group in groupby(items, lambda it: isinstance(it, Mark) and it.kind == "point"):
        if is_point:
            joined.append(
                Mark("point", [p for it in group if isinstance(it, Mark) for p in it.source])
            )
        else:
            joined += group
    return joined
