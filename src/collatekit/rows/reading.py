"""A column of sequences as flat values and lengths, read without a Python loop over the tokens."""

import array
import contextlib
import functools
import itertools
import marshal
import struct
from typing import Any

import numpy as np

from ..backends import Array, backend_of, to_numpy
from ..errors import bad_length, bad_value, not_a_sequence
from .conventions import NO_WORD, TOKENIZER_MASKS
from .values import NUMERIC, Column, ListColumn, in_native_order, is_sequence, to_integers, to_numbers, to_python

# `array` converts to unsigned types several times as fast as to signed ones, and to a C long fastest of all.
_UNSIGNED = "L" if array.array("L").itemsize == 8 else "Q"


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
    return values if values.dtype == np.int64 else to_integers(name, values, lengths), lengths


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


def _word_numbers(name: str, index: int, row: object) -> Array:
    """`word_ids()` gives `None` for special tokens, which array formats store as NaN."""
    try:
        numbers = np.array(to_python(row) if backend_of(row) is None else to_numpy(row), np.float64)
    except (TypeError, ValueError):
        return to_numbers(name, index, row)
    return np.nan_to_num(numbers, nan=NO_WORD).astype(np.int64)


def constant_bit(rows: object) -> int | None:
    """0 or 1, if the rows are lists of nothing else, as most masks and token types are. Counting beats converting.

    A 1.0 counts as a 1, so a row is checked for floats at its ends, where joining two lists would put them.
    """
    if type(rows) is not list:
        return None
    bit = rows[0][0] if type(rows[0]) is list and rows[0] else None
    if type(bit) is not int or bit not in (0, 1):
        return None
    try:
        for row in rows:
            if list.count(row, bit) != len(row) or (row and (row[0] is not bit or row[-1] is not bit)):
                return None
    except (TypeError, ValueError):  # a row that is no list, or that holds arrays
        return None
    return bit


def pack_integers(rows: list[Any], is_mask: bool = False) -> Array | None:
    """Lists of integers, or of short and equally long sequences of them, as int64. `None` for anything else."""
    first = rows[0][0] if rows[0] else next((row[0] for row in rows if row), 0)
    if is_mask and constant_bit(rows) is not None:
        return np.full(sum(map(len, rows)), first, np.int64)
    try:
        if type(first) is not int:
            return _pack_nested(rows, first)
        if first in (0, 1) and all(row[-1] in (0, 1) for row in rows[:2] if row):  # Marks and classes fit in a byte.
            with contextlib.suppress(ValueError):
                return np.frombuffer(bytearray().join(map(bytearray, rows)), np.uint8).astype(np.int64)
        unsigned = array.array(_UNSIGNED)
        try:
            for row in rows:
                unsigned.fromlist(row)
        except OverflowError:  # A number is negative.
            return np.frombuffer(bytearray().join([_signed(len(row)).pack(*row) for row in rows]), np.int64)
    except (TypeError, ValueError, struct.error):
        return None
    values = np.frombuffer(unsigned, np.int64)
    return values if not values.size or values[values.argmin()] >= 0 else None  # One did not fit in int64.


def _pack_nested(rows: list[Any], first: Any) -> Array | None:
    if type(first) not in (tuple, list) or not first or type(first[0]) is not int:
        return None
    if len(first) == 2 and (pairs := _pack_pairs(rows, type(first))) is not None:
        return pairs
    entries = list(itertools.chain.from_iterable(rows))
    are_alike = set(map(type, entries)) <= {tuple, list} and set(map(len, entries)) == {len(first)}
    values = pack_integers(list(map(list, entries))) if are_alike else None
    return None if values is None else values.reshape(len(entries), -1)


@functools.lru_cache(maxsize=4096)
def _signed(count: int) -> struct.Struct:
    return struct.Struct(f"{count}q")


_PAIR = np.dtype([("kind", "u1"), ("size", "<i4"), ("tag0", "u1"), ("start", "<i4"), ("tag1", "u1"), ("end", "<i4")])
_LIST_HEADER = 5


def _pack_pairs(rows: list[list[tuple[int, int]]], kind: type) -> Array | None:
    """Offsets. `marshal` walks nested values in C. Every tag is checked, so a change of its format does no harm."""
    written = b"".join([marshal.dumps(row, 2)[_LIST_HEADER:] for row in rows])
    if len(written) != sum(map(len, rows)) * _PAIR.itemsize:
        return None
    pairs = np.frombuffer(written, _PAIR)
    tags = {"kind": ord("(" if kind is tuple else "["), "size": 2, "tag0": ord("i"), "tag1": ord("i")}
    if not all((pairs[field] == tag).all() for field, tag in tags.items()):
        return None
    return np.stack([pairs["start"], pairs["end"]], axis=1, dtype=np.int64)
