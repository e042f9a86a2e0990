"""Sending a batch out of a DataLoader worker. torch gives each tensor shared memory of its own, which costs more than
making the batch did. Small arrays go through the pipe instead, and integers as narrow as their values allow.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..backends import Array, Tensor, get_backend, imported_backend

# Beyond this, copying through the pipe costs more than shared memory does.
_MOST_BYTES = 2**18
_NARROW = [(kind, np.iinfo(kind).min, np.iinfo(kind).max) for kind in (np.int8, np.int16, np.uint16, np.int32)]


class _InTransit(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    values: Array
    common: int | None = None  # the value of the cells that `values` leaves out
    others: Array | None = None  # one bit a cell: whether `values` has it

    def __reduce__(self) -> tuple[object, ...]:
        return _arrived, tuple(self)


def _arrived(shape: tuple[int, ...], dtype: str, values: Array, common: int | None, others: Array | None) -> Tensor:
    if others is None:
        array = values.astype(dtype)
    else:
        array = np.full(math.prod(shape), common, dtype)
        array[np.unpackbits(others, count=len(array)).view(bool).nonzero()[0]] = values
    return get_backend("pt").on_host(array.reshape(shape))


def for_the_pipe(columns: Mapping[str, object]) -> Mapping[str, object]:
    """What unpickles as these columns. Outside a worker, the columns themselves."""
    torch = imported_backend("pt")
    if torch is None or torch.worker_id() is None:
        return columns
    sent: dict[int, object] = {}  # so that one tensor under two names arrives as one
    for value in columns.values():
        if id(value) not in sent:
            array = torch.plain_array(value)
            sent[id(value)] = (None if array is None else _in_transit(array)) or value
    return {name: sent[id(value)] for name, value in columns.items()}


def _in_transit(array: Array) -> _InTransit | None:
    if array.size > _MOST_BYTES:
        return None
    sent = _InTransit(array.shape, array.dtype.name, array)
    if array.dtype.kind == "i" and array.size:
        least, most = int(array.min()), int(array.max())
        narrow = array.astype(next((kind for kind, low, high in _NARROW if low <= least and most <= high), array.dtype))
        others = narrow.reshape(-1) != least
        if 4 * np.count_nonzero(others) < array.size:  # as with token types, and the labels of masking
            sent = sent._replace(values=narrow.take(others.nonzero()[0]), common=least, others=np.packbits(others))
        else:
            sent = sent._replace(values=narrow)
    return sent if sent.values.nbytes <= _MOST_BYTES else None
