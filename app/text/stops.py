"""Stop strings: noticed inside the engine's step, and cut from the text on its way out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .detokenizer import Detokenizer
from .parts import Part, TextFilter


@dataclass(slots=True)
class StopStrings:
    """A row's progress towards its stop strings: the engine's `Stops`."""

    strings: Sequence[str]
    detokenizer: Detokenizer
    tail: str = ""  # enough of the output for a match that began earlier
    matched: bool = False

    def after(self, token: int) -> StopStrings:
        detokenizer, new = self.detokenizer.after(token)
        text, tokenizer = self.tail + new, detokenizer.tokenizer
        marker = token in tokenizer.special and tokenizer.decode([token]) in self.strings
        matched = marker or any(string in text for string in self.strings)
        return StopStrings(self.strings, detokenizer, text[-max(map(len, self.strings)) :], matched)


class StopFilter(TextFilter):
    """The stage that cuts the text at a stop string: after it if `keep`, otherwise before it."""

    def __init__(self, strings: Sequence[str], keep: bool) -> None:
        self._strings, self._keep = strings, keep
        self._open = ""  # the end of the text that could be the start of a match

    @property
    def holding(self) -> bool:
        return bool(self._open) and not self._keep

    def feed(self, part: Part) -> list[Part]:
        if part.kind != "call":
            return super().feed(part)
        held, self._open = self.finish(), ""  # no text follows a call
        return [*held, part]

    def filter(self, new: str) -> str:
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

    def finish(self) -> list[Part]:
        return [Part("text", self._open)] if self.holding else []
