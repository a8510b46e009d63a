"""The tiles of any batch fit its size's layout, and cover each row once."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.cases import batch_of
from tokenmill.kernels.cuda.steps import MOST_PARTS, laid_out, views

rows = st.sampled_from([1, 1, 1, 2, 16, 17, 18, 64, 65, 300])
spans = st.lists(st.tuples(rows, st.sampled_from([0, 1, 128, 129, 9000])), min_size=1, max_size=90)


@given(spans, st.integers(0, 9))
def test_each_row_has_one_tall_tile_or_all_of_its_parts(spans, padding):
    batch = batch_of([(rows, rows + earlier) for rows, earlier in spans])
    size = len(batch.positions) + padding
    tiled = views(laid_out(batch, size), size)
    covered = {}
    for row, count, start, keys, position, *_ in tiled.tiles.tall.tolist():
        covered |= {row + i: (start, keys, position + i) for i in range(count)}
    short, joins = tiled.tiles.short.tolist(), []
    for first, (row, rows, *span, part, count, _) in enumerate(short):
        if rows and not part:
            assert row not in covered
            assert count <= MOST_PARTS
            parts = [[row, 1, *span, part, count, 0] for part in range(count)]
            assert short[first : first + count] == parts
            covered[row] = tuple(span)
            joins += [[row, first, count]] * (count > 1)
    assert [join for join in tiled.tiles.joins.tolist() if any(join)] == joins
    assert covered == {
        first + i: (start, keys, keys - count + i)
        for first, count, start, keys in batch.spans.tolist()
        for i in range(count)
    }
    assert np.array_equal(tiled.table, batch.table)
    assert tiled.cells.tolist() == batch.cells.tolist() + [-1] * padding


def test_one_long_history_is_split_even_beside_short_ones():
    batch = batch_of([(1, 16_000), *[(1, 100)] * 63])
    assert views(laid_out(batch, 64), 64).tiles.joins[:2].tolist() == [[0, 0, 32], [0, 0, 0]]
