"""What the planners take and give. They never see single examples, so their time goes by the distinct lengths."""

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
    """A copy in the smallest unsigned type."""
    longest = int(lengths.max(initial=0))
    if max(longest, len(lengths)) >= 2**32:
        raise ValueError(
            f"There are {len(lengths):,} examples of up to {longest:,} tokens, and both numbers must fit in 32 bits. "
            "Split the dataset, or its longest examples."
        )
    return lengths.astype(np.min_scalar_type(longest))


def histogram_of(lengths: Array) -> Histogram:
    # More processors have a vectorized sort for 32 bits than for fewer.
    distinct, counts = np.unique(lengths.astype(np.uint32), return_counts=True)
    return dict(zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True))
