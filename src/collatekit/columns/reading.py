"""A column of sequences as flat values and lengths, read without a Python loop over the tokens."""

from typing import Any

import numpy as np

from ..backends import Array, backend_of, to_numpy
from .conventions import NO_WORD, TOKENIZER_MASKS
from .errors import bad_length, bad_value, not_a_sequence
from .integer_lists import pack_integers
from .values import (
    NUMERIC,
    Column,
    ListColumn,
    in_native_order,
    is_sequence,
    to_integers,
    to_numbers,
    to_python,
)


def read_flat(name: str, rows: Column) -> tuple[Array, list[int]]:
    """The rows end to end, in memory of their own, and their lengths."""
    if type(rows) is ListColumn:
        return rows.values(), rows.lengths
    if type(rows) is not list:
        block = to_numpy(rows)
        if block.ndim > 1 and block.dtype.kind in NUMERIC:
            count, width, *inner = block.shape
            return in_native_order(block.copy()).reshape(count * width, *inner), [width] * count
        rows = list(block)
    kinds = set(map(type, rows))
    if kinds == {list}:
        values = pack_integers(rows, name in TOKENIZER_MASKS)
        if values is not None:
            return values, list(map(len, rows))
    elif len(kinds) == 1 and (backend := backend_of(rows[0])) is not None:
        joined = backend.concatenate(rows)
        if joined is not None and joined[0].dtype.kind in NUMERIC and joined[0].dtype != np.uint64:
            return in_native_order(joined[0]), joined[1]
    return _read_each_row(name, rows)


def read_integers(name: str, rows: Column) -> tuple[Array, list[int]]:
    """A column with one whole number per token, as int64."""
    values, lengths = read_flat(name, rows)
    if values.ndim != 1:
        row = next((index for index, length in enumerate(lengths) if length), 0)
        shape = (lengths[row], *values.shape[1:])
        raise bad_value(
            name, row, shape, "is its shape, but it must be flat", "Give each row one sequence of integers."
        )
    return to_integers(name, values, lengths), lengths


def check_aligned(name: str, lengths: list[int], id_lengths: list[int]) -> None:
    if lengths != id_lengths:
        row = next(index for index, length in enumerate(lengths) if length != id_lengths[index])
        problem = f"but the row has {id_lengths[row]} ids"
        raise bad_length(name, row, lengths[row], problem, "Give it one entry for each token.")


def _read_each_row(name: str, rows: list[object]) -> tuple[Array, list[int]]:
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
            raise bad_value(name, index, row.shape, problem, "Resize the rows, so that only their first axis differs.")
    parts = [part.astype(np.int64) if part.dtype == np.uint64 else part for part in parts]
    return np.concatenate(parts), list(map(len, arrays))


def _word_numbers(name: str, index: int, row: Any) -> Array:
    """`word_ids()` gives `None` for special tokens, which array formats store as NaN."""
    try:
        numbers = np.array(to_python(row) if backend_of(row) is None else to_numpy(row), np.float64)
    except (TypeError, ValueError):
        return to_numbers(name, index, row)
    return np.nan_to_num(numbers, nan=NO_WORD).astype(np.int64)
