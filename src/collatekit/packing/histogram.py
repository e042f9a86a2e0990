"""What the planners take and give: counts of lengths, and ranges of rows that hold the same lengths."""

import itertools
from typing import NamedTuple

import numpy as np

from ..backends import Array

# How many examples have each length, longest first.
Histogram = dict[int, int]

# (length, first row, rows, copies): each of these consecutive rows takes `copies` examples of the length.
Fill = tuple[int, int, int, int]


class FilledRows(NamedTuple):
    rows: int
    fills: list[Fill]


def narrowed(lengths: Array) -> Array:
    """A copy in the smallest unsigned type that holds the lengths."""
    longest = int(lengths.max(initial=0))
    if max(longest, len(lengths)) >= 2**32:
        raise ValueError(
            f"There are {len(lengths):,} examples of up to {longest:,} tokens, but both numbers must fit in 32 bits. "
            "Split the dataset, or its longest examples."
        )
    return lengths.astype(np.min_scalar_type(longest))


def histogram_of(lengths: Array) -> Histogram:
    # NumPy's sort is vectorized for 32-bit numbers on more processors than for narrower ones.
    distinct, counts = np.unique(lengths.astype(np.uint32), return_counts=True)
    return dict(zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True))


def fill_table(fills: list[Fill]) -> Array:
    """The first row, the rows and the copies of each fill, by falling length and then by rising row."""
    table = np.fromiter(itertools.chain.from_iterable(fills), np.int64, 4 * len(fills)).reshape(-1, 4)
    return table[np.lexsort((table[:, 1], -table[:, 0])), 1:]


def row_of_each_place(table: Array) -> Array:
    """A place is the room for one example in a row. This lists the places of a `fill_table`, in its order."""
    firsts, sizes, copies = table.T
    rows = np.arange(sizes.sum(), dtype=np.uint32)
    rows += (firsts + sizes - sizes.cumsum()).astype(np.uint32).repeat(sizes)  # Negative shifts wrap round, as needed.
    return rows.repeat(copies.repeat(sizes))
