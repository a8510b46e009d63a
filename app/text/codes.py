"""Language codes in any spelling, such as `de`, `pt-BR` or `deu_Latn`, by Babel's CLDR data."""

import re
from collections.abc import Collection, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

# The widely written ones, which are listed for a model that takes any language.
COMMON = (
    *("ar", "bg", "bn", "ca", "cs", "da", "de", "el", "en", "es", "et", "fa", "fi", "fr", "he"),
    *("hi", "hr", "hu", "id", "it", "ja", "ko", "lt", "lv", "ms", "nb", "nl", "pl", "pt", "pt-BR"),
    *("ro", "ru", "sk", "sl", "sr", "sv", "sw", "ta", "th", "tr", "uk", "ur", "vi", "zh"),
    "zh-Hant",
)
_FORM = re.compile(r"([a-z]{2,3})(?:[-_]([a-z]{4}))?(?:[-_]([a-z]{2}|\d{3}))?", re.ASCII)
# LibreTranslate's, Marian's and M2M100's own inventions.
_INVENTED = {"zt": "zh_Hant", "pb": "pt_BR", "pob": "pt_BR", "jap": "ja", "ns": "nso"}
# Languages for which a model may have only the main variety, where CLDR does not link the two.
_VARIETY_OF = {"nb": "no", "pbt": "ps", "quy": "qu", "fuv": "ff"}
_NO_LANGUAGE = ("mis", "mul", "und", "zxx")


class _Code(NamedTuple):
    """A code's parts, with the language in its shortest spelling."""

    language: str
    script: str = ""
    region: str = ""

    @property
    def family(self) -> str:
        return _VARIETY_OF.get(self.language, self.language)

    @property
    def written_in(self) -> str:
        """Its script, or the usual one of its region."""
        from babel.core import get_global

        likely = get_global("likely_subtags")
        whole = likely.get(f"{self.language}_{self.region}") or likely.get(self.language, "_")
        return self.script or str(whole).split("_")[1]


def is_language(code: str) -> bool:
    language = _parsed(code).language
    return language in _names() and language not in _NO_LANGUAGE


def language_name(code: str) -> str:
    """The English name, such as "Brazilian Portuguese"; or the code, if CLDR has none."""
    from babel import Locale

    parts, names = _parsed(code), _names()
    language, script = parts.language, parts.written_in
    if language not in names:
        return names.get(parts.family, code)
    if regional := names.get(f"{language}_{parts.region}"):
        return regional
    if (parts.script or parts.region) and f"{language}_{script}" in names:
        return names[f"{language}_{script}"]
    if script == _Code(language).written_in:
        return names[language]
    return f"{names[language]} ({Locale('en').scripts.get(script, script)})"


def two_letters(code_or_name: str) -> str:
    """The language alone, as `de` of `deu_Latn` or "German". A few have only three letters."""
    if is_language(code_or_name):
        return _parsed(code_or_name).language
    return _parsed(_codes_by_name().get(code_or_name.lower(), code_or_name)).language


def closest(code: str, known: Collection[str], any_script: bool = False) -> str | None:
    """The one of `known` that a code stands for. Its region may differ, but not its script."""
    if code in known:
        return code
    asked = _parsed(code)
    script = asked.written_in
    insists = not any_script and (asked.script or script != _Code(asked.language).written_in)

    def distance(each: str) -> tuple[bool, ...]:
        own = _parsed(each)
        return (
            own.written_in != script,
            own.language != asked.language,
            own.region != asked.region,
            bool(own.region),
            each[:2].lower() != code[:2].lower(),  # CLDR takes Twi for Akan
        )

    alike = [each for each in known if _parsed(each).family == asked.family]
    fitting = [each for each in alike if not insists or _parsed(each).written_in == script]
    return min(fitting, key=distance, default=None)


def plain_code(own: str, known: Collection[str]) -> str:
    """The shortest code that stands for this one of a model's."""
    parts = _parsed(own)
    short = [parts.language] if parts.language in _names() else [parts.family, parts.language]
    short += [f"{parts.language}-{more}" for more in (parts.region, parts.script) if more]
    short += [own.partition("_")[0]]
    return next((each for each in short if closest(each, known) == own), own)


@lru_cache(4096)
def _parsed(code: str) -> _Code:
    from babel.core import get_global

    if not (found := _FORM.fullmatch(code.lower())):
        return _Code(code.lower())
    language, script, region = found.groups("")
    usual = _INVENTED.get(language) or get_global("language_aliases").get(language, language)
    if implied := _FORM.fullmatch(usual.lower()):  # Dari's `prs` is `fa_AF`
        language, script, region = implied[1], script or implied[2], region or implied[3]
    return _Code(language, (script or "").title(), (region or "").upper())


@cache
def _names() -> Mapping[str, str]:
    from babel import Locale

    return dict(Locale("en").languages)


@cache
def _codes_by_name() -> Mapping[str, str]:
    return {name.lower(): code for code, name in _names().items()}
