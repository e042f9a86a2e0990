"""Rows of different lengths, end to end."""

import reprlib
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from ..backends import Array
from ..pickles import PickledAsData, Values

_LONG_ROW = 48  # from here on, copying a row is quicker than computing it


class Rows:
    """The lengths of rows that lie end to end. Columns that line up share one, and so compute their offsets once."""

    __slots__ = ("ends", "lengths", "sizes", "starts", "total")
    lengths: Array
    starts: Array
    ends: Array
    sizes: list[int]  # the lengths again, since a list is quicker for the few rows of a batch

    def __init__(self, lengths: ArrayLike) -> None:
        if isinstance(lengths, list) and type(total := sum(lengths)) is int:
            self.sizes, self.total = lengths.copy(), total
        else:
            self.lengths = np.array(lengths, np.int64)
            self.lengths.setflags(write=False)
            self.total = int(self.lengths.sum())

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            """Each form of the lengths is made when it is first needed."""
            if name == "sizes":
                self.sizes = self.lengths.tolist()
            elif name == "lengths":
                self.lengths = np.array(object.__getattribute__(self, "sizes"), np.int64)
                self.lengths.setflags(write=False)
            elif name in ("starts", "ends"):
                self.ends = self.lengths.cumsum()
                self.starts = self.ends - self.lengths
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

    def firsts(self) -> Array:
        """The index of the first entry of each row that has one."""
        return self.starts[self.lengths > 0]

    def sum(self, values: Array, dtype: type = np.int64) -> Array:
        """Along the last axis."""
        if self.sizes and all(self.sizes):
            return np.asarray(np.add.reduceat(values, self.starts, -1, dtype))
        sums: Array = np.zeros((*values.shape[:-1], len(self)), dtype)
        if self.total:
            sums[..., self.lengths > 0] = np.add.reduceat(values, self.firsts(), -1, dtype)
        return sums

    def smallest(self, priorities: Array, among: Array | None, counts: Array) -> Array:
        """Mark in each row the `counts` entries of `among` with the lowest 32-bit priorities. Ties go to the first."""
        if among is not None:
            chosen = np.zeros(self.total, bool)
            chosen[among] = Rows(self.sum(among)).smallest(priorities[among], None, counts)
            return chosen
        counts = np.minimum(np.maximum(counts, 0), self.lengths)
        keys = self.spread(np.arange(len(self), dtype=np.int64) << 32) | priorities
        last_taken = np.append(-1, np.sort(keys))[self.starts + counts]
        chosen = keys <= self.spread(last_taken)
        if np.count_nonzero(chosen) != counts.sum():  # a tie, for which the order matters
            chosen[np.argsort(keys, kind="stable")] = self.positions() < self.spread(counts)
        return chosen


class Ragged(PickledAsData):
    """Rows of different lengths, stored end to end in one array, as Arrow stores lists. It is never written to.

    A *flat* array has one entry for each token of all rows. Every method works on all rows at once.

    Args:
        values: The flat tokens.
        lengths: The number of tokens in each row.

    Example:
        >>> from collatekit import Ragged
        >>> ids = Ragged([5, 6, 7, 8, 9], [3, 2])
        >>> ids.keep(ids.positions() > 0)
        Ragged([[6, 7], [9]])
        >>> Ragged.join(ids, ids.token(1))
        Ragged([[5, 6, 7, 1], [8, 9, 1]])
    """

    __slots__ = ("_values", "rows")
    _collatekit_private = __slots__

    def __init__(self, values: ArrayLike, lengths: ArrayLike | Rows) -> None:
        self._values: Array = np.asarray(values).view()
        self._values.setflags(write=False)
        # The offsets of the rows. They are for collatekit's own code, and may change.
        self.rows = lengths if isinstance(lengths, Rows) else Rows(lengths)
        if self._values.shape[:1] != (self.rows.total,):
            raise ValueError(
                f"The rows have {self.rows.total} tokens, but the values have the shape {self._values.shape}. "
                "Give one value for each token. If you have one for each row, call `spread` first."
            )

    def _collatekit_save(self) -> Values:
        return {"values": self._values, "lengths": self.lengths}

    def _collatekit_load(self, values: Values) -> None:
        Ragged.__init__(self, **values)

    @property
    def values(self) -> Array:
        """The tokens of all rows, as one flat array."""
        return self._values

    @property
    def lengths(self) -> Array:
        """The number of tokens in each row."""
        return self.rows.lengths

    def __len__(self) -> int:
        return len(self.rows.sizes)

    def __repr__(self) -> str:
        return f"Ragged({reprlib.repr([row.tolist() for row in np.split(self._values, self.rows.ends)[:-1]])})"

    def like(self, values: ArrayLike) -> "Ragged":
        """The same rows with other values: a flat array, or one number for all."""
        return Ragged(values if np.ndim(values) else np.full(self.rows.total, values), self.rows)

    def positions(self) -> Array:
        """Each token's place in its row."""
        return self.rows.positions()

    def spread(self, per_row: ArrayLike) -> Array:
        """Each row's value, once for each of its tokens."""
        return self.rows.spread(self._per_row(per_row))

    def sum(self) -> Array:
        """The total of each row."""
        return self.rows.sum(self._values, np.float64 if self._values.dtype.kind == "f" else np.int64)

    def cumsum(self) -> Array:
        """Each token's running total within its row, flat."""
        totals = self._values.cumsum()
        return np.asarray(totals - self.rows.spread(np.append(0, totals)[self.rows.starts]))

    def keep(self, mask: ArrayLike) -> "Ragged":
        """The tokens where the flat mask is true."""
        kept = self.like(mask).values.astype(bool, copy=False).nonzero()[0]
        return Ragged(
            self._values.take(kept, 0), kept.searchsorted(self.rows.ends) - kept.searchsorted(self.rows.starts)
        )

    def slice(self, start: ArrayLike | None = None, stop: ArrayLike | None = None) -> "Ragged":
        """`row[start:stop]` of each row. A bound is one number for all rows, or one for each."""
        first = 0 if start is None else self._bound(start)
        taken = Rows(np.maximum((self.lengths if stop is None else self._bound(stop)) - first, 0))
        return Ragged(taken.gather(self._values, self.rows.starts + first), taken)

    def token(self, id: ArrayLike, where: ArrayLike = True) -> "Ragged":
        """Rows that hold the token `id` where `where` is true, and else nothing. Each may have one value a row."""
        present = self._per_row(where).astype(bool)
        return Ragged(self._per_row(id)[present], present.astype(np.int64))

    @staticmethod
    def join(*parts: "Ragged") -> "Ragged":
        """Each row of the first part, followed by the same row of the next, and so on."""
        if len(set(map(len, parts))) != 1:
            raise ValueError(
                f"The parts have {list(map(len, parts))} rows. Pass at least one, with the same number of rows in each."
            )
        rows = Rows(sum(part.lengths for part in parts))
        filled = [part for part in parts if len(part.values)] or [parts[0]]  # an empty one has no say in the dtype
        pieces = Rows(np.array([part.lengths for part in filled]).ravel())
        by_row = np.arange(len(pieces)).reshape(len(filled), -1).T.ravel()
        values = np.concatenate([part.values for part in filled])
        return Ragged(Rows(pieces.lengths[by_row]).gather(values, pieces.starts[by_row]), rows)

    def _per_row(self, value: ArrayLike) -> Array:
        array = np.asarray(value)
        if array.ndim and len(array) != len(self):
            raise ValueError(
                f"There are {len(self)} rows, but {len(array)} values. Give one for each row, or just one."
            )
        return array if array.ndim else np.full(len(self), array)

    def _bound(self, bound: ArrayLike) -> Array:
        array = self._per_row(bound)
        if array.dtype.kind not in "biu":
            raise ValueError(f"A bound has the dtype {array.dtype}. Make it an integer, as with .astype(int).")
        within: Array = np.minimum(np.maximum(array + (array < 0) * self.lengths, 0), self.lengths)
        return within.astype(np.int64, copy=False)
