"""`Ragged` against plain lists."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collatekit import Ragged
from tests.parity.strategies import of_length

some_rows = st.lists(st.lists(st.integers(0, 9), max_size=5), min_size=1, max_size=5)


def ragged(rows):
    return Ragged(np.array([token for row in rows for token in row], int), list(map(len, rows)))


def unpacked(column):
    return [row.tolist() for row in np.split(column.values, column.lengths.cumsum())[:-1]]


@given(rows=some_rows, data=st.data())
def test_every_method_does_what_a_loop_does(rows, data):
    column, count = ragged(rows), len(rows)
    starts, stops = (data.draw(of_length(st.integers(-7, 7), count)) for _ in range(2))
    assert unpacked(column.like(column.positions())) == [list(range(len(row))) for row in rows]
    assert unpacked(column.like(column.spread(starts))) == [[n] * len(row) for row, n in zip(rows, starts, strict=True)]
    assert unpacked(column.like(1)) == [[1] * len(row) for row in rows]
    assert unpacked(column.keep(column.values > 4)) == [[token for token in row if token > 4] for row in rows]
    assert unpacked(column.slice(starts, stops)) == [row[a:b] for row, a, b in zip(rows, starts, stops, strict=True)]
    assert unpacked(column.slice(-2)) == [row[-2:] for row in rows]
    assert unpacked(column.slice(stop=2)) == [row[:2] for row in rows]
    assert column.sum().tolist() == list(map(sum, rows))
    assert unpacked(column.like(column.cumsum())) == [list(itertools.accumulate(row)) for row in rows]
    marks = column.token(stops, np.array(starts) > 0)
    joined = [[99, *row, *[b] * (a > 0), *row] for row, a, b in zip(rows, starts, stops, strict=True)]
    assert unpacked(Ragged.join(column.token(99), column, marks, column)) == joined


def test_it_is_never_written_to():
    column = ragged([[1, 2]])
    for array in (column.values, column.lengths):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 0


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda column: column.keep([True, False]), r"3 tokens, but the values have the shape \(2,\).*spread"),
        (lambda column: column.spread([1, 2, 3]), "2 rows, but 3 values"),
        (lambda column: column.slice(0.5), "dtype float64.*astype"),
        (lambda column: Ragged.join(column, ragged([[1]])), r"\[2, 1\] rows"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(ragged([[1, 2], [3]]))
