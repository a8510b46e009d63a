"""A draft: guesses at a row's next tokens, which one step of the model checks at once."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..contracts import Grammar

BANDS = 5  # of a source's own confidence, which at first is taken at its word
LEARNING_RATE = 0.1


@dataclass(slots=True)
class Draft:
    """A draft that is being written. It takes only tokens after which the row could go on."""

    room: int  # tokens
    vocabulary: int
    end_tokens: Collection[int]
    grammar: Grammar | None  # the state after `ids`
    seconds: float  # that the grammar's masks may still take
    ids: list[int] = field(default_factory=list, init=False)
    broke_grammar: bool = field(default=False, init=False)
    # While they are held, the sampler finds their masks ready.
    _states: list[Grammar] = field(default_factory=list, init=False)

    @property
    def is_open(self) -> bool:
        return len(self.ids) < self.room and self.seconds > 0

    def allowed(self) -> NDArray[np.bool_] | None:
        """Which tokens may come next. None is all."""
        return self.grammar.allowed() if self.grammar else None

    def add(self, token: int) -> bool:
        """Add a token, and return whether another may follow."""
        # A draft model's vocabulary may be padded further.
        if not self.is_open or token >= self.vocabulary or token in self.end_tokens:
            return False
        if self.grammar and not self._advance(self.grammar, token):
            return False
        self.ids.append(token)
        return self.is_open

    def _advance(self, grammar: Grammar, token: int) -> bool:
        began = time.monotonic()
        try:
            if not grammar.allowed()[token]:
                return False
            (state := grammar.after(token)).allowed()
        except Exception:  # it is the job's error only if the row itself gets there
            self.broke_grammar = True
            return False
        finally:
            self.seconds -= time.monotonic() - began
        self.grammar = state
        self._states.append(state)
        return True


class Odds:
    """Moving averages of acceptance: over all of a source's guesses, and by its confidence."""

    def __init__(self) -> None:
        self.overall = 0.7
        self._by_band = [(band + 1) / (BANDS + 0.3) for band in range(BANDS)]

    def of(self, confidence: float) -> float:
        return self._by_band[_band(confidence)]

    def learn(self, confidence: float, accepted: bool) -> None:
        self.overall += LEARNING_RATE * (accepted - self.overall)
        self._by_band[_band(confidence)] += LEARNING_RATE * (accepted - self.of(confidence))


def _band(confidence: float) -> int:
    return min(int(confidence * BANDS), BANDS - 1)
