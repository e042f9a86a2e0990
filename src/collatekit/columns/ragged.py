"""Rows of different lengths, end to end."""

import reprlib

import numpy as np
from numpy.typing import ArrayLike

from ..backends import Array
from .segments import Segments


class Ragged:
    """Rows end to end, with their lengths: Arrow's list layout. It is never written to.

    A flat array has one entry for each token of all rows. Every method works on all rows at once.
    """

    __slots__ = ("_rows", "_values")

    def __init__(self, values: ArrayLike, lengths: ArrayLike | Segments) -> None:
        self._values: Array = np.asarray(values).view()
        self._values.setflags(write=False)
        self._rows = lengths if isinstance(lengths, Segments) else Segments(np.asarray(lengths))
        if self._values.shape[:1] != (self._rows.total,):
            raise ValueError(
                f"The rows have {self._rows.total} tokens, but the values have the shape {self._values.shape}. "
                "Give one value for each token; `spread` makes those from one for each row."
            )

    @property
    def values(self) -> Array:
        return self._values

    @property
    def lengths(self) -> Array:
        return self._rows.lengths

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"Ragged({reprlib.repr([row.tolist() for row in np.split(self._values, self._rows.ends)[:-1]])})"

    def like(self, values: ArrayLike) -> "Ragged":
        """The same rows with other values: a flat array, or one number for all."""
        return Ragged(values if np.ndim(values) else np.full(self._rows.total, values), self._rows)

    def positions(self) -> Array:
        """Each token's place in its row."""
        return self._rows.positions()

    def spread(self, per_row: ArrayLike) -> Array:
        """Each row's value, once for each of its tokens."""
        return self._rows.spread(self._per_row(per_row))

    def sum(self) -> Array:
        """One number for each row."""
        return self._rows.sum(self._values, np.float64 if self._values.dtype.kind == "f" else np.int64)

    def cumsum(self) -> Array:
        """Each token's running total within its row, flat."""
        totals = self._values.cumsum()
        return np.asarray(totals - self._rows.spread(np.append(0, totals)[self._rows.starts]))

    def keep(self, mask: ArrayLike) -> "Ragged":
        """The tokens where the flat mask is true."""
        kept = self.like(mask).values.astype(bool, copy=False).nonzero()[0]
        return Ragged(
            self._values.take(kept, 0), kept.searchsorted(self._rows.ends) - kept.searchsorted(self._rows.starts)
        )

    def slice(self, start: ArrayLike | None = None, stop: ArrayLike | None = None) -> "Ragged":
        """`row[start:stop]` of each row. A bound is one number for all rows, or one for each."""
        first = 0 if start is None else self._bound(start)
        taken = Segments(np.maximum((self.lengths if stop is None else self._bound(stop)) - first, 0))
        return Ragged(taken.gather(self._values, self._rows.starts + first), taken)

    def token(self, id: ArrayLike, where: ArrayLike = True) -> "Ragged":
        """As many rows, which hold the token where `where` is true and are otherwise empty. Either may go by row."""
        present = self._per_row(where).astype(bool)
        return Ragged(self._per_row(id)[present], present.astype(np.int64))

    @staticmethod
    def join(*parts: "Ragged") -> "Ragged":
        """Each row of the first part, followed by the same row of the next, and so on."""
        if len(set(map(len, parts))) != 1:
            raise ValueError(f"The parts have {list(map(len, parts))} rows. Join at least one, with as many in each.")
        rows = Segments(sum(part.lengths for part in parts))
        filled = [part for part in parts if len(part.values)] or [parts[0]]  # an empty one has no say in the dtype
        pieces = Segments(np.array([part.lengths for part in filled]).ravel())
        by_row = np.arange(len(pieces)).reshape(len(filled), -1).T.ravel()
        values = np.concatenate([part.values for part in filled])
        return Ragged(Segments(pieces.lengths[by_row]).gather(values, pieces.starts[by_row]), rows)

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
            raise ValueError(f"A bound has the dtype {array.dtype}. Make it whole, as with .astype(int).")
        within: Array = np.minimum(np.maximum(array + (array < 0) * self.lengths, 0), self.lengths)
        return within.astype(np.int64, copy=False)


def segments_of(column: Ragged) -> Segments:
    """For our own objectives, which need more arithmetic than the public methods offer."""
    return column._rows
