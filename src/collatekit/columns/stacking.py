"""A column that needs no padding as one array, with the dtype that upstream would give it."""

from typing import Any

import numpy as np

from ..backends import NUMPY, Array, Backend, backend_of, to_numpy
from .conventions import holds_ids
from .errors import bad_value
from .integer_lists import pack_integers
from .values import NUMERIC, PYTHON_NUMBERS, first_leaf, is_sequence, to_integers, to_numbers, to_python

PAD_THEM = "Pad the rows to one length: pass padding=True, or use a collator that pads."


def for_backend(name: str, array: Array, backend: Backend, literal: bool = False) -> Array:
    """The array in a dtype that `backend.from_numpy` takes without losing a value."""
    kind = array.dtype.kind
    if kind == "u" and (literal or holds_ids(name)):
        array = to_integers(name, array)
    if literal and kind in "iuf":
        array = array.astype(backend.literal_dtype(array) if array.size else backend.literal_integer, copy=False)
    limits = backend.integer_limits() if kind in "iu" and array.itemsize == 8 else None
    if limits is not None and array.size and (array.min() < limits[0] or array.max() > limits[1]):
        index = int(((array < limits[0]) | (array > limits[1])).argmax())
        row = index // (array.size // len(array)) if array.ndim else 0
        fix = "Turn on jax_enable_x64, or remove the column."
        raise bad_value(name, row, array.flat[index].item(), "does not fit in 32 bits", fix)
    return array


def row_lengths(rows: Any) -> list[int] | None:
    """`None` unless every row is a sequence."""
    if type(rows) is not list:
        return [rows.shape[1]] * len(rows) if len(rows.shape) > 1 else None
    if set(map(type, rows)) == {list} or all(map(is_sequence, rows)):
        return list(map(len, rows))
    return None


def is_text(rows: Any) -> bool:
    leaf = first_leaf(rows)
    if backend_of(leaf) is not None and _may_hold_text(leaf):
        leaf = first_leaf(to_python(leaf))
    return isinstance(leaf, (str, bytes))


def _may_hold_text(tensor: Any) -> bool:
    return getattr(tensor.dtype, "kind", "f") in "USO" or getattr(tensor.dtype, "name", "") == "string"


def stack_numbers(name: str, rows: Any, fix: str = PAD_THEM) -> Array:
    """Equally shaped numeric rows as a new array, or an error about the first row that is not one of them."""
    if type(rows) is not list:
        return to_numbers(name, 0, rows).copy()
    kinds = set(map(type, rows))
    if kinds == {list} and len(set(map(len, rows))) == 1 and (packed := pack_integers(rows)) is not None:
        return packed.reshape(len(rows), len(rows[0]), *packed.shape[1:])
    if kinds <= {int, float, bool, np.ndarray} or all(issubclass(kind, np.number) for kind in kinds):
        try:
            stacked = np.array(rows)
        except ValueError:
            pass
        else:
            # Integers too large for int64 turn into floats or objects on the way.
            if stacked.dtype.kind in "bi" or (stacked.dtype.kind in NUMERIC and int not in kinds):
                return stacked
    arrays = [to_numbers(name, index, row) for index, row in enumerate(rows)]
    for index, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise bad_value(name, index, array.shape, f"is its shape, but row 0 has {arrays[0].shape}", fix)
    return np.array(arrays) if arrays else np.empty(0, np.int64)


def stack_natively(name: str, rows: Any, backend: Backend) -> Any:
    """Rows that are NumPy's arrays or the backend's tensors, if they keep their dtype. Otherwise `None`."""
    if type(rows) is not list or not rows:
        return None
    if type(rows[0]) is np.ndarray and not backend.narrows_listed_integers:
        array = NUMPY.stack(rows)
        return None if array is None else for_backend(name, array, backend)
    stacked = backend.stack(rows) if backend.owns(rows[0]) else None
    return None if stacked is None or (holds_ids(name) and backend.is_unsigned(stacked)) else stacked


def stack_column(name: str, rows: Any, backend: Backend, *, via_lists: bool = False, fix: str = PAD_THEM) -> Any:
    """An array for `backend.from_numpy`, a finished tensor, or a list of the text that the backend cannot hold.

    With `via_lists`, arrays get the dtypes that they would after a trip through lists, as in upstream's `pad`.
    """
    if not via_lists and (stacked := stack_natively(name, rows, backend)) is not None:
        return stacked
    if is_text(rows):
        return _text(to_python(rows), backend)
    leaf = first_leaf(rows)
    literal = type(leaf) in PYTHON_NUMBERS or (via_lists and not isinstance(leaf, np.generic))
    array = stack_numbers(name, rows, fix)
    if backend.narrows_listed_integers and not backend.owns(leaf):
        literal = literal or array.dtype.kind == "i" or (array.dtype.kind == "u" and holds_ids(name))
    return for_backend(name, array, backend, literal)


def _text(rows: list[Any], backend: Backend) -> Any:
    if not backend.holds_text:
        return rows
    try:
        array = np.array(rows)
    except ValueError:
        return rows
    if array.dtype.kind == "O" and backend is not NUMPY:
        return rows
    return array


def stack_loosely(name: str, rows: Any, *, via_lists: bool = False) -> Array:
    """As `stack_column` for NumPy, where what fits in no numeric array goes into an array of objects."""
    lengths = row_lengths(rows)
    if lengths is not None and len(set(lengths)) > 1:
        ragged = np.empty(len(rows), object)
        for index, row in enumerate(rows):
            ragged[index] = np.array(to_python(row) if via_lists else row)
        return ragged
    try:
        return np.asarray(stack_column(name, rows, NUMPY, via_lists=via_lists))
    except ValueError as error:
        try:
            return np.array(to_python(rows))
        except ValueError:
            raise error from None


def to_tensor(name: str, value: Any, backend: Backend) -> Any:
    """Any one value of a `BatchEncoding` in the given framework. `None` and text that it cannot hold are kept."""
    if value is None or backend.owns(value):
        return value
    if isinstance(value, (list, tuple)):
        rows = value if type(value) is list else list(value)
        result = stack_loosely(name, rows) if backend is NUMPY else stack_column(name, rows, backend)
    elif is_text(value) or (backend is NUMPY and backend_of(value) is None):
        result = to_numpy(value) if backend.holds_text else to_python(value)
    else:
        result = for_backend(name, to_numbers(name, 0, value).copy(), backend, type(value) in PYTHON_NUMBERS)
    return backend.from_numpy(result) if isinstance(result, np.ndarray) else result
