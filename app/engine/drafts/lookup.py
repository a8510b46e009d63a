"""Prompt lookup, which guesses that the text goes on as it did the last time."""

from collections.abc import Sequence

MATCH = 3  # tokens that must agree before anything is guessed
LONGEST_REST = 32  # steps
FIRST_LENGTH = 2


class Lookup:
    """One job's prompt lookup. Its drafts grow while right, and pause ever longer while wrong."""

    def __init__(self, prompt: Sequence[int], longest: int) -> None:
        self._history = list(prompt)
        self._prompt_length = len(prompt)
        self._longest = longest
        self._follows: dict[tuple[int, ...], int] = {}  # where each n-gram last continued
        self._indexed = MATCH
        self._length, self._rest, self._next_rest = min(FIRST_LENGTH, longest), 0, 0

    @property
    def is_copying(self) -> bool:
        """Whether its last guesses held so far that the reply seems to copy a passage."""
        return self._length > 2 * FIRST_LENGTH

    def propose(self, output: Sequence[int], room: int) -> list[int]:
        if self._rest:
            return []
        history = self._history
        history += output[len(history) - self._prompt_length :]
        for end in range(self._indexed, len(history)):
            self._follows[tuple(history[end - MATCH : end])] = end
        self._indexed = max(self._indexed, len(history))
        start = self._follows.get(tuple(history[-MATCH:]))
        return [] if start is None else history[start : start + min(self._length, room)]

    def learn(self, drafted: int, accepted: int) -> None:
        if not drafted:
            self._rest = max(0, self._rest - 1)
        elif accepted:
            grown = 2 * self._length if accepted == drafted else accepted + 1
            self._length, self._next_rest = min(grown, self._longest), 0
        else:
            self._length, self._rest = max(1, self._length // 2), self._next_rest
            self._next_rest = min(2 * self._next_rest + 1, LONGEST_REST)
