"""The index of words: for each term, the episodes that have it."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Connection, String, cast, func, select

from .schema import postings
from .words import indexed_terms

# Postings are written in the index's order, which touches far fewer pages. These bound the memory
# that the sorting takes.
MOST_TERMS, MOST_POSTINGS = 100_000, 2_000_000

Numbers = NDArray[np.int64]


def add(connection: Connection, memory: int, terms: Mapping[int, Collection[str]]) -> None:
    rows = [{"memory": memory, "term": x, "episode": n} for n, own in terms.items() for x in own]
    if rows:
        connection.execute(postings.insert(), rows)


def remove(connection: Connection, memory: int, number: int, text: str) -> None:
    own = postings.delete().filter_by(memory=memory, episode=number)
    connection.execute(own.where(postings.c.term.in_(indexed_terms(text))))


def counts(connection: Connection, memory: int, terms: Collection[str]) -> dict[str, int]:
    """How many episodes have each of these terms, if any does."""
    return dict(_by_term(connection, memory, terms, func.count()))


def holders(connection: Connection, memory: int, terms: Collection[str]) -> dict[str, Numbers]:
    found = _by_term(connection, memory, terms, joined(cast(postings.c.episode, String)))
    return {term: parsed(numbers) for term, numbers in found}


def joined(numbers: ColumnElement[str]) -> ColumnElement[str]:
    """All rows' numbers as one text, which is read many times as fast as the rows would be."""
    return func.aggregate_strings(numbers, " ")


def parsed(numbers: str | None) -> Numbers:
    return np.fromstring(numbers or "", np.int64, sep=" ")


def _by_term(connection: Connection, memory: int, terms: Collection[str], value: Any) -> list[Any]:
    query = select(postings.c.term, value).filter_by(memory=memory).group_by(postings.c.term)
    return [*connection.execute(query.where(postings.c.term.in_(terms)))]


class Index:
    """The postings of many episodes, held compactly until they are written."""

    def __init__(self, key: int) -> None:
        self._key, self._size = key, 0
        self._holders: dict[str, array[int]] = defaultdict(lambda: array("q"))

    @property
    def full(self) -> bool:
        return len(self._holders) >= MOST_TERMS or self._size >= MOST_POSTINGS

    def add(self, number: int, text: str) -> None:
        for term in indexed_terms(text):
            self._holders[term].append(number)
            self._size += 1

    def drain(self) -> Iterator[dict[str, Any]]:
        self._size = 0
        for term in sorted(self._holders):
            for number in self._holders.pop(term):
                yield {"memory": self._key, "term": term, "episode": number}
