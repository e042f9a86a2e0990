"""Per-row arithmetic on values that lie end to end."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..backends import Array

_LONG_ROW = 48  # from here on, copying a row is quicker than computing it


class Segments:
    """The shape of a `Ragged`, which aligned columns share."""

    __slots__ = ("ends", "lengths", "sizes", "starts", "total")
    lengths: Array
    starts: Array
    ends: Array
    sizes: list[int]  # the lengths again, since a list is quicker for the few rows of a batch

    def __init__(self, lengths: ArrayLike) -> None:
        if isinstance(lengths, list):
            self.sizes, self.total = lengths, sum(lengths)
        else:
            self._fill(lengths)

    def _fill(self, lengths: ArrayLike) -> None:
        self.lengths = np.array(lengths, np.int64)
        self.lengths.setflags(write=False)
        self.ends = self.lengths.cumsum()
        self.starts = self.ends - self.lengths
        self.total = int(self.ends[-1]) if len(self.ends) else 0

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            """Each form of the lengths is made from the other when it is first needed."""
            if name == "sizes":
                self.sizes = self.lengths.tolist()
            elif name in ("lengths", "starts", "ends"):
                self._fill(object.__getattribute__(self, "sizes"))
            return object.__getattribute__(self, name)

    def __len__(self) -> int:
        return len(self.sizes)

    def spread(self, per_row: Array) -> Array:
        """Each row's value, once for each of its entries."""
        return per_row.repeat(self.lengths, 0)

    def positions(self, start: int = 0) -> Array:
        if len(self) * _LONG_ROW > self.total:
            return self.indices(np.int64(start))
        counting = np.arange(start, start + max(self.sizes, default=0))
        return np.concatenate([counting[:0], *(counting[:size] for size in self.sizes)])

    def indices(self, starts: Array | np.int64) -> Array:
        """Where the entries would be if each row began at its place in `starts`."""
        indices: Array = np.arange(self.total, dtype=np.int64)
        indices += self.spread(starts - self.starts)
        return indices

    def gather(self, values: Array, starts: Array) -> Array:
        """Rows of these lengths, each from its place in `starts`."""
        if len(self) * _LONG_ROW >= self.total:
            return values.take(self.indices(starts), 0)
        return np.concatenate(
            [values[at : at + size] for at, size in zip(starts.tolist(), self.sizes, strict=True) if size]
        )

    def matches(self, other: "Segments") -> bool:
        return self is other or self.sizes == other.sizes

    def firsts(self) -> Array:
        """The index of the first entry of each row that has one."""
        return self.starts[self.lengths > 0]

    def sum(self, values: Array, dtype: type = np.int64) -> Array:
        """Along the last axis."""
        if len(self) and all(self.sizes):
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
