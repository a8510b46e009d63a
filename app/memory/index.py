"""The index of words for many episodes at once, as an import or a migration builds it."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from .words import terms

ROWS_AT_ONCE = 2000  # in one statement
# Postings are written in the index's order, which touches far fewer pages. These bound the memory
# that the sorting takes.
MOST_TERMS, MOST_POSTINGS = 100_000, 2_000_000


class Index:
    """The postings of some episodes, held compactly until they are written."""

    def __init__(self, key: int) -> None:
        self._key, self._size = key, 0
        # By term, a flat run of (episode, uses, length).
        self._entries: dict[str, array[int]] = defaultdict(lambda: array("q"))

    @property
    def full(self) -> bool:
        return len(self._entries) >= MOST_TERMS or self._size >= MOST_POSTINGS

    def add(self, number: int, text: str) -> int:
        """Index an episode, and return its length in terms."""
        counts = Counter(terms(text))
        length = counts.total()
        for term, uses in counts.items():
            self._entries[term].extend((number, uses, length))
        self._size += len(counts)
        return length

    def drain(self) -> Iterator[dict[str, Any]]:
        self._size = 0
        for term in sorted(self._entries):
            run = self._entries.pop(term)
            for number, uses, length in zip(run[::3], run[1::3], run[2::3], strict=True):
                yield {
                    "memory": self._key,
                    "term": term,
                    "episode": number,
                    "uses": uses,
                    "length": length,
                }
