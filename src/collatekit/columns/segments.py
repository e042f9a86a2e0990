"""Per-row arithmetic on values that lie end to end."""

from typing import Any

import numpy as np

from ..backends import Array


class Segments:
    def __init__(self, lengths: Any) -> None:
        self.lengths: Array = np.asarray(lengths, np.int64)
        self.ends: Array = self.lengths.cumsum()
        self.starts: Array = self.ends - self.lengths
        self.total = int(self.ends[-1]) if len(self.ends) else 0

    def __len__(self) -> int:
        return len(self.lengths)

    def spread(self, per_row: Array) -> Array:
        """Each row's value, once for each of its entries."""
        return per_row.repeat(self.lengths)

    def positions(self) -> Array:
        positions: Array = np.arange(self.total, dtype=np.int64)
        positions -= self.spread(self.starts)
        return positions

    def firsts(self) -> Array:
        """The index of the first entry of each row that has one."""
        return np.compress(self.lengths, self.starts)

    def sum(self, values: Array, dtype: type = np.int64) -> Array:
        """Along the last axis."""
        if self.lengths.all():
            return np.asarray(np.add.reduceat(values, self.starts, -1, dtype))
        sums: Array = np.zeros((*values.shape[:-1], len(self)), dtype)
        if self.total:
            sums[..., self.lengths > 0] = np.add.reduceat(values, self.firsts(), -1, dtype)
        return sums

    def smallest(self, priorities: Array, among: Array, counts: Array) -> Array:
        """Mark in each row the `counts` entries of `among` with the lowest 32-bit priorities. Ties go to the first."""
        candidates = np.flatnonzero(among)
        groups = Segments(self.sum(among))
        keys = groups.spread(np.arange(len(self), dtype=np.int64) << 32) | priorities[candidates]
        in_order = candidates[np.argsort(keys, kind="stable")]
        chosen = np.zeros(self.total, bool)
        chosen[in_order[groups.positions() < groups.spread(counts)]] = True
        return chosen
