"""Single values as they are stored: Python's, NumPy's or a framework's."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ..backends import Array, backend_of, to_numpy
from ..errors import bad_value

NUMERIC = "biufc"
PYTHON_NUMBERS = (int, float, bool)


class Column(Protocol):
    """One entry for each row: a list, or an array or tensor whose first axis is the rows."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __getitem__(self, index: int, /) -> Any: ...


class ListColumn:
    """Stands for a column of Python's lists, and makes one only if somebody asks for it."""

    def __init__(self, parts: list[Array], lengths: list[int]) -> None:
        self._parts, self.lengths = parts, lengths
        self._ends = list(itertools.accumulate(lengths))

    def values(self) -> Array:
        """End to end in new memory, in the dtype that the lists would give."""
        kind, size = self._parts[0].dtype.kind, self._parts[0].itemsize
        dtype = np.float64 if kind == "f" else np.int64 if kind == "i" or (kind == "u" and size < 8) else None
        return np.concatenate(self._parts, dtype=dtype)

    def first(self) -> object:
        return next((part[0].item() for part in self._parts if len(part)), 0)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> list[object]:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return list(self._parts[0][self._ends[index] - self.lengths[index] : self._ends[index]].tolist())

    def __iter__(self) -> Iterator[list[object]]:
        return map(self.__getitem__, range(len(self)))

    def tolist(self) -> list[list[object]]:
        return list(self)


def is_sequence(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return True
    shape = getattr(value, "shape", None)
    if shape is not None:
        return len(shape) > 0
    return hasattr(value, "__len__") and not isinstance(value, (str, bytes)) and not hasattr(value, "keys")


def first_leaf(value: object) -> object:
    """The first thing inside nested lists and tuples, or the integer 0 if they are empty."""
    while isinstance(value, (list, tuple)):
        if value and (not isinstance(value[0], (list, tuple)) or value[0]):
            value = value[0]
        else:
            value = next((item for item in value if not isinstance(item, (list, tuple)) or item), 0)
    return value.first() if type(value) is ListColumn else value


def depth(value: Any) -> int:
    """How many axes a value has, going by its first entries."""
    if type(value) is list and value and type(value[0]) is int:
        return 1
    if not is_sequence(value):
        return 0
    if backend_of(value) is not None and getattr(value.dtype, "kind", "") != "O":
        return len(value.shape)
    return 1 + depth(next(iter(value), None))


def to_python(value: object) -> Any:
    """Arrays and tensors as lists or scalars, wherever they are nested."""
    if isinstance(value, (list, tuple)):
        return list(value) if not value or type(value[0]) in PYTHON_NUMBERS else [to_python(item) for item in value]
    if backend_of(value) is not None:
        array = to_numpy(value)
        return to_python(array.tolist()) if array.dtype.kind == "O" else array.tolist()
    return value.tolist() if hasattr(value, "tolist") else value


def leaves(value: object) -> Iterator[object]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def not_numbers(column: str, row: int, value: object) -> ValueError:
    """The error for a value that does not make an array of numbers."""
    for leaf in leaves(to_python(value)):
        if leaf is None:
            return bad_value(column, row, leaf, "is not a number", "Fill in the value, or filter such rows out.")
        if not isinstance(leaf, (int, float, complex, np.number)):
            return bad_value(column, row, leaf, "is not a number", "Encode the column as numbers, or remove it.")
        if isinstance(leaf, int) and not -(2**63) <= leaf < 2**63:
            return bad_value(column, row, leaf, "does not fit in 64 bits", "Store it as text, or remove the column.")
    fix = "Give them one length or, for multiple choice, use DataCollatorForMultipleChoice."
    return bad_value(column, row, value, "holds sequences of different lengths", fix)


def to_numbers(column: str, row: int, value: object) -> Array:
    try:
        array = to_numpy(value)
        if array.dtype.kind == "O":
            array = np.array(to_python(array))
    except (ValueError, TypeError):
        raise not_numbers(column, row, value) from None
    if array.dtype.kind not in NUMERIC or (array.dtype == np.uint64 and array.size and array.max() >= 2**63):
        raise not_numbers(column, row, value)
    return in_native_order(array)


def in_native_order(array: Array) -> Array:
    """Frameworks refuse the other byte order, which files from other machines have."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def first_fraction(array: Array) -> int | None:
    """The flat index of the first value that int64 cannot hold exactly."""
    if array.dtype.kind == "f":
        wrong = ~((array == np.rint(array)) & (np.abs(array.astype(np.float64, copy=False)) < 2.0**63))
    elif array.dtype == np.uint64:
        wrong = array >= 2**63
    else:
        return None
    return int(wrong.argmax()) if wrong.any() else None


def to_integers(column: str, array: Array, lengths: list[int] | None = None, otherwise: str = "") -> Array:
    """The array as int64. Its first axis is the rows or, given their `lengths`, their values end to end."""
    index = first_fraction(array)
    if index is not None:
        entry = index // (array.size // len(array))
        row = entry if lengths is None else int(np.searchsorted(np.cumsum(lengths), entry, "right"))
        fix = "Ids and class labels are whole numbers: round them first. " + (otherwise or "Or use another column.")
        raise bad_value(column, row, array.flat[index].item(), "is not a 64-bit integer", fix)
    return array.astype(np.int64, copy=False)


def row_lengths(rows: Column) -> list[int] | None:
    """`None` unless every row is a sequence."""
    if type(rows) is ListColumn:
        return rows.lengths
    if type(rows) is not list:
        shape: Sequence[int] = getattr(rows, "shape", ())
        return [shape[1]] * len(rows) if len(shape) > 1 else None
    if set(map(type, rows)) == {list} or all(map(is_sequence, rows)):
        return list(map(len, rows))
    return None


def is_opaque(rows: Column) -> bool:
    """Whether the column holds text or records, such as chat messages, which are passed on as they are."""
    leaf = first_leaf(rows)
    if leaf is None and type(rows) is list:  # rows of mixed sources
        leaf = first_leaf([row for row in rows if row is not None])
    if backend_of(leaf) is not None and _may_hold_text(leaf):
        leaf = first_leaf(to_python(leaf))
    return isinstance(leaf, (str, bytes, dict))


def _may_hold_text(tensor: Any) -> bool:
    return getattr(tensor.dtype, "kind", "f") in "USO" or getattr(tensor.dtype, "name", "") == "string"
