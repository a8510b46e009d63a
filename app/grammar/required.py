"""Required names: a `Grammar` of every text that has each of them once.

A name is a capital and a digit. Its capital can start nothing else, or a model that may not repeat
`X1` would write `X` or `X 1`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ..contracts import Mask
from .banned import Spellings


class RequiredNames:
    """The rule for one output. The names in `ordered` must come in that order."""

    def __init__(
        self,
        spellings: Spellings,
        names: Collection[str],
        ordered: Sequence[str],
        ends: Collection[int],
    ) -> None:
        self.texts, self._names, self._ordered, self._ends = spellings.texts, names, ordered, ends
        capitals = {name[0] for name in names}
        having = spellings.containing(capitals)
        self._others = np.ones(len(self.texts), np.bool_)
        self._others[having] = False
        self._numbers = np.concatenate([spellings.starting_with(digit) for digit in "0123456789"])
        self.openers = {capital: self._fitting(rf"\W*{capital}", having) for capital in capitals}
        self._closers = {d: self._fitting(rf"{d}\W*", self._numbers) for _, d in map(tuple, names)}

    def start(self) -> RequiredState:
        return RequiredState(self, frozenset(self._names), "")

    def mask(self, missing: frozenset[str], tail: str) -> Mask:
        due = missing.difference([name for name in self._ordered if name in missing][1:])
        if tail[-1:] in self.openers:
            allowed = np.zeros_like(self._others)
            for name in due:
                allowed[self._closers[name[1]]] |= name[0] == tail[-1]
            return allowed
        allowed = self._others.copy()
        allowed[list(self._ends)] = not missing
        allowed[self._numbers] &= tail not in self._names  # it would become another name
        for name in due:
            allowed[self.openers[name[0]]] = True
        return allowed

    def _fitting(self, pattern: str, tokens: Collection[int]) -> list[int]:
        return [int(token) for token in tokens if re.fullmatch(pattern, self.texts[token])]


@dataclass(slots=True)
class RequiredState:
    """A row's progress: the names that it still owes, and its last two characters."""

    rule: RequiredNames
    missing: frozenset[str]
    tail: str
    _mask: Mask | None = None

    def allowed(self) -> Mask:
        if self._mask is None:
            self._mask = self.rule.mask(self.missing, self.tail)
        return self._mask

    def after(self, token: int) -> RequiredState:
        text = self.tail + self.rule.texts[token]
        missing = frozenset(name for name in self.missing if name not in text)
        return RequiredState(self.rule, missing, text[-2:])
