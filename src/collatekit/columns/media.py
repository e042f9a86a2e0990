"""Images and audio beside the ids: columns that are joined, and those that are ragged along a later axis."""

import itertools
from collections.abc import Mapping, Sequence, Sized

import numpy as np

from ..backends import Array, Backend, Tensor
from .container import convert_arrays
from .errors import bad_value
from .layout import Layout
from .stacking import fitted, row_lengths
from .values import Column, depth, first_leaf, is_sequence, to_numbers


def joined_media(media: Mapping[str, Sequence[object]], backend: Backend) -> dict[str, Tensor]:
    """Without the columns that no row has."""
    columns = {name: _joined(name, rows, backend) for name, rows in media.items()}
    return convert_arrays({name: values for name, values in columns.items() if values is not None}, backend)


def _joined(name: str, rows: Sequence[object], backend: Backend) -> Array | Tensor | None:
    arrays = {index: to_numbers(name, index, row) for index, row in enumerate(rows) if has_media(row)}
    first = next(iter(arrays.values()), None)
    if first is None:
        return None
    for index, array in arrays.items():
        if not array.ndim or array.shape[1:] != first.shape[1:]:
            fix = "Rows are joined along their first axis, so resize the images to agree in the others."
            raise bad_value(name, index, array.shape, f"is its shape, but an earlier row has {first.shape}", fix)
    values = np.concatenate(list(arrays.values()))
    from_python = type(first_leaf(rows[next(iter(arrays))])) is float
    return backend.default_floats(values) if from_python else fitted(name, values, backend)


def has_media(row: object) -> bool:
    return row is not None and (not isinstance(row, Sized) or not is_sequence(row) or len(row) > 0)


def pad_later_axis(name: str, rows: Column, filler: object, ids: Layout | None) -> Array | None:
    """Rows of several axes that agree in the first, as (bins, frames) do. `None` for any other column.

    An axis with one entry for each token is padded as the ids are, and any other on the right.
    """
    if len(set(row_lengths(rows) or ())) != 1 or depth(rows[0]) < 2:
        return None
    arrays = [to_numbers(name, index, row) for index, row in enumerate(rows)]
    sizes = [list(along) for along in itertools.zip_longest(*(array.shape for array in arrays))]
    ragged = [axis for axis, along in enumerate(sizes) if len(set(along)) > 1]
    if len(ragged) > 1 or len({array.ndim for array in arrays}) > 1:
        row = next(index for index, array in enumerate(arrays) if array.shape != arrays[0].shape)
        problem = f"is its shape, but row 0 has {arrays[0].shape}"
        raise bad_value(
            name, row, arrays[row].shape, problem, "Resize the rows so that they differ along one axis alone."
        )
    [axis] = ragged or [len(sizes) - 1]
    if ids is None or sizes[axis] != ids.lengths or (not ragged and sizes[0] == ids.lengths):
        if not ragged:
            return None
        ids = Layout(name, sizes[axis], max(sizes[axis]), False)
    padded = ids.place(np.concatenate([np.moveaxis(array, axis, 0) for array in arrays]), filler)
    return np.ascontiguousarray(np.moveaxis(padded, 1, axis + 1))
