"""Rows that three examples fill exactly. Best fit misses them: it pairs long examples, and leaves no room for more."""

from collections import Counter

import numpy as np

from .best_fit import best_fit
from .histogram import Fill, FilledRows, Histogram


def triples_first(histogram: Histogram, capacity: int) -> FilledRows:
    """Pack positive lengths into exact triples, and what is left by best fit."""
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
