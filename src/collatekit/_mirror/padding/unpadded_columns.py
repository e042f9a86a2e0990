"""A column that needs no padding as one array, of the type and dtype that upstream would give it."""

import math
from typing import Any

import numpy as np

from ...backends import NUMPY, Array, Backend, Tensor, backend_of, to_numpy
from ...backends.numpy import BACKEND as NUMPY_BACKEND
from ...errors import plain_number
from ...rows.conventions import holds_ids
from ...rows.stacking import PAD_THEM, fitted, stack_numbers
from ...rows.values import PYTHON_NUMBERS, Column, first_leaf, is_opaque, row_lengths, to_numbers, to_python
from ..dtypes import for_backend, narrows_listed_integers

Stacked = Tensor | list[object]  # A list holds the text that a framework cannot.

_NUMBERS = (int, float, np.bool_, np.signedinteger, np.floating)


def stack_natively(name: str, rows: Column, backend: Backend) -> Tensor | None:
    """Rows that are NumPy's arrays or the backend's tensors, if they keep their dtype. Otherwise `None`."""
    if type(rows) is not list or not rows:
        return None
    if type(rows[0]) is np.ndarray and not narrows_listed_integers(backend):
        array = NUMPY_BACKEND.stack(rows)
        return None if array is None else backend.on_host(fitted(name, array, backend))
    stacked = backend.stack(rows) if backend.owns(rows[0]) else None
    return None if stacked is None or (holds_ids(name) and backend.is_unsigned(stacked)) else stacked


def are_numbers(rows: Column) -> bool:
    """Whether each row is one number. Upstream's `pad` leaves such a column alone, so NumPy's dtypes survive."""
    return type(rows) is list and all(isinstance(row, (int, float, np.number)) for row in rows)


def stack_column(
    name: str, rows: Column, backend: Backend, *, via_lists: bool = False, as_numbers: bool = False, fix: str = PAD_THEM
) -> Stacked:
    """An array for `backend.from_numpy`, a finished tensor, or a list of the text that the backend cannot hold.

    With `via_lists`, arrays get the dtypes that they would after a trip through lists, as in upstream's `pad`.
    With `as_numbers`, upstream would hand the rows to `torch.tensor` and not to `torch.stack`.
    """
    if as_numbers and (stacked := _stack_like_torch(rows, backend)) is not None:
        return stacked
    if not via_lists and (stacked := stack_natively(name, rows, backend)) is not None:
        return stacked
    if is_opaque(rows):
        return _text(to_python(rows), backend)
    leaf = first_leaf(rows)
    literal = type(leaf) in PYTHON_NUMBERS or (via_lists and not isinstance(leaf, np.generic))
    if backend is NUMPY and type(leaf) is bool and (not via_lists or are_numbers(rows)):
        literal = False  # The numbers after a boolean decide the dtype.
    array = stack_numbers(name, rows, fix)
    if narrows_listed_integers(backend) and not backend.owns(leaf):
        literal = literal or array.dtype.kind == "i" or (array.dtype.kind == "u" and holds_ids(name))
    if not via_lists and not literal and len(rows) > 0 and isinstance(rows[0], np.ndarray):
        return backend.on_host(fitted(name, array, backend))
    return for_backend(name, array, backend, literal)


def single_values_as_numbers(labels: Column, backend: Backend) -> Column:
    """Turn labels that are torch tensors with one element into numbers, as `torch.tensor` reads them."""
    if backend.name != "pt" or type(labels) is not list or not any(map(backend.owns, labels)):
        return labels
    return [plain_number(label) if backend.owns(label) else label for label in labels]


def _stack_like_torch(rows: Column, backend: Backend) -> Tensor | None:
    """Upstream's `torch.tensor(rows)`, where it has rules of its own: on numbers of several types, and on tensors of
    one value, such as class labels, which it reads as that value. Otherwise `None`."""
    if backend.name != "pt" or type(rows) is not list:
        return None
    kinds = set(map(type, rows))
    if kinds <= {int, float, bool, list, np.ndarray} or (len(kinds) == 1 and not backend.owns(rows[0])):
        return None
    if all(isinstance(row, _NUMBERS) or (backend.owns(row) and math.prod(row.shape) == 1) for row in rows):
        stacked = backend.from_numpy(rows)  # type: ignore[arg-type]
        return None if backend.is_unsigned(stacked) else stacked
    return None


def _text(rows: list[object], backend: Backend) -> Array | list[object]:
    if not backend.holds_text or (backend is not NUMPY and isinstance(first_leaf(rows), dict)):
        return rows
    try:
        array = np.array(rows)
    except ValueError:
        return rows
    return rows if array.dtype.kind == "O" and backend is not NUMPY else array


def stack_loosely(name: str, rows: Column, *, via_lists: bool = False) -> Array:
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
        result = stack_loosely(name, rows) if backend is NUMPY else stack_column(name, rows, backend, as_numbers=True)
    elif is_opaque(value) or (backend is NUMPY and backend_of(value) is None):
        result = to_numpy(value) if backend.holds_text else to_python(value)
    else:
        result = for_backend(name, to_numbers(name, 0, value).copy(), backend, type(value) in PYTHON_NUMBERS)
    return backend.from_numpy(result) if isinstance(result, np.ndarray) else result
