"""A column that needs no padding as one array."""

import numpy as np

from ..backends import Array, Backend
from ..errors import bad_value
from .conventions import TOKENIZER_MASKS, holds_ids
from .reading import pack_integers
from .values import NUMERIC, Column, ListColumn, in_native_order, to_integers, to_numbers

PAD_THEM = "Pad the rows to one length: pass padding=True, or use a collator that pads."


def fits(array: Array, least: int, most: int) -> bool:
    return not array.size or bool(array.min() >= least and array.max() <= most)


def fitted(name: str, array: Array, backend: Backend) -> Array:
    """The array in a dtype that `backend.from_numpy` takes without losing a value."""
    if array.dtype.kind == "u" and holds_ids(name):
        array = to_integers(name, array)
    limits = backend.integer_limits()
    if limits is not None and array.dtype.kind in "iu" and array.itemsize == 8 and not fits(array, *limits):
        index = int(((array < limits[0]) | (array > limits[1])).argmax())
        row = index // (array.size // len(array)) if array.ndim else 0
        fix = "Turn on jax_enable_x64, or remove the column."
        raise bad_value(name, row, array.flat[index].item(), "does not fit in 32 bits", fix)
    return array


def stack_numbers(name: str, rows: Column, fix: str = PAD_THEM) -> Array:
    """Equally shaped numeric rows as a new array, or an error about the first row that is not one of them."""
    if type(rows) is ListColumn:
        if len(set(rows.lengths)) == 1:
            return rows.values().reshape(len(rows), rows.lengths[0])
        rows = rows.tolist()
    if type(rows) is not list:
        return to_numbers(name, 0, rows).copy()
    kinds = set(map(type, rows))
    if (
        kinds == {list}
        and len(set(map(len, rows))) == 1
        and (packed := pack_integers(rows, name in TOKENIZER_MASKS)) is not None
    ):
        return packed.reshape(len(rows), len(rows[0]), *packed.shape[1:])
    if kinds <= {int, float, bool, np.ndarray} or all(issubclass(kind, np.number) for kind in kinds):
        try:
            stacked = np.array(rows)
        except ValueError:
            pass
        else:
            # Integers too large for int64 turn into floats or objects on the way.
            if stacked.dtype.kind in "bi" or (stacked.dtype.kind in NUMERIC and int not in kinds):
                return in_native_order(stacked)
    arrays = [to_numbers(name, index, row) for index, row in enumerate(rows)]
    for index, array in enumerate(arrays):
        if array.shape != arrays[0].shape:
            raise bad_value(name, index, array.shape, f"is its shape, but row 0 has {arrays[0].shape}", fix)
    return np.array(arrays) if arrays else np.empty(0, np.int64)
