"""Questions about Word's XML elements."""

import re
from typing import Any

from docx.oxml.ns import qn

Element = Any

_CODE_STYLE = re.compile(  # an id, which is the style's name without its spaces
    r"(?:HTML|Source|Inline)?Code(?:Block|Char|Example|Inline|Line|Listing|Sample|Snippet|Text)*\d*"
    r"|(?:Verbatim|SourceText|.*Preformatted).*"
)


def tags(names: str) -> tuple[str, ...]:
    return tuple(qn(f"w:{name}") for name in names.split())


R, T, VALUE = tags("r t val")
PROPERTIES = tags("pPr rPr sdtPr sdtEndPr smartTagPr customXmlPr")
# Content controls whose text Word takes from elsewhere.
_FILLED = (*tags("dataBinding date dropDownList comboBox citation bibliography"), "{*}checkbox")


def value(element: Element, name: str) -> str | None:
    """Of a run's or a paragraph's own property, if it has that."""
    has_properties = len(element[:1]) and element[0].tag in PROPERTIES
    found = element[0].find(qn(name)) if has_properties else None
    return None if found is None else str(found.get(VALUE, ""))


def is_set(element: Element, name: str) -> bool:
    return value(element, name) not in (None, "0", "false", "off", "none")


def is_code(element: Element, style: str) -> bool:
    return _CODE_STYLE.fullmatch(value(element, style) or "") is not None


def is_filled(element: Element) -> bool:
    properties = element.find(qn("w:sdtPr")) if element.tag == qn("w:sdt") else None
    return properties is not None and next(properties.iterchildren(*_FILLED), None) is not None


def content_of(holder: Element) -> Element:
    inner = holder.find(qn("w:sdtContent")) if holder.tag == qn("w:sdt") else None
    return holder if inner is None else inner
