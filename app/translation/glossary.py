"""A glossary, and where its terms are in a text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from unicodedata import normalize

import regex

from ..text.paragraphs import Span
from ..text.segments import LETTER

_UNIT = regex.compile(rf"(?:{LETTER}|[\d_])++|\S")
_Units = tuple[str, ...]


class Glossary:
    """Terms with their translations. One in lower case is found in any case, others as written."""

    def __init__(self, terms: Mapping[str, str]) -> None:
        self._targets = {_units(source): target.strip() for source, target in terms.items()}
        self._lengths: dict[str, set[int]] = defaultdict(set)  # by the first unit
        for units in filter(None, self._targets):
            self._lengths[units[0].lower()].add(len(units))

    def terms(self, text: str) -> Iterator[tuple[Span, str]]:
        """The longest term that starts at each word, with its translation. They may overlap."""
        if not self._targets:
            return
        found, units = list(_UNIT.finditer(text)), _units(text)
        for at, first in enumerate(units):
            for length in sorted(self._lengths.get(first.lower(), ()), reverse=True):
                run = units[at : at + length]
                target = self._targets.get(run) or self._targets.get(tuple(map(str.lower, run)))
                if target:
                    yield Span(found[at].start(), found[at + len(run) - 1].end()), target
                    break


def _units(text: str) -> _Units:
    return tuple(normalize("NFC", unit).replace("’", "'") for unit in _UNIT.findall(text))
