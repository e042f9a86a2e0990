"""The mapping that a finished batch is handed over in."""

from collections.abc import Callable, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..backends import Backend
from .conventions import holds_ids
from .stacking import fitted
from .table import Table

if TYPE_CHECKING:
    from collatekit import BatchEncoding

_Batch = TypeVar("_Batch", bound=MutableMapping[str, Any])

_container: Callable[[dict[str, Any]], Any] = dict


def use_container(container: Callable[[dict[str, Any]], Any]) -> None:
    """The package names the class as it is imported, so that nothing here depends on it."""
    global _container
    _container = container


def new_batch(columns: dict[str, Any]) -> "BatchEncoding[Any]":
    batch: BatchEncoding[Any] = _container(columns)
    return batch


def convert_arrays(batch: _Batch, backend: Backend) -> _Batch:
    """Hand the arrays of a batch to the backend, in place."""
    columns, convert = getattr(batch, "data", batch), backend.from_numpy
    for name, value in columns.items():
        if isinstance(value, np.ndarray):
            columns[name] = convert(value)
    return batch


def deliver(batch: _Batch, backend: Backend, table: Table) -> _Batch:
    """The batch in the backend's tensors. One example that came without a batch axis leaves without one."""
    if table.single:
        for name, value in batch.items():
            if name == "position_ids" and np.ndim(value) == 3 and len(value) > 1:  # (axes, batch, width)
                batch[name] = value[:, 0]
            else:
                batch[name] = value[0, ...] if isinstance(value, np.ndarray) else value[0]
    return convert_arrays(batch, backend)


def fitted_default(name: str, value: Any, backend: Backend) -> Any:
    """An array in the dtype that our own collators give: the default float for float64, and int64 for ids."""
    if not isinstance(value, np.ndarray) or (value.dtype == np.int64 and not backend.narrows_integers):
        return value
    if value.dtype.kind == "f" and value.itemsize == 8:
        return backend.default_floats(value)
    is_narrow = value.dtype.kind == "i" and value.itemsize < 8 and holds_ids(name)  # torch's losses take only int64.
    return fitted(name, value.astype(np.int64) if is_narrow else value, backend)
