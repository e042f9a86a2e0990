"""Which examples share a row: lengths in, indices out. Plans are stored data, specified in docs/plan-format.md."""

import itertools

import numpy as np

from ..backends import Array
from .best_fit import best_fit
from .histogram import FilledRows, Histogram, histogram_of, narrowed
from .shuffle import Permutation, epoch_permutations, longest_first, sort_pairs
from .triples import triples_first

# Each step of the search for triples takes time in proportion to the capacity.
MAX_CAPACITY_FOR_TRIPLES = 2**17


class EpochRows:
    """The examples of every row, in one epoch. Indices are int64, and read-only."""

    def __init__(self, indices: Array, offsets: Array) -> None:
        indices.flags.writeable = False
        self._indices = indices
        self._starts, self._ends = offsets[:-1], offsets[1:]

    def __len__(self) -> int:
        return len(self._starts)

    def row(self, index: int) -> Array:
        return self._indices[self._starts[index] : self._ends[index]]

    def flat(self) -> tuple[Array, Array]:
        """The examples of all rows end to end, and how many each row has."""
        return self._indices, self._ends - self._starts


class Plan:
    """Rows of at most `capacity` tokens, for integer lengths from 0 to `capacity`. The caller checks those.

    The lengths in each row are fixed. An epoch chooses which example of a length takes which place, and the row order.
    """

    def __init__(self, lengths: Array, capacity: int) -> None:
        self._lengths = narrowed(np.asarray(lengths))
        self._capacity = int(capacity)
        self._rows, fills = _pack(histogram_of(self._lengths), self._capacity)
        table = np.fromiter(itertools.chain.from_iterable(fills), np.int64, 4 * len(fills)).reshape(-1, 4)
        self._fills = table[np.lexsort((table[:, 1], -table[:, 0])), 1:]

    def __len__(self) -> int:
        return self._rows

    def __reduce__(self) -> tuple[type["Plan"], tuple[Array, int]]:
        return Plan, (self._lengths, self._capacity)

    def arrange(self, seed: int, epoch: int) -> EpochRows:
        return self._arrange(*epoch_permutations(seed, epoch))

    def in_order(self) -> EpochRows:
        """Rows in the order in which they were opened, and examples of one length in the order of their indices."""
        return self._arrange(Permutation(), Permutation())

    def _arrange(self, of_examples: Permutation, of_rows: Permutation) -> EpochRows:
        examples = longest_first(self._lengths, of_examples)
        rows, places = sort_pairs(self._row_of_each_place(of_rows), np.arange(len(examples), dtype=np.uint32))
        is_boundary = np.ones(len(examples) + 1, bool)
        np.not_equal(rows[1:], rows[:-1], out=is_boundary[1:-1])
        examples = examples[places]
        del rows, places  # or they would add to the peak of memory
        return EpochRows(examples.astype(np.int64), np.flatnonzero(is_boundary))

    def _row_of_each_place(self, of_rows: Permutation) -> Array:
        """The permuted row numbers, for the places from the longest to the shortest."""
        firsts, sizes, copies = self._fills.T
        rows = np.arange(sizes.sum(), dtype=np.uint32)
        rows += (firsts + sizes - sizes.cumsum()).astype(np.uint32).repeat(sizes)  # modulo 2**32
        return of_rows.apply(rows).repeat(copies.repeat(sizes))


def rows_needed(histogram: Histogram, capacity: int) -> int:
    return _pack(dict(sorted(histogram.items(), reverse=True)), capacity).rows


def _pack(histogram: Histogram, capacity: int) -> FilledRows:
    empty = histogram.pop(0, 0)
    packing = best_fit(histogram, capacity)
    if capacity <= MAX_CAPACITY_FOR_TRIPLES and _is_loose(packing.rows, histogram, capacity):
        packing = min(packing, triples_first(histogram, capacity), key=lambda candidate: candidate.rows)
    return _with_empty_examples(packing, empty) if empty else packing


def _is_loose(rows: int, histogram: Histogram, capacity: int) -> bool:
    """Whether the rows are more than 1% above what any packing needs."""
    tokens = sum(length * count for length, count in histogram.items())
    over_half = sum(count for length, count in histogram.items() if 2 * length > capacity)
    return rows > 0 and 100 * rows > 101 * max(-(-tokens // capacity), over_half)


def _with_empty_examples(packing: FilledRows, count: int) -> FilledRows:
    """Spread evenly, so that no row gets a very long list."""
    rows = max(packing.rows, 1)
    each, extra = divmod(count, rows)
    return FilledRows(rows, [*packing.fills, (0, 0, extra, each + 1), (0, extra, rows - extra, each)])
