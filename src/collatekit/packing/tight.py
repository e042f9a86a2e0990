"""The lengths in each row for `plan="tight"`: as few rows as we can find. The time goes by the distinct lengths."""

from collections import Counter
from collections.abc import Iterable
from heapq import heappop, heappush

import numpy as np

from .histogram import Fill, FilledRows, Histogram

# Each step of the search for triples takes time in proportion to the capacity.
MAX_CAPACITY_FOR_TRIPLES = 2**17


def tight_rows(histogram: Histogram, capacity: int) -> FilledRows:
    """Pack positive lengths by best fit. If that leaves much room, also try exact triples, and keep the better."""
    packing = best_fit(histogram, capacity)
    if capacity <= MAX_CAPACITY_FOR_TRIPLES and _is_loose(packing.rows, histogram, capacity):
        return min(packing, _triples_first(histogram, capacity), key=lambda candidate: candidate.rows)
    return packing


def _is_loose(rows: int, histogram: Histogram, capacity: int) -> bool:
    """Whether the rows are more than 1% above what any packing needs."""
    tokens = sum(length * count for length, count in histogram.items())
    over_half = sum(count for length, count in histogram.items() if 2 * length > capacity)
    return 100 * rows > 101 * max(-(-tokens // capacity), over_half)


def best_fit(
    histogram: Histogram, capacity: int, first_row: int = 0, open_rows: Iterable[tuple[int, int, int]] = ()
) -> FilledRows:
    """Best-fit decreasing, in steps that each fill a whole range of rows with the same room.

    `open_rows` are ranges that exist already, as (room, first row, rows). New rows are numbered from `first_row`.
    """
    fills: list[Fill] = []
    shortest = min(histogram, default=0)
    # Both lists hold ranges as (-room, -first row, rows), and `too_tight` is a heap. Lengths fall, so a range that
    # comes to fit is tighter than all that fit already. A stack therefore keeps `fitting` sorted, with the best on top.
    fitting: list[tuple[int, int, int]] = []
    too_tight = sorted((-room, -first, rows) for room, first, rows in open_rows)
    end = first_row
    for length, left in histogram.items():
        while too_tight and -too_tight[0][0] >= length:
            fitting.append(heappop(too_tight))
        while left:
            if fitting:
                room, first, available = fitting.pop()
                room, first = -room, -first
            else:
                room, first, available = capacity, end, 0
            # A row stays the best fit until it has no room for another.
            copies = room // length
            if copies > left:
                copies = left
            rows = left // copies
            if not available:
                end += rows
            elif rows < available:
                fitting.append((-room, -first - rows, available - rows))
            else:
                rows = available
            fills.append((length, first, rows, copies))
            left -= rows * copies
            room -= length * copies
            if room >= length:
                fitting.append((-room, -first, rows))
            elif room >= shortest:
                heappush(too_tight, (-room, -first, rows))
    return FilledRows(end, fills)


def _triples_first(histogram: Histogram, capacity: int) -> FilledRows:
    """Make the rows that three examples fill exactly, and pack the rest by best fit.

    Best fit alone misses these rows: it pairs the long examples, which leaves no room for a third.
    """
    left = dict(histogram)
    fills: list[Fill] = []
    end = 0
    # Bit n of `present` is the length n, and of `mirrored` the length capacity - n. One AND finds all pairs of a sum.
    flags = np.zeros(capacity + 1, bool)
    flags[list(histogram)] = True
    present, mirrored = (int.from_bytes(np.packbits(f, bitorder="little"), "little") for f in (flags, flags[::-1]))
    for short in reversed(histogram):
        if 3 * short > capacity:
            break
        limit = (capacity - short) // 2
        while left[short]:
            middles = present & ((2 << limit) - 1) & (mirrored >> short)
            middle = middles.bit_length() - 1
            if middle < short:
                break
            triple = Counter((short, middle, capacity - short - middle))
            rows = min(left[length] // copies for length, copies in triple.items())
            limit = middle - 1
            if not rows:
                continue
            for length, copies in triple.items():
                fills.append((length, end, rows, copies))
                left[length] -= rows * copies
                if not left[length]:
                    present ^= 1 << length
                    mirrored ^= 1 << (capacity - length)
            end += rows
    rest = best_fit({length: count for length, count in left.items() if count}, capacity, end)
    return FilledRows(rest.rows, fills + rest.fills)
