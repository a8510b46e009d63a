"""A glossary, and where its terms are in a text."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from unicodedata import normalize

import regex

from ..text.segments import LETTER, Span

_UNIT = regex.compile(rf"(?:{LETTER}|[\d_])++|\S")
_Units = tuple[str, ...]


@dataclass(slots=True)
class _Node:
    """A node in the trie of the terms' units, in lower case."""

    targets: dict[_Units, str] = field(default_factory=dict)  # by the term as it is written
    children: dict[str, "_Node"] = field(default_factory=dict)


class Glossary:
    """Terms with their translations. One in lower case is found in any case, others as written."""

    def __init__(self, terms: Mapping[str, str]) -> None:
        self._root = _trie(tuple(terms.items()))

    def terms(self, text: str) -> Iterator[tuple[Span, str]]:
        """The longest term that starts at each word, with its translation. They may overlap."""
        if not self._root.children:
            return
        found, units = list(_UNIT.finditer(text)), _units(text)
        lower = tuple(map(str.lower, units))
        for at in range(len(units)):
            ends, node, end = [], self._root, at
            while end < len(units) and (child := node.children.get(lower[end])):
                node, end = child, end + 1
                if node.targets:
                    ends.append((end, node.targets))
            for end, targets in reversed(ends):
                if target := targets.get(units[at:end]) or targets.get(lower[at:end]):
                    yield Span(found[at].start(), found[end - 1].end()), target
                    break


@lru_cache(2)  # a file's segments are calls of their own, each with the same glossary
def _trie(terms: tuple[tuple[str, str], ...]) -> _Node:
    root = _Node()
    for source, target in terms:
        node, units = root, _units(source)
        for unit in units:
            node = node.children.setdefault(unit.lower(), _Node())
        node.targets[units] = target.strip()
    return root


def _units(text: str) -> _Units:
    return tuple(normalize("NFC", unit).replace("’", "'") for unit in _UNIT.findall(text))
