"""Per-row arithmetic on values that lie end to end."""

import numpy as np
from numpy.typing import ArrayLike

from ..backends import Array


class Segments:
    """The shape of a `Ragged`, which aligned columns share."""

    def __init__(self, lengths: ArrayLike) -> None:
        self.lengths: Array = np.array(lengths, np.int64)
        self.lengths.flags.writeable = False
        self.ends: Array = self.lengths.cumsum()
        self.starts: Array = self.ends - self.lengths
        self.total = int(self.ends[-1]) if len(self.ends) else 0

    def __len__(self) -> int:
        return len(self.lengths)

    def spread(self, per_row: Array) -> Array:
        """Each row's value, once for each of its entries."""
        return per_row.repeat(self.lengths, 0)

    def positions(self) -> Array:
        positions: Array = np.arange(self.total, dtype=np.int64)
        positions -= self.spread(self.starts)
        return positions

    def indices(self, starts: Array | np.int64) -> Array:
        """Where the entries would be if each row began at its place in `starts`."""
        indices: Array = np.arange(self.total, dtype=np.int64)
        indices += self.spread(starts - self.starts)
        return indices

    def matches(self, other: "Segments") -> bool:
        return self is other or self.lengths.tobytes() == other.lengths.tobytes()

    def firsts(self) -> Array:
        """The index of the first entry of each row that has one."""
        return self.starts[self.lengths > 0]

    def sum(self, values: Array, dtype: type = np.int64) -> Array:
        """Along the last axis."""
        if self.lengths.all():
            return np.asarray(np.add.reduceat(values, self.starts, -1, dtype))
        sums: Array = np.zeros((*values.shape[:-1], len(self)), dtype)
        if self.total:
            sums[..., self.lengths > 0] = np.add.reduceat(values, self.firsts(), -1, dtype)
        return sums

    def smallest(self, priorities: Array, among: Array | None, counts: Array) -> Array:
        """Mark in each row the `counts` entries of `among` with the lowest 32-bit priorities. Ties go to the first."""
        if among is not None:
            chosen = np.zeros(self.total, bool)
            chosen[among] = Segments(self.sum(among)).smallest(priorities[among], None, counts)
            return chosen
        counts = np.minimum(np.maximum(counts, 0), self.lengths)
        keys = self.spread(np.arange(len(self), dtype=np.int64) << 32) | priorities
        last_taken = np.append(-1, np.sort(keys))[self.starts + counts]
        chosen = keys <= self.spread(last_taken)
        if np.count_nonzero(chosen) != counts.sum():  # a tie, for which the order matters
            chosen[np.argsort(keys, kind="stable")] = self.positions() < self.spread(counts)
        return chosen
