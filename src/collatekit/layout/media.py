"""Images and audio beside the ids: columns that are joined, and those that are ragged along a later axis."""

import math
import re
from collections.abc import Mapping, Sequence, Sized

import numpy as np

from ..backends import Array, Backend, Tensor, convert_arrays
from ..errors import bad_value
from ..rows.conventions import marks_tokens
from ..rows.stacking import fitted
from ..rows.values import Column, depth, first_leaf, is_sequence, row_lengths, to_numbers
from .padded import Layout, check_size

_MEDIA_NAMES = re.compile(r"pixel|aspect_ratio|grid_thw|image_sizes|input_features|input_values|^(image|video|mel)s?$")


def joined_media(media: Mapping[str, Sequence[object]], backend: Backend) -> dict[str, Tensor]:
    """Join the rows of each column along their first axis. A column that no row has is left out."""
    columns = {name: _joined(name, rows, backend) for name, rows in media.items()}
    return convert_arrays({name: values for name, values in columns.items() if values is not None}, backend)


def _joined(name: str, rows: Sequence[object], backend: Backend) -> Tensor | None:
    arrays = {index: to_numbers(name, index, row) for index, row in enumerate(rows) if has_media(row)}
    first = next(iter(arrays.values()), None)
    if first is None:
        return None
    for index, array in arrays.items():
        if not array.ndim or array.shape[1:] != first.shape[1:]:
            fix = "concat_columns joins rows along their first axis. Resize the rows so that their other axes match."
            raise bad_value(name, index, array.shape, f"is its shape, but an earlier row has {first.shape}", fix)
    values = np.concatenate(list(arrays.values()))
    from_python = type(first_leaf(rows[next(iter(arrays))])) is float
    return backend.default_floats(values) if from_python else fitted(name, values, backend)


def has_media(row: object) -> bool:
    return row is not None and (not isinstance(row, Sized) or not is_sequence(row) or len(row) > 0)


def is_media(name: str) -> bool:
    """Whether the name is that of an image or audio column. None of its axes counts tokens, whatever their sizes."""
    return _MEDIA_NAMES.search(str(name)) is not None


def has_position_axes(name: str, rows: Column, id_lengths: list[int] | None) -> bool:
    """Whether the rows hold positions of the shape (3 or 4, tokens), which Qwen2-VL takes as (3 or 4, batch, width)."""
    if name != "position_ids" or set(row_lengths(rows) or ()) not in ({3}, {4}) or depth(rows[0]) != 2:
        return False
    return row_lengths(rows) != id_lengths or row_lengths([row[0] for row in rows]) == id_lengths


def pad_later_axis(name: str, rows: Column, filler: object, ids: Layout | None) -> Array | None:
    """Pad a column that needs padding on an axis after its first. Return `None` for any other column.

    An axis with one entry for each token is padded as the ids are. Any other ragged axis is padded on the right.
    """
    lengths = row_lengths(rows)
    if not lengths or not any(lengths) or depth(rows[lengths.index(max(lengths))]) < 2:
        return None
    if len(set(lengths)) > 1 and len({np.shape(row[0]) for row in rows if len(row)}) == 1:
        return None  # Only the first axis is ragged.
    arrays = _arrays_of_one_rank(name, rows)
    sizes = [list(along) for along in zip(*(array.shape for array in arrays), strict=True)]
    id_lengths = None if ids is None else ids.lengths
    is_positions = has_position_axes(name, rows, id_lengths)
    token_axes = [1] if is_positions else _token_axes(name, sizes, id_lengths or [], arrays[0].dtype.kind)
    if (is_positions or name == "cross_attention_mask") and sizes[1 if is_positions else 0] != id_lengths:
        problem = "is its shape, but the column has to have one entry for each token of the batch's ids"
        fix = "This column cannot be truncated or packed. Pass neither max_length nor padding_free, and pad the rows."
        raise bad_value(name, 0, arrays[0].shape, problem, fix)
    targets = {axis: (max(along), False) for axis, along in enumerate(sizes) if len(set(along)) > 1}
    targets |= {axis: (ids.width, ids.left) for axis in token_axes if ids is not None}
    if not targets.keys() - {0}:
        return None
    shape = (len(arrays), *(targets.get(axis, along)[0] for axis, along in enumerate(sizes)))
    check_size(name, shape, math.prod(shape) * arrays[0].itemsize)
    for axis, (width, left) in targets.items():
        for index, array in enumerate(arrays):
            padded = Layout(name, [array.shape[axis]], width, left).place(np.moveaxis(array, axis, 0), filler)
            arrays[index] = np.moveaxis(padded[0], 0, axis)
    return np.ascontiguousarray(np.stack(arrays, axis=1 if is_positions else 0))


def _arrays_of_one_rank(name: str, rows: Column) -> list[Array]:
    """The rows as arrays with the same number of axes. A row without images may be an empty list."""
    arrays = [to_numbers(name, index, row) for index, row in enumerate(rows)]
    first = next(array for array in arrays if len(array))
    for index, array in enumerate(arrays):
        if len(array) and array.ndim != first.ndim:
            problem = f"is its shape, but an earlier row has {first.shape}"
            raise bad_value(name, index, array.shape, problem, "Give every row the same number of axes.")
    return [array if len(array) else first[:0] for array in arrays]


def _token_axes(name: str, sizes: list[list[int]], id_lengths: list[int], kind: str) -> list[int]:
    """The axes that have one entry for each token. `sizes` has each row's size along each axis."""
    matching = [] if is_media(name) else [axis for axis, along in enumerate(sizes) if along == id_lengths]
    if len(set(id_lengths)) > 1:
        return matching
    # All rows have as many tokens, so a size can match by chance. Only the usual places for tokens count.
    is_ragged = any(len(set(along)) > 1 for along in sizes)
    if 0 in matching:
        return [0] if marks_tokens(name) or not is_ragged else []
    may_be_image = len(sizes) > 2 and kind in "uf"
    return [] if is_ragged or may_be_image else [axis for axis in matching if axis == len(sizes) - 1]
