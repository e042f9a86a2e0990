"""The lengths in each row for `plan="mixed"`: every row gets its share of long and of short examples.

Dealing each example to the emptiest row mixes well, but leaves some rows a little too full and others a little too
empty. So each row gives one example back, and best fit evens the rows out with those.
"""

import numpy as np

from ..backends import Array
from .histogram import Histogram, fill_table, histogram_of, row_of_each_place
from .shuffle import sort_pairs
from .tight import best_fit, tight_rows


def mixed_rows(histogram: Histogram, capacity: int) -> tuple[int, Array]:
    """The number of rows, and the row of each positive length: longest first, and then by rising row."""
    lengths = np.fromiter(histogram, np.uint32).repeat(np.fromiter(histogram.values(), np.int64))
    count = tight_rows(histogram, capacity).rows
    rows, turns, tokens, sizes = _deal(lengths, count)
    if int(tokens.max(initial=0)) > capacity:
        # The turn differs from row to row, so that best fit has all lengths to choose from. A row is too full by
        # less than its shortest example, so it fits whichever it gives back. Its first example, of turn 0, stays.
        turn_to_give_back = (1 + np.arange(count) % np.maximum(sizes - 1, 1)).astype(np.uint32)
        given_back = np.flatnonzero(turns == turn_to_give_back[rows])
        tokens[rows[given_back]] -= lengths[given_back]

        # Best fit takes ranges of rows with the same room, so the rows are numbered anew by their room.
        rooms, old_numbers = sort_pairs(capacity - tokens, np.arange(count, dtype=np.uint32))
        new_numbers = np.empty(count, np.uint32)
        new_numbers[old_numbers] = np.arange(count)
        rows = new_numbers[rows]
        ranges = (part.tolist() for part in np.unique(rooms, return_index=True, return_counts=True))
        count, fills = best_fit(histogram_of(lengths[given_back]), capacity, count, zip(*ranges, strict=True))
        rows[given_back] = row_of_each_place(fill_table(fills))
    return count, sort_pairs(~lengths, rows)[1].copy()


def _deal(lengths: Array, count: int) -> tuple[Array, Array, Array, Array]:
    """Give each of the falling lengths to the emptiest of `count` rows, however full that gets.

    Return each length's row and how many came to that row before it, and then each row's tokens and examples.
    """
    rows, turns = np.empty(len(lengths), np.uint32), np.empty(len(lengths), np.uint32)
    sizes = np.zeros(count, np.uint32)
    shift = count.bit_length()
    row_bits = (1 << shift) - 1
    queue = np.arange(count, dtype=np.int64)  # Each entry is `tokens << shift | row`, and they stay sorted.
    dealt = 0
    while dealt < len(lengths):
        # One round serves the front of the queue at once, up to where a row that was served would be next again.
        most = min(int(queue.searchsorted(queue[0] + (int(lengths[dealt]) << shift))), len(lengths) - dealt)
        after = queue[:most] + (lengths[dealt : dealt + most].astype(np.int64) << shift)
        served = int(np.count_nonzero(queue[:most] < np.minimum.accumulate(after)))
        own = queue[:served] & row_bits
        rows[dealt : dealt + served], turns[dealt : dealt + served] = own, sizes[own]
        sizes[own] += 1
        unchanged_from = queue.searchsorted(after[:served].max())
        queue[:served] = after[:served]
        queue[:unchanged_from].sort()
        dealt += served
    tokens = np.empty(count, np.int64)
    tokens[queue & row_bits] = queue >> shift
    return rows, turns, tokens, sizes
