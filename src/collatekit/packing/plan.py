"""Which examples share a row: lengths in, indices out. Plans are stored data: see docs/reference/plan-format.md."""

from typing import Literal

import numpy as np

from ..backends import Array
from ..rows.ragged import Ragged
from .histogram import Fill, Histogram, fill_table, histogram_of, narrowed, row_of_each_place
from .mixed import mixed_rows
from .shuffle import Permutation, epoch_permutations, longest_first, sort_pairs
from .tight import tight_rows

PlanKind = Literal["tight", "mixed"]


class Plan:
    """Rows of at most `capacity` tokens, for integer lengths from 0 to `capacity`. The caller checks the lengths.

    The lengths in each row are fixed. An epoch chooses which example of a length takes which place, and the row order.
    """

    def __init__(self, lengths: Array, capacity: int, kind: PlanKind = "tight") -> None:
        self._lengths, self._capacity, self._kind = narrowed(np.asarray(lengths)), int(capacity), kind
        histogram = histogram_of(self._lengths)
        empty = histogram.pop(0, 0)
        # The places of a mixed plan are listed one by one. All others are kept as ranges, which take far less memory.
        fills: list[Fill] = []
        self._listed_places = np.zeros(0, np.uint32)
        if kind == "mixed":
            self._rows, self._listed_places = mixed_rows(histogram, self._capacity)
        else:
            self._rows, fills = tight_rows(histogram, self._capacity)
        if empty:  # They are spread evenly, so that no row gets a very long list of examples.
            self._rows = max(self._rows, 1)
            each, extra = divmod(empty, self._rows)
            fills += [(0, 0, extra, each + 1), (0, extra, self._rows - extra, each)]
        self._fills = fill_table(fills)

    def __len__(self) -> int:
        return self._rows

    def saved(self) -> dict[str, object]:
        """The arguments that give this plan."""
        return {"lengths": self._lengths, "capacity": self._capacity, "kind": self._kind}

    def arrange(self, seed: int, epoch: int) -> Ragged:
        """The examples of each row in this epoch, as int64."""
        return self._arrange(*epoch_permutations(seed, epoch))

    def in_order(self) -> Ragged:
        """Rows in the order of their numbers, and examples of one length in the order of their indices."""
        return self._arrange(Permutation(), Permutation())

    def _arrange(self, of_examples: Permutation, of_rows: Permutation) -> Ragged:
        examples = longest_first(self._lengths, of_examples)
        rows = of_rows.apply(np.concatenate([self._listed_places, row_of_each_place(self._fills)]))
        rows, places = sort_pairs(rows, np.arange(len(examples), dtype=np.uint32))
        is_boundary = np.ones(len(examples) + 1, bool)
        np.not_equal(rows[1:], rows[:-1], out=is_boundary[1:-1])
        examples = examples[places]
        del rows, places  # They would add to the peak of memory.
        return Ragged(examples.astype(np.int64), np.diff(np.flatnonzero(is_boundary)))


def rows_needed(histogram: Histogram, capacity: int) -> int:
    """The rows of a tight plan, for counts of lengths in any order."""
    positive = {length: histogram[length] for length in sorted(histogram, reverse=True) if length}
    return max(tight_rows(positive, capacity).rows, int(any(histogram.values())))
