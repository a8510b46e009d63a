"""What a catalog's header says: its encoding, its language and its plural forms."""

import re
from collections.abc import Callable
from datetime import datetime, timezone
from gettext import c2py

import polib
from babel import UnknownLocaleError
from babel.messages.plurals import get_plural

from ...errors import DatasetError
from ...text.codes import language_name
from ..files import Language

_HEADER_BYTES = 16_384  # at most, with the comments before it
_CHARSET = re.compile(
    r'^\s*(?:msgstr\s*)?".{0,500}?Content-Type:[^"]{0,80}?charset=([\w.:-]+)', re.M
)
_PLURAL_FORMS = re.compile(r"\s*nplurals\s*=\s*([1-9])\s*;\s*plural\s*=([^;]+)")
_UNFILLED = {"Last-Translator": "FULL NAME", "Language-Team": "LANGUAGE"}  # as templates have them


def declared_encoding(data: bytes) -> str | None:
    """The header's. A template has only the word CHARSET."""
    found = _CHARSET.search(data[:_HEADER_BYTES].decode("latin-1"))
    return found[1] if found and found[1] != "CHARSET" else None


def is_source_catalog(catalog: polib.POFile, source: Language | None, target: Language) -> bool:
    """Whether its `msgstr`s are the texts to translate, as where each `msgid` is only a key."""
    code = _language_of(catalog) or target.code
    if code == target.code or not any(e.msgstr or any(e.msgstr_plural.values()) for e in catalog):
        return False
    if source and code == source.code:
        return True
    raise DatasetError(
        f"its header says that it has {language_name(code)} texts, which would be mixed with "
        f"{language_name(target.code)}; translate its template, or give --from {code}"
    )


def plural_rule(catalog: polib.POFile, target: Language, anew: bool) -> str:
    """The catalog's own, if it was chosen for this language or translations depend on it."""
    own: str = catalog.metadata.get("Plural-Forms", "")
    in_use = not anew and any(any(entry.msgstr_plural.values()) for entry in catalog)
    if _PLURAL_FORMS.match(own) and (_language_of(catalog) == target.code or in_use):
        return own
    for locale in (target.tag.replace("-", "_"), target.code):
        try:
            return get_plural(locale).plural_forms
        except (UnknownLocaleError, ValueError):
            continue
    return get_plural("en").plural_forms


def numbers_by_form(rule: str) -> list[set[int]]:
    """The small numbers that take each plural form."""
    found = _PLURAL_FORMS.match(rule)
    assert found
    try:
        form_of: Callable[[int], int] = c2py(found[2].strip())
        return [{n for n in range(200) if form_of(n) == form} for form in range(int(found[1]))]
    except (ValueError, ArithmeticError) as error:
        raise DatasetError(f"its header's Plural-Forms is not valid: {error}") from None


def header_fields(catalog: polib.POFile, target: Language, rule: str) -> dict[str, str]:
    fields = {"Project-Id-Version": ""} | dict(catalog.metadata)
    for name, unfilled in _UNFILLED.items():
        if fields.get(name, unfilled).startswith(unfilled):
            fields[name] = "Automatically generated" if name == "Last-Translator" else "none"
    is_named = target.tag == target.code == _language_of(catalog)
    return fields | {
        "PO-Revision-Date": datetime.now(timezone.utc).strftime("%Y-%m-%d %H:%M%z"),
        "Language": fields["Language"] if is_named else target.tag.replace("-", "_"),
        "MIME-Version": "1.0",
        "Content-Type": "text/plain; charset=UTF-8",
        "Content-Transfer-Encoding": "8bit",
        "Plural-Forms": rule,
    }


def _language_of(catalog: polib.POFile) -> str:
    """The code of the header's language, if it has one. That of `sr@latin` is `sr`."""
    declared: str = catalog.metadata.get("Language", "").partition("@")[0]
    return declared and Language.of(declared).code
