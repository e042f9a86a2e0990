"""A column of sequences as flat values and lengths, read without a Python loop over the tokens."""

from typing import Any, NamedTuple

import numpy as np

from ..backends import Array, backend_of, to_numpy
from .conventions import NO_WORD, TOKENIZER_MASKS
from .errors import bad_length, bad_value, not_a_sequence
from .integer_lists import pack_integers
from .values import (
    NUMERIC,
    PYTHON_NUMBERS,
    first_leaf,
    in_native_order,
    is_sequence,
    to_integers,
    to_numbers,
    to_python,
)


class Ragged(NamedTuple):
    values: Array  # the rows end to end, in memory of their own
    lengths: list[int]
    literal: bool = False  # read from Python's numbers, which have no dtype


def read_ragged(name: str, rows: Any) -> Ragged:
    if type(rows) is Ragged:
        return rows
    if type(rows) is not list:
        block = to_numpy(rows)
        if block.ndim > 1 and block.dtype.kind in NUMERIC:
            count, width, *inner = block.shape
            return Ragged(in_native_order(block.copy()).reshape(count * width, *inner), [width] * count)
        rows = list(block)
    kinds = set(map(type, rows))
    if kinds == {list}:
        values = pack_integers(rows, name in TOKENIZER_MASKS)
        if values is not None:
            return Ragged(values, list(map(len, rows)), literal=True)
    elif len(kinds) == 1 and (backend := backend_of(rows[0])) is not None:
        joined = backend.concatenate(rows)
        if joined is not None and joined[0].dtype.kind in NUMERIC and joined[0].dtype != np.uint64:
            return Ragged(in_native_order(joined[0]), joined[1])
    return _read_each_row(name, rows)


def read_integers(name: str, rows: Any) -> Ragged:
    """A column with one whole number per token, as int64."""
    column = read_ragged(name, rows)
    if column.values.ndim != 1:
        row = next((index for index, length in enumerate(column.lengths) if length), 0)
        shape = (column.lengths[row], *column.values.shape[1:])
        raise bad_value(name, row, shape, "is its shape", "Give each row one flat sequence of integers.")
    return column._replace(values=to_integers(name, column.values, column.lengths))


def check_aligned(name: str, lengths: list[int], id_lengths: list[int]) -> None:
    if lengths != id_lengths:
        row = next(index for index, length in enumerate(lengths) if length != id_lengths[index])
        problem = f"but the row has {id_lengths[row]} ids"
        raise bad_length(name, row, lengths[row], problem, "Give it one entry for each token.")


def _read_each_row(name: str, rows: list[Any]) -> Ragged:
    arrays = []
    for index, row in enumerate(rows):
        if not is_sequence(row):
            raise not_a_sequence(name, index, row)
        arrays.append(_word_numbers(name, index, row) if name == "word_ids" else to_numbers(name, index, row))
    if any(row.ndim == 1 and len(row) for row in arrays):
        arrays = [row[0] if row.ndim == 2 and len(row) == 1 else row for row in arrays]  # one tokenized text
    # An empty row has no say in the dtype or the shape: NumPy makes floats of it.
    filled = {index: row for index, row in enumerate(arrays) if len(row)}
    parts = list(filled.values()) or [np.empty(0, np.int64)]
    for index, row in filled.items():
        if row.shape[1:] != parts[0].shape[1:]:
            problem = f"is its shape, but an earlier row has {parts[0].shape}"
            raise bad_value(name, index, row.shape, problem, "Rows may differ along their first axis alone.")
    parts = [part.astype(np.int64) if part.dtype == np.uint64 else part for part in parts]
    return Ragged(np.concatenate(parts), list(map(len, arrays)), type(first_leaf(rows)) in PYTHON_NUMBERS)


def _word_numbers(name: str, index: int, row: Any) -> Array:
    """`word_ids()` gives `None` for special tokens, which array formats store as NaN."""
    try:
        numbers = np.array(to_python(row) if backend_of(row) is None else to_numpy(row), np.float64)
    except (TypeError, ValueError):
        return to_numbers(name, index, row)
    return np.nan_to_num(numbers, nan=NO_WORD).astype(np.int64)
