"""Lists of Python's integers as one flat array, by the fastest converter in the standard library for each kind."""

import array
import contextlib
import functools
import itertools
import marshal
import struct
from typing import Any

import numpy as np

from ..backends import Array

# `array` converts to unsigned types several times as fast as to signed ones, and to a C long fastest of all.
_UNSIGNED = "L" if array.array("L").itemsize == 8 else "Q"


def pack_integers(rows: list[Any], is_mask: bool = False) -> Array | None:
    """Lists of integers, or of short and equally long sequences of them, as int64. `None` for anything else."""
    first: Any = rows[0][0] if rows[0] else next((row[0] for row in rows if row), 0)
    try:
        if type(first) is int:
            return _pack_flat(rows, first, is_mask)
        if type(first) in (tuple, list) and first and type(first[0]) is int:
            if len(first) == 2 and (pairs := _pack_pairs(rows, type(first))) is not None:
                return pairs
            entries = list(itertools.chain.from_iterable(rows))
            if set(map(type, entries)) <= {tuple, list} and set(map(len, entries)) == {len(first)}:
                return _pack_flat(list(map(list, entries)), first[0]).reshape(len(entries), -1)
    except (TypeError, ValueError, struct.error):
        pass
    return None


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


def _pack_flat(rows: list[list[int]], first: int, is_mask: bool = False) -> Array:
    if is_mask and constant_bit(rows) is not None:
        return np.full(sum(map(len, rows)), first, np.int64)
    if first in (0, 1) and all(row[-1] in (0, 1) for row in rows[:2] if row):  # marks and classes, which fit in a byte
        with contextlib.suppress(ValueError):
            return np.frombuffer(bytearray().join(map(bytearray, rows)), np.uint8).astype(np.int64)
    unsigned = array.array(_UNSIGNED)
    try:
        for row in rows:
            unsigned.fromlist(row)
        values = np.frombuffer(unsigned, np.int64)
        if not values.size or values[values.argmin()] >= 0:
            return values
    except OverflowError:
        pass
    return np.frombuffer(bytearray().join([_signed(len(row)).pack(*row) for row in rows]), np.int64)


@functools.lru_cache(maxsize=4096)
def _signed(count: int) -> struct.Struct:
    return struct.Struct(f"{count}q")


_PAIR = np.dtype([("kind", "u1"), ("size", "<i4"), ("tag0", "u1"), ("start", "<i4"), ("tag1", "u1"), ("end", "<i4")])
_LIST_HEADER = 5


def _pack_pairs(rows: list[Any], kind: type) -> Array | None:
    """Offsets. `marshal` walks nested values in C. Every tag is checked, so a change of its format does no harm."""
    written = b"".join([marshal.dumps(row, 2)[_LIST_HEADER:] for row in rows])
    if len(written) != sum(map(len, rows)) * _PAIR.itemsize:
        return None
    pairs = np.frombuffer(written, _PAIR)
    tags = {"kind": ord("(" if kind is tuple else "["), "size": 2, "tag0": ord("i"), "tag1": ord("i")}
    if not all((pairs[field] == tag).all() for field, tag in tags.items()):
        return None
    return np.stack([pairs["start"], pairs["end"]], axis=1, dtype=np.int64)
