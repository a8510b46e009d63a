"""The language of a text, as py3langid judges it."""

import re
from collections.abc import Collection
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

from ..errors import InvalidRequestError, needs_extra
from ..text.codes import COMMON, closest, is_language, two_letters

_SEARCHED, _READ = 20_000, 2000  # characters, with their markup and without
_MARKUP = re.compile(r"<[^<>]*>|&#?\w+;|https?://\S+")
# The odds of a language before the text is read. They settle a few words, and never a paragraph.
_ODDS = {**dict.fromkeys((*COMMON, "no"), 10), "en": 30}
_ODDS_IF_EXPECTED = 5


class Detected(NamedTuple):
    """A text's likeliest language."""

    language: str  # a plain code
    confidence: float  # from 0 to 1


def can_detect() -> bool:
    return find_spec("py3langid") is not None


def detect(text: str, among: Collection[str] = ()) -> Detected:
    """The languages of `among` are favoured, but a text that is clearly in another is named so."""
    words = " ".join(_MARKUP.sub(" ", text[:_SEARCHED]).split())[:_READ]
    expected = _expected(tuple(among))
    odds = {
        two_letters(code): chance * _ODDS.get(code, 1) * expected.get(code, 1)
        for code, chance in _identifier().rank(words)
        if is_language(code)
    }
    best = max(odds, key=odds.__getitem__)
    has_letters = any(map(str.isalpha, words))
    return Detected(best, odds[best] / sum(odds.values()) if has_letters else 0.0)


@cache
def _expected(among: tuple[str, ...]) -> dict[str, int]:
    codes = _identifier().labels
    return {code: _ODDS_IF_EXPECTED for code in codes if closest(code, among, any_script=True)}


@cache
def _identifier() -> Any:
    try:
        from py3langid.langid import MODEL_FILE, LanguageIdentifier
    except ImportError as error:
        advice = "or name the source's language in place of `auto`"
        missing = needs_extra("detecting a language", "translate")
        raise InvalidRequestError(f"{missing}; {advice}") from error
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
