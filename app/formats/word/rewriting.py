"""A translation, as the runs of the paragraph that it came from."""

import re
from collections.abc import Sequence
from copy import copy, deepcopy
from itertools import groupby
from unicodedata import bidirectional

from docx.oxml.ns import qn
from lxml import etree

from ...text.segments import Mark, Segment, plain
from ..files import Language
from .elements import PROPERTIES, VALUE, Element, R, T, content_of, tags
from .paragraphs import Paragraph, RunChild, Styled

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_EAST_ASIAN = ("Hans", "Hant", "Jpan", "Kore")
_LOOSE = tags("footnoteReference endnoteReference t")
# What follows each of these among its siblings, as the schema orders them.
_AFTER_LANG = ("w:eastAsianLayout", "w:specVanish", "w:oMath", "w:rPrChange")
_AFTER_BIDI = (
    *("w:adjustRightInd", "w:snapToGrid", "w:spacing", "w:ind", "w:contextualSpacing"),
    *("w:mirrorIndents", "w:suppressOverlap", "w:jc", "w:textDirection", "w:textAlignment"),
    *("w:textboxTightWrap", "w:outlineLvl", "w:divId", "w:cnfStyle", "w:rPr", "w:sectPr"),
    "w:pPrChange",
)


def rewrite(paragraph: Paragraph, translation: Segment, target: Language) -> None:
    ordered = filter(_is_ordered, paragraph.segment)
    items = [next(ordered) if _is_ordered(item) else item for item in translation]
    within = [(_emptied(paragraph.element), paragraph.model)]
    for item in (*paragraph.before, *items, *paragraph.after):
        parent, model = within[-1]
        match item:
            case str(text):
                _add_text(parent, model, text, target)
            case Mark("open", Styled(own, holder, before)):
                _add_pieces(parent, [*before] if holder is None else [RunChild(holder)])
                inner = parent if holder is None else _emptied(holder)
                within.append((inner, model if own is None else own))
            case Mark(kind, pieces):
                _add_pieces(parent, pieces)
                if kind == "close":
                    within.pop()
    if target.right_to_left or _has_right_to_left(plain(paragraph.segment)):
        properties = paragraph.element.get_or_add_pPr()
        _set(properties, "w:bidi", _AFTER_BIDI).set(VALUE, str(int(target.right_to_left)))


def _is_ordered(item: str | Mark) -> bool:
    """Whether it may be an end of a bookmark, a comment or a field, which must not pass another."""
    pieces = item.source if isinstance(item, Mark) and item.kind == "point" else ()
    return any(piece.element.tag not in _LOOSE for piece in pieces)


def _emptied(holder: Element) -> Element:
    content = content_of(holder)
    for child in [each for each in content if each.tag not in PROPERTIES]:
        content.remove(child)
    return content


def _add_run(parent: Element, model: Element) -> Element:
    run = etree.SubElement(parent, R)
    if model is not None and model.rPr is not None:
        run.append(deepcopy(model.rPr))
    return run


def _add_pieces(parent: Element, pieces: Sequence[RunChild]) -> None:
    """The elements themselves move, so that a text box's paragraphs can still be rewritten."""
    for model, group in groupby(pieces, lambda piece: piece.run):
        (parent if model is None else _add_run(parent, model)).extend(it.element for it in group)


def _add_text(parent: Element, model: Element, text: str, target: Language) -> None:
    run = _add_run(parent, model)
    properties, right_to_left = run.get_or_add_rPr(), _has_right_to_left(text)
    properties._set_bool_val("rtl", right_to_left or None)
    for name in ("b", "i", "sz") if right_to_left else ():  # such text heeds only their twins
        own = properties.find(qn(f"w:{name}"))
        if own is not None and properties.find(qn(f"w:{name}Cs")) is None:
            own.addnext(twin := copy(own))
            twin.tag = qn(f"w:{name}Cs")
    slot = "bidi" if target.right_to_left else "eastAsia" if target.script in _EAST_ASIAN else "val"
    language = "-".join(filter(None, (target.code, target.region)))
    _set(properties, "w:lang", _AFTER_LANG).set(qn(f"w:{slot}"), language)
    etree.SubElement(run, T, {qn("xml:space"): "preserve"}).text = _NOT_XML.sub("", text)


def _set(properties: Element, name: str, successors: Sequence[str]) -> Element:
    if (found := properties.find(qn(name))) is not None:
        return found
    return properties.insert_element_before(properties.makeelement(qn(name)), *successors)


def _has_right_to_left(text: str) -> bool:
    return any(bidirectional(each) in ("R", "AL") for each in text)
