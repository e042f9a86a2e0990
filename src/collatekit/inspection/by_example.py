"""Questions about each example of a ragged column, answered for all examples at once."""

import numpy as np

from ..backends import Array
from ..rows.ragged import Ragged


def any_of(column: Ragged, marks: Array) -> Array:
    """For each example, whether one of its tokens is marked."""
    return column.rows.sum(marks) > 0 if marks.any() else np.zeros(len(column), bool)


def token_at(column: Ragged, place: int) -> Array:
    """Each example's token at that place, or -1. A negative place counts from the end."""
    rows = column.rows
    present = rows.lengths > place if place >= 0 else rows.lengths >= -place
    tokens = np.full(len(rows), -1, np.int64)
    tokens[present] = column.values[(rows.starts if place >= 0 else rows.ends)[present] + place]
    return tokens


def runs_at_ends(column: Ragged, marks: Array) -> tuple[Array, Array]:
    """How many marked tokens follow each other at the start, and at the end, of each example."""
    rows = column.rows
    if not marks.any():
        return np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64)
    others = np.concatenate([[-1], np.flatnonzero(~marks), [rows.total]])
    first, last = others[others.searchsorted(rows.starts)], others[others.searchsorted(rows.ends) - 1]
    return np.minimum(first - rows.starts, rows.lengths), np.minimum(rows.ends - 1 - last, rows.lengths)
