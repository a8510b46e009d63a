"""A row is a history that forks share, and that grows at the same cost however long it is."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from tokenmill.contracts import Row, Token


def grown(row, ids):
    for token in ids:
        row = row.extended(Token(token), 0.0)
    return row


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 70)), max_size=12))
def test_every_fork_keeps_its_own_history(forks):
    rows = [(Row(), ())]
    for number, (parent, count) in enumerate(forks):
        row, ids = rows[parent % len(rows)]
        new = range(100 * number, 100 * number + count)
        rows.append((grown(row, new), (*ids, *new)))
    for row, ids in rows[1:]:
        assert (row.ids, row.length, row.last.id) == (ids, len(ids), ids[-1])
        assert [row.ids_since(n) for n in range(len(ids) + 2)] == [
            list(ids[n:]) for n in range(len(ids) + 2)
        ]


def test_extending_a_long_row_copies_none_of_its_history():
    row = grown(Row(), range(200_000))
    tracemalloc.start()
    longer = grown(row, range(100))
    _, most_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert longer.length == len(longer.tokens) == 200_100
    assert most_bytes < 200_000  # one copy of the history would take eight times that
