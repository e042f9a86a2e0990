"""The dtypes that upstream's batches have, since it builds them from lists with each framework's own constructor."""

import numpy as np

from ..backends import Array, Backend, Tensor
from ..rows.stacking import fits, fitted
from ..rows.values import PYTHON_NUMBERS, first_leaf, to_integers


def literal_integer(backend: Backend) -> type:
    """What the framework makes of Python's integers, if they fit."""
    return np.int32 if backend.name in ("tf", "mlx") else np.int64


def narrows_listed_integers(backend: Backend) -> bool:
    """Whether a list of NumPy's integers gets the dtype that a list of Python's would."""
    return backend.name == "tf"


def is_literal(rows: object) -> bool:
    """Whether the rows hold Python's numbers (literals), which have no dtype of their own."""
    return type(first_leaf(rows)) in PYTHON_NUMBERS


def for_backend(name: str, array: Array, backend: Backend, literal: bool) -> Tensor:
    """As `fitted`. With `literal`, the numbers get the dtype that the framework gives to Python's."""
    if array.dtype == np.int64 and backend.name in ("pt", "np"):  # The usual case, in which nothing changes.
        return array
    kind = array.dtype.kind
    if literal and kind == "f" and array.size:
        return backend.default_floats(array)
    if literal and kind in "iuf":
        array = as_literal_integers(to_integers(name, array) if kind != "i" else array, backend)
    return fitted(name, array, backend)


def as_literal_integers(array: Array, backend: Backend) -> Array:
    narrow = literal_integer(backend) is np.int32 and fits(array, -(2**31), 2**31 - 1)
    return array.astype(np.int32 if narrow else np.int64, copy=False)
