"""Required names: a `Grammar` of every text that has each of them once."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from .banned import Mask, Spellings


class RequiredNames:
    """The rule for one output. A name is a letter and a digit, in ASCII."""

    def __init__(
        self,
        spellings: Spellings,
        names: Collection[str],
        ordered: Sequence[str],
        banned: Collection[str],
        ends: Collection[int],
    ) -> None:
        self.spellings, self._names, self._ordered, self._ends = spellings, names, ordered, [*ends]
        self._within = {name: spellings.containing([name]) for name in (*names, *banned)}
        starts = {space + name[0] for name in names for space in ("", " ")}
        self.openers = [token for token, text in enumerate(spellings.texts) if text in starts]

    def start(self) -> RequiredState:
        return RequiredState(self, frozenset(self._names), "")

    def mask(self, missing: frozenset[str], last: str) -> Mask:
        due = missing.difference([name for name in self._ordered if name in missing][1:])
        allowed = np.ones(len(self.spellings.texts), np.bool_)
        allowed[self._ends] = not missing
        for name, within in self._within.items():
            if name not in due:
                allowed[within] = False
                if name[0] == last:
                    allowed[self.spellings.starting_with(name[1])] = False
        return allowed


@dataclass(slots=True)
class RequiredState:
    """A row's progress: the names that it still owes, and its last character."""

    rule: RequiredNames
    missing: frozenset[str]
    last: str
    _mask: Mask | None = None

    def allowed(self) -> Mask:
        if self._mask is None:
            self._mask = self.rule.mask(self.missing, self.last)
        return self._mask

    def after(self, token: int) -> RequiredState:
        text = self.last + self.rule.spellings.texts[token]
        missing = frozenset(name for name in self.missing if name not in text)
        return RequiredState(self.rule, missing, text[-1:])
