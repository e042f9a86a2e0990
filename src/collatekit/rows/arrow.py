"""Arrow columns, read from their buffers. pyarrow is never imported here: whoever has a table has imported it."""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backends import Array
from .values import ListColumn

NOT_A_LIST = -1  # the length of a row that is `None`, or a single value

_LISTS = ("list<", "large_list<", "fixed_size_list<")
_NUMBERS = ("int", "uint", "float", "double", "halffloat", "bool")


def list_depth(kind: Any) -> int:
    """For an Arrow type: 1 for lists of numbers, 2 for lists of such lists, and so on. Any other type gives 0."""
    depth = 0
    while str(kind).startswith(_LISTS):
        kind, depth = kind.value_type, depth + 1
    return depth if str(kind).startswith(_NUMBERS) else 0


def read_arrow_column(column: Any) -> ListColumn | list[object]:
    """A column of a batch, in a form that reads as a list of rows."""
    chunks = _chunks_of(column)
    if not chunks or list_depth(column.type) != 1 or any(one.null_count or one.flatten().null_count for one in chunks):
        return list(column.to_pylist())
    values = [chunk.flatten().to_numpy(zero_copy_only=False) for chunk in chunks]
    return ListColumn(values, np.concatenate([np.diff(_offsets(chunk)) for chunk in chunks]).tolist())


def _chunks_of(column: Any) -> list[Any]:
    return list(getattr(column, "chunks", [column]))


def _offsets(chunk: Any) -> Array:
    """Where each row starts in `chunk.values`, and where the last one ends."""
    if hasattr(chunk.type, "list_size"):
        return np.arange(chunk.offset, chunk.offset + len(chunk) + 1) * int(chunk.type.list_size)
    return np.asarray(chunk.offsets.to_numpy()) if len(chunk) else np.zeros(1, np.int32)


class LazyList:
    """One row of a list column that NumPy cannot view, such as Arrow's booleans. A slice reads only its own entries."""

    def __init__(self, entries: Any, as_list: bool) -> None:
        self._entries, self._as_list = entries, as_list

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[object]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int | slice) -> object:
        part, is_nested = self._entries[index], hasattr(self._entries.type, "value_type")
        if not isinstance(index, slice):
            return LazyList(part.values, self._as_list) if is_nested and part.is_valid else part.as_py()
        if is_nested or part.null_count:
            return part.to_pylist()
        values = part.to_numpy(zero_copy_only=False)
        return values.tolist() if self._as_list else values


def loaded(value: object) -> object:
    """The value itself or, for a `LazyList`, all of its entries."""
    return value[:] if type(value) is LazyList else value


class ArrowColumn:
    """A column of a dataset, read a few rows at a time. Nothing is copied but what is asked for.

    With `as_lists`, rows of numbers become Python's lists. Without it they are NumPy arrays, and views if possible.
    """

    def __init__(self, column: Any, as_lists: bool) -> None:
        self.column, self.depth, self._as_lists = column, list_depth(column.type), as_lists
        self.chunks = _chunks_of(column)
        self._firsts = [0, *itertools.accumulate(map(len, self.chunks))]
        self._opened: dict[int, tuple[Any, memoryview, bool]] = {}

    def rows(self, indices: list[int]) -> list[object]:
        """A list of numbers is a view or a `LazyList`, and any other value is Python's own."""
        rows, firsts, opened, is_numbers = [], self._firsts, self._opened, self.depth > 0
        for index in indices:
            number = bisect.bisect_right(firsts, index) - 1
            place = index - firsts[number]
            if not is_numbers:
                rows.append(self.chunks[number][place].as_py())
                continue
            values, offsets, has_nulls = opened.get(number) or self._open(number)
            row = values[offsets[place] : offsets[place + 1]]
            if has_nulls and not self.chunks[number][place].is_valid:
                row = None
            elif type(row) is not np.ndarray:
                row = LazyList(row, self._as_lists)
            rows.append(row)
        return rows

    def _open(self, number: int) -> tuple[Any, memoryview, bool]:
        """A chunk's values (as a NumPy view if there can be one), its offsets, and whether a row is `None`."""
        chunk = self.chunks[number]
        values = chunk.values
        if not self._as_lists and self.depth == 1 and str(values.type) != "bool" and not values.null_count:
            values = values.to_numpy()
        return self._opened.setdefault(number, (values, _offsets(chunk).data, chunk.null_count > 0))

    def lengths(self) -> Array:
        """The entries in each row of a list column, or `NOT_A_LIST` for a row that is `None`."""
        lengths = np.concatenate([np.zeros(0, np.int32), *(np.diff(_offsets(chunk)) for chunk in self.chunks)])
        if self.column.null_count:
            lengths[self.column.is_null().to_numpy(zero_copy_only=False)] = NOT_A_LIST
        return lengths

    def flat(self, start: int, wanted: Array) -> Array:
        """The numbers of the rows from `start` on for which `wanted` is true, end to end. `None` becomes NaN."""
        part = self.column[start : start + len(wanted)]
        chunks = _chunks_of(part if wanted.all() else part.filter(wanted))
        parts = [chunk.flatten().to_numpy(zero_copy_only=False) for chunk in chunks]
        flat = parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, bool), *parts])
        return np.asarray(flat, np.float64 if flat.dtype.kind == "O" else None)
