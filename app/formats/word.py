"""Word documents, as a format.

python-docx reads the XML. Its packages leave notes unread and refuse templates and macros, so the
archive is copied member by member, and only the parts that have text change.
"""

import io
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any
from unicodedata import bidirectional
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from docx.oxml.ns import nsmap, qn
from docx.oxml.parser import parse_xml
from lxml import etree

from ..errors import DatasetError
from ..text.segments import Mark, MarkKind, Segment, plain, tidied
from .files import MOST_TEXT, Document, Language, Translations

Element = Any

MOST_UNPACKED = 512_000_000  # bytes, pictures and all

_STORY = re.compile(
    r"wordprocessingml\.(?:(?:document|template)\.main|header|footer|footnotes|endnotes|comments)\+"
    r"|ms-word\.\w+\.macroEnabled\w*\.main"
)
_UNREAD = {"chart+xml": "charts", "diagramData+xml": "SmartArt", "/xhtml+xml": "embedded pages"}
# Strict Open XML has the same elements under another name.
_STRICT, _USUAL = b'"http://purl.oclc.org/ooxml/wordprocessingml/main"', f'"{nsmap["w"]}"'.encode()
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_CODE_STYLE = re.compile(r"(?:HTML|Source|Inline)?Code|Verbatim|SourceText|.*Preformatted")
_ASIDE = ("point", "break")
_EAST_ASIAN = ("Hans", "Hant", "Jpan", "Kore")


def _tags(names: str) -> tuple[str, ...]:
    return tuple(qn(f"w:{name}") for name in names.split())


_P, _R, _T, _VALUE, _FIELD, _INSTRUCTION = _tags("p r t val fldChar instrText")
_PROPERTIES = _tags("pPr rPr sdtPr sdtEndPr smartTagPr customXmlPr")
_HOLDERS = _tags("hyperlink ins moveTo sdt smartTag customXml dir bdo")
_BREAKS = _tags("br cr tab ptab")
_WORDS = (*_tags("sym object fldSimple sdt ruby pgNum"), qn("m:oMath"), qn("m:oMathPara"))
_STALE = _tags("proofErr lastRenderedPageBreak softHyphen")  # they describe the source's words
_UNSEEN = _tags("lang noProof rtl cs")  # properties in which runs that look alike may differ
_NOTES = _tags("footnoteReference endnoteReference")
# Content controls whose text Word takes from elsewhere.
_FILLED = (*_tags("dataBinding date dropDownList comboBox citation bibliography"), "{*}checkbox")
# What follows each of these among its siblings, as the schema orders them.
_AFTER_LANG = ("w:eastAsianLayout", "w:specVanish", "w:oMath", "w:rPrChange")
_AFTER_BIDI = (
    *("w:adjustRightInd", "w:snapToGrid", "w:spacing", "w:ind", "w:contextualSpacing"),
    *("w:mirrorIndents", "w:suppressOverlap", "w:jc", "w:textDirection", "w:textAlignment"),
    *("w:textboxTightWrap", "w:outlineLvl", "w:divId", "w:cnfStyle", "w:rPr", "w:sectPr"),
    "w:pPrChange",
)


@dataclass(frozen=True, slots=True)
class _Piece:
    """A child of a run, with that run, or an element that stands between runs."""

    element: Element
    run: Element = None

    @property
    def text(self) -> str | None:
        """Its prose, if it is that."""
        if self.run is None or _is_set(self.run, "w:vanish") or _is_code(self.run, "w:rStyle"):
            return None
        if self.element.tag == qn("w:noBreakHyphen"):
            return "-"
        return (self.element.text or "") if self.element.tag == _T else None

    @property
    def field_step(self) -> str | None:
        """`begin`, `separate` or `end`."""
        return self.element.get(qn("w:fldCharType")) if self.element.tag == _FIELD else None


@dataclass(frozen=True, slots=True)
class _Span:
    """The source of an `open` mark."""

    model: Element  # a run that looks as the text within does
    holder: Element = None  # a link, an insertion or a content control that is around it
    before: Sequence[_Piece] = ()


@dataclass(slots=True)
class _Stretch:
    """Text that looks alike, or marks, which have no look."""

    items: Segment
    look: bytes | None = None
    model: Element = None


@dataclass(slots=True)
class _Paragraph:
    """A paragraph's segment, and the marks before and after it, which stay there."""

    element: Element
    model: Element
    segment: Segment
    before: Segment = field(default_factory=list)
    after: Segment = field(default_factory=list)


def read(data: bytes, target: Language) -> Document:
    """Every paragraph of the body, the headers, the footers, the notes and the comments."""
    members = _unpacked(data)
    types = _content_types(members)
    stories = [name for name, kind in types.items() if _STORY.search(kind)]
    if not any(".main" in types[name] for name in stories):
        raise DatasetError("this archive is no Word document; save it from Word as .docx")
    if sum(len(members[name][1]) for name in stories) > MOST_TEXT:
        raise DatasetError(f"its text unpacks to more than {MOST_TEXT // 10**6} MB of XML")
    trees = {name: _parsed(name, members[name][1]) for name in stories}
    unread = {what for end, what in _UNREAD.items() for it in types.values() if it.endswith(end)}
    warnings = [f"the text in {what} is not translated" for what in sorted(unread)]
    if any(tree.find(f".//{qn('w:dataBinding')}") is not None for tree in trees.values()):
        warnings.append("text that Word fills in from the document's properties is not translated")

    paragraphs, places = [], []
    for name, tree in trees.items():
        part = name.rpartition("/")[2].removesuffix(".xml")
        for number, element in enumerate(tree.iter(_P), 1):
            if paragraph := _paragraph(element):
                paragraphs.append(paragraph)
                opening = " ".join(plain(paragraph.segment)[:40].split())
                places.append(f"{part}, paragraph {number} ({opening!r})")

    def write(translations: Translations) -> bytes:
        for paragraph, translation in zip(paragraphs, translations, strict=True):
            if translation and translation != paragraph.segment:
                _rewrite(paragraph, translation, target)
        with ZipFile(zipped := io.BytesIO(), "w") as archive:
            for name, (info, content) in members.items():
                archive.writestr(info, _xml(trees[name], content) if name in trees else content)
        return zipped.getvalue()

    return Document([each.segment for each in paragraphs], places, write, warnings)


def _unpacked(data: bytes) -> dict[str, tuple[ZipInfo, bytes]]:
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        if "EncryptedPackage".encode("utf-16-le") in data:
            raise DatasetError("it is encrypted; save it from Word without a password")
        raise DatasetError("it is in Word's old .doc format; save it as .docx")
    if not data.startswith(b"PK"):
        kind = "RTF" if data.startswith(b"{\\rtf") else "not an archive" if data else "empty"
        raise DatasetError(f"it is {kind}, so no Word document; save it from Word as .docx")
    try:
        with ZipFile(io.BytesIO(data)) as archive:
            infos = archive.infolist()
            if sum(info.file_size for info in infos) > MOST_UNPACKED:
                raise DatasetError(f"it unpacks to more than {MOST_UNPACKED // 10**6} MB")
            return {info.filename: (_header(info), _member(archive, info)) for info in infos}
    except (BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise DatasetError(f"it is damaged or cut short: {error}") from error


def _member(archive: ZipFile, info: ZipInfo) -> bytes:
    """No more is unpacked than the stated size. If that was a lie, the checksum fails."""
    if info.flag_bits & 1:
        raise DatasetError("it is encrypted; save it from Word without a password")
    if info.compress_type not in (ZIP_STORED, ZIP_DEFLATED):  # the others unpack without a bound
        raise BadZipFile(f"{info.filename} is compressed in a way that Word does not use")
    with archive.open(info) as file:
        return file.read(info.file_size + 1)


def _header(info: ZipInfo) -> ZipInfo:
    header = ZipInfo(info.filename)
    header.compress_type, header.external_attr = info.compress_type, info.external_attr
    return header


def _content_types(members: dict[str, tuple[ZipInfo, bytes]]) -> dict[str, str]:
    """Of each member. Their names are not fixed, and their letter case does not count."""
    if (listing := "[Content_Types].xml") not in members:
        return {}
    stated = {
        (each.get("PartName") or each.get("Extension", "")).lower(): each.get("ContentType", "")
        for each in _parsed(listing, members[listing][1][:MOST_TEXT]).iterchildren("{*}*")
    }
    named = {name: stated.get(f"/{name.lower()}") for name in members}
    if not any(".main" in (kind or "") for kind in named.values()):  # .NET's is the default type
        named |= {name: stated.get("xml") for name in members if name == "word/document.xml"}
    return {name: kind for name, kind in named.items() if kind}


def _parsed(name: str, content: bytes) -> Element:
    try:
        tree = parse_xml(content.replace(_STRICT, _USUAL))
    except etree.XMLSyntaxError as error:
        raise DatasetError(f"it is damaged: {name} is not valid XML: {error.msg}") from error
    if tree.getroottree().docinfo.doctype:
        raise DatasetError(f"it is damaged: {name} has a DOCTYPE, which Word refuses")
    return tree


def _xml(tree: Element, original: bytes) -> bytes:
    content: bytes = etree.tostring(tree, encoding="UTF-8", standalone=True)
    return content.replace(_USUAL, _STRICT) if _STRICT in original else content


def _property(element: Element, name: str) -> Element:
    properties = element[0] if len(element[:1]) and element[0].tag in _PROPERTIES else None
    return None if properties is None else properties.find(qn(name))


def _is_set(element: Element, name: str) -> bool:
    found = _property(element, name)
    return found is not None and found.get(_VALUE) not in ("0", "false", "off")


def _is_code(element: Element, style: str) -> bool:
    found = _property(element, style)
    return found is not None and _CODE_STYLE.match(found.get(_VALUE, "")) is not None


def _is_filled(element: Element) -> bool:
    properties = element.find(qn("w:sdtPr")) if element.tag == qn("w:sdt") else None
    return properties is not None and next(properties.iterchildren(*_FILLED), None) is not None


def _content(holder: Element) -> Element:
    inner = holder.find(qn("w:sdtContent")) if holder.tag == qn("w:sdt") else None
    return holder if inner is None else inner


def _paragraph(element: Element) -> _Paragraph | None:
    if _is_code(element, "w:pStyle") or any(map(_is_filled, element.iterancestors(qn("w:sdt")))):
        return None
    items, model = _segment(list(_pieces(element)))
    if not _has_prose(items):
        return None
    inner = [at for at, it in enumerate(items) if isinstance(it, str) or it.kind not in _ASIDE]
    start, end = inner[0], inner[-1] + 1
    return _Paragraph(element, model, items[start:end], items[:start], items[end:])


def _has_prose(items: Segment) -> bool:
    return any(isinstance(item, str) and item.strip() for item in items)


def _pieces(holder: Element) -> Iterator[_Piece]:
    for child in _content(holder):
        parts = [_Piece(each, child) for each in child] if child.tag == _R else [_Piece(child)]
        yield from (part for part in parts if part.element.tag not in (*_PROPERTIES, *_STALE))


def _segment(pieces: Sequence[_Piece]) -> tuple[Segment, Element]:
    """The items, and a run with the look of most of the text. Any other look is a tag."""
    stretches = _merged(_stretches(pieces))
    lengths = Counter[bytes | None]()
    for each in stretches:
        lengths[each.look] += 0 if each.look is None else 1 + len(plain(each.items).strip())
    usual = max(lengths, key=lengths.__getitem__, default=None)
    items: Segment = []
    for each in stretches:
        differs = each.look not in (None, usual)
        items += _tagged(_Span(each.model), each.items) if differs else each.items
    model = next((each.model for each in stretches if each.look == usual), None)
    return _with_points_joined(tidied(items)), model


def _tagged(span: _Span, items: Segment, after: Sequence[_Piece] = ()) -> Segment:
    return [Mark("open", span), *items, Mark("close", after)]


def _stretches(pieces: Sequence[_Piece]) -> Iterator[_Stretch]:
    ends, at = _field_ends(pieces), 0
    while at < len(pieces):
        piece, end = pieces[at], ends.get(at, at) + 1
        if end > at + 1:
            yield _Stretch(_field(pieces[at:end]))
        elif (text := piece.text) in ("", " "):  # its look would be a tag around no word
            yield _Stretch([text])
        elif text and not (text.isspace() and _is_set(piece.run, "w:u")):  # a form's blank
            yield _Stretch([text], _look(piece.run), piece.run)
        elif piece.element.tag in _HOLDERS and not _is_filled(piece.element):
            items, model = _segment(list(_pieces(piece.element)))
            if _has_prose(items):
                yield _Stretch(_tagged(_Span(model, piece.element), items))
            else:
                yield _Stretch([_mark([piece])])
        else:
            yield _Stretch([_mark([piece])])
        at = end


def _field_ends(pieces: Sequence[_Piece]) -> dict[int, int]:
    """Where each outermost field that is whole among these ends. A table of contents is not."""
    ends, begun = {}, []
    for at, piece in enumerate(pieces):
        if piece.field_step == "begin":
            begun.append(at)
        elif piece.field_step == "end" and begun:
            ends[begun.pop()] = at
    return ends


def _field(pieces: Sequence[_Piece]) -> Segment:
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
            return _tagged(_Span(model, before=pieces[:start]), items, pieces[-1:])
    return [_mark(pieces)]


def _mark(pieces: Sequence[_Piece]) -> Mark:
    element, run = pieces[0].element, pieces[0].run
    hidden = element.tag in _tags("del moveFrom") or (run is not None and _is_set(run, "w:vanish"))
    floats = element.tag not in _WORDS and element.find(f".//{qn('w:txbxContent')}") is not None
    texts = [] if hidden or floats else [t for it in pieces for t in it.element.iter(_T)]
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


def _is_ordered(item: str | Mark) -> bool:
    """Whether it may be an end of a bookmark, a comment or a field, which must not pass another."""
    pieces = item.source if isinstance(item, Mark) and item.kind == "point" else ()
    return any(piece.element.tag not in _NOTES for piece in pieces)


def _rewrite(paragraph: _Paragraph, translation: Segment, target: Language) -> None:
    ordered = filter(_is_ordered, paragraph.segment)
    items = [next(ordered) if _is_ordered(item) else item for item in translation]
    within = [(_emptied(paragraph.element), paragraph.model)]
    for item in (*paragraph.before, *items, *paragraph.after):
        parent, model = within[-1]
        match item:
            case str(text):
                _add_text(parent, model, text, target)
            case Mark("open", _Span(own, holder, before)):
                _add_pieces(parent, [*before] if holder is None else [_Piece(holder)])
                inner = parent if holder is None else _emptied(holder)
                within.append((inner, model if own is None else own))
            case Mark(kind, pieces):
                _add_pieces(parent, pieces)
                if kind == "close":
                    within.pop()
    if target.right_to_left or _has_right_to_left(plain(paragraph.segment)):
        properties = paragraph.element.get_or_add_pPr()
        _set(properties, "w:bidi", _AFTER_BIDI).set(_VALUE, str(int(target.right_to_left)))


def _emptied(holder: Element) -> Element:
    content = _content(holder)
    for child in [each for each in content if each.tag not in _PROPERTIES]:
        content.remove(child)
    return content


def _add_run(parent: Element, model: Element) -> Element:
    run = etree.SubElement(parent, _R)
    if model is not None and model.rPr is not None:
        run.append(deepcopy(model.rPr))
    return run


def _add_pieces(parent: Element, pieces: Sequence[_Piece]) -> None:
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
    etree.SubElement(run, _T, {qn("xml:space"): "preserve"}).text = _NOT_XML.sub("", text)


def _set(properties: Element, name: str, successors: Sequence[str]) -> Element:
    if (found := properties.find(qn(name))) is not None:
        return found
    return properties.insert_element_before(properties.makeelement(qn(name)), *successors)


def _has_right_to_left(text: str) -> bool:
    return any(bidirectional(each) in ("R", "AL") for each in text)
