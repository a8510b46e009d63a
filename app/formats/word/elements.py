"""Questions about Word's XML elements."""

import re
from typing import Any

from docx.oxml.ns import qn

Element = Any

_CODE_STYLE = re.compile(r"(?:HTML|Source|Inline)?Code|Verbatim|SourceText|.*Preformatted")


def tags(names: str) -> tuple[str, ...]:
    return tuple(qn(f"w:{name}") for name in names.split())


R, T, VALUE = tags("r t val")
PROPERTIES = tags("pPr rPr sdtPr sdtEndPr smartTagPr customXmlPr")
# Content controls whose text Word takes from elsewhere.
_FILLED = (*tags("dataBinding date dropDownList comboBox citation bibliography"), "{*}checkbox")


def _property(element: Element, name: str) -> Element:
    properties = element[0] if len(element[:1]) and element[0].tag in PROPERTIES else None
    return None if properties is None else properties.find(qn(name))


def is_set(element: Element, name: str) -> bool:
    found = _property(element, name)
    return found is not None and found.get(VALUE) not in ("0", "false", "off")


def is_code(element: Element, style: str) -> bool:
    found = _property(element, style)
    return found is not None and _CODE_STYLE.match(found.get(VALUE, "")) is not None


def is_filled(element: Element) -> bool:
    properties = element.find(qn("w:sdtPr")) if element.tag == qn("w:sdt") else None
    return properties is not None and next(properties.iterchildren(*_FILLED), None) is not None


def content_of(holder: Element) -> Element:
    inner = holder.find(qn("w:sdtContent")) if holder.tag == qn("w:sdt") else None
    return holder if inner is None else inner
