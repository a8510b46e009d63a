"""What a translated HTML page must declare: its encoding, its language and its direction."""

import re

from .files import Language, edited

# A comment is matched so that what is in it is not.
_META = re.compile(
    r"""<!--.*?(?:-->|\Z) | <(?:meta\s[^<>]{0,200}?charset|\?xml\s[^<>]{0,200}?encoding)
        \s*=\s*["']?(?P<value>[\w:.-]+)""",
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
_HTML_LANG = re.compile(r"""(\s(?:xml:)?lang\s*=\s*["']?)[\w-]*""", re.IGNORECASE)
_HTML_DIR = re.compile(r"""(\sdir\s*=\s*["']?)(?:ltr|rtl)""", re.IGNORECASE)
_HTML_TOP = re.compile(
    r"(?:\s|<!--(?:(?!-->).)*-->|<[!?](?!--)[^<>]*>)*(?P<html><html\b[^<>]*>)?(?:\s*<head\b[^<>]*>)?",
    re.IGNORECASE | re.DOTALL,
)


def html_bytes(page: str, language: Language) -> bytes:
    """A page in UTF-8, which says so, and names its language. A fragment has no place for that."""
    declared = [(*found.span("value"), "utf-8") for found in _META.finditer(page) if found["value"]]
    top = _HTML_TOP.match(page)
    assert top
    if not declared and (top["html"] or re.search("<!doctype|<head", top[0], re.IGNORECASE)):
        declared.append((top.end(), top.end(), '<meta charset="utf-8"/>'))
    if top["html"]:
        tag, has_language = _HTML_LANG.subn(rf"\g<1>{language.tag}", top["html"])
        tag, has_direction = _HTML_DIR.subn(r"\1rtl" if language.right_to_left else r"\1ltr", tag)
        added = "" if has_language else f' lang="{language.tag}"'
        added += ' dir="rtl"' if language.right_to_left and not has_direction else ""
        declared.append((*top.span("html"), f"{tag[:-1]}{added}>"))
    return edited(page, declared).encode()
