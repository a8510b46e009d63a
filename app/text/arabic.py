"""POSTPROCESS=arabic: rejoins prefixes and punctuation that a translator set apart."""

import re

from .transcript import TextFilter

_PREFIX = "(?:وال|بال|ال|لل)"
_LOOSE_PREFIX = re.compile(rf"(?<!\S)({_PREFIX})\s+(?=\S)")
_SPACE_BEFORE_MARK = re.compile(r"\s+(?=[،؟!.,])")


def tidy(text: str) -> str:
    return _SPACE_BEFORE_MARK.sub("", _LOOSE_PREFIX.sub(r"\1", text)).strip()


class ArabicFilter(TextFilter):
    """The stage that applies `tidy` to a stream. It holds only white space, which the end drops."""

    def __init__(self) -> None:
        self._word = ""  # the last word, which decides what becomes of the space after it
        self._space = ""

    def filter(self, new: str) -> str:
        text = self._word + self._space + new
        result = tidy(text)[len(self._word) :]
        self._word, self._space = (text.split() or [""])[-1], text[len(text.rstrip()) :]
        return result
