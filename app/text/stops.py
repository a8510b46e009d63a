"""Stop strings: noticed inside the engine's step, and cut from the text on its way out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .cursor import Cursor


@dataclass(slots=True)
class StopStrings:
    strings: Sequence[str]
    cursor: Cursor
    tail: str = ""  # enough of the output for a match that began earlier
    matched: bool = False

    def after(self, token: int) -> StopStrings:
        cursor, new = self.cursor.after(token)
        text, codec = self.tail + new, cursor.codec
        marker = token in codec.special and codec.decode([token]) in self.strings
        matched = marker or any(string in text for string in self.strings)
        return StopStrings(self.strings, cursor, text[-max(map(len, self.strings)) :], matched)


class StopFilter:
    """Ends the text at the first match: after it if `keep`, otherwise before it."""

    def __init__(self, strings: Sequence[str], keep: bool) -> None:
        self._strings, self._keep = strings, keep
        self._open = ""  # the end of the text that could be the start of a match

    @property
    def holding(self) -> bool:
        return bool(self._open) and not self._keep

    def add(self, new: str) -> str:
        text, given = self._open + new, len(self._open) * self._keep
        matches = [(text.find(string), len(string)) for string in self._strings if string in text]
        if matches:
            start, length = min(matches)
            self._open = ""
            return text[given : start + length * self._keep]
        starts = range(len(text))
        first = next(
            (i for i in starts if any(string.startswith(text[i:]) for string in self._strings)),
            len(text),
        )
        self._open = text[first:]
        return new if self._keep else text[:first]

    def finish(self) -> str:
        return "" if self._keep else self._open
