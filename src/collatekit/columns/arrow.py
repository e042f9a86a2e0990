"""Arrow's lists of numbers, read from their buffers. pyarrow is never imported: whoever has a table has done that."""

from typing import Any

import numpy as np

from ..backends import Array
from .values import ListColumn

_NUMBERS = ("int", "uint", "float", "double", "halffloat", "bool")


def is_number_list(kind: Any) -> bool:
    return str(kind).startswith(("list<", "large_list<", "fixed_size_list<")) and str(kind.value_type).startswith(
        _NUMBERS
    )


def chunks_of(column: Any) -> list[Any]:
    return list(getattr(column, "chunks", [column]))


def has_nulls(chunk: Any) -> bool:
    return bool(chunk.null_count or chunk.flatten().null_count)


def list_lengths(chunk: Any) -> Array:
    if hasattr(chunk.type, "list_size"):
        return np.full(len(chunk), chunk.type.list_size)
    return np.diff(chunk.offsets.to_numpy()) if len(chunk) else np.zeros(0, np.int64)


def list_values(chunk: Any) -> Array:
    """A view of the buffer, except for booleans, which Arrow stores as bits."""
    values: Array = chunk.flatten().to_numpy(zero_copy_only=False)
    return values


def read_arrow_column(column: Any) -> ListColumn | list[object]:
    chunks = chunks_of(column)
    if not chunks or not is_number_list(column.type) or any(map(has_nulls, chunks)):
        return list(column.to_pylist())
    return ListColumn(list(map(list_values, chunks)), np.concatenate(list(map(list_lengths, chunks))).tolist())
