"""A column that needs no padding as one array, of the type and dtype that upstream would give it."""

from typing import Any

import numpy as np

from ..backends import NUMPY, Array, Backend, backend_of, to_numpy
from ..columns.conventions import holds_ids
from ..columns.stacking import PAD_THEM, is_text, row_lengths, stack_numbers
from ..columns.values import PYTHON_NUMBERS, first_leaf, to_numbers, to_python
from .dtypes import for_backend, narrows_listed_integers


def stack_natively(name: str, rows: Any, backend: Backend) -> Any:
    """Rows that are NumPy's arrays or the backend's tensors, if they keep their dtype. Otherwise `None`."""
    if type(rows) is not list or not rows:
        return None
    if type(rows[0]) is np.ndarray and not narrows_listed_integers(backend):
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
    if narrows_listed_integers(backend) and not backend.owns(leaf):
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
