"""POSTPROCESS=arabic: rejoins prefixes and punctuation that a translator set apart."""

import re

_PREFIX = "(?:وال|بال|ال|لل)"
_LOOSE_PREFIX = re.compile(rf"(?<!\S)({_PREFIX})\s+(?=\S)")
_SPACE_BEFORE_MARK = re.compile(r"\s+(?=[،؟!.,])")


def tidy(text: str) -> str:
    return _SPACE_BEFORE_MARK.sub("", _LOOSE_PREFIX.sub(r"\1", text)).strip()


class ArabicFilter:
    """Only white space is ever removed, so only white space is held back."""

    def __init__(self) -> None:
        self._word = ""  # the last word, which decides what becomes of the space after it
        self._space = ""

    @property
    def holding(self) -> bool:
        return False  # what is held is dropped at the end anyway

    def add(self, new: str) -> str:
        text = self._word + self._space + new
        result = tidy(text)[len(self._word) :]
        self._word, self._space = (text.split() or [""])[-1], text[len(text.rstrip()) :]
        return result

    def finish(self) -> str:
        return ""
