"""Lists of Python's integers as one flat array, by the fastest converter in the standard library for each kind."""

import array
import functools
import marshal
import operator
import struct
from typing import Any

import numpy as np

from ..backends import Array


def pack_integers(rows: list[Any]) -> Array | None:
    """Lists of integers, or of short and equally long sequences of them, as int64. `None` for anything else."""
    first: Any = rows[0][0] if rows[0] else next((row[0] for row in rows if row), 0)
    try:
        if type(first) is int:
            return _pack_flat(rows, first)
        if type(first) in (tuple, list) and first and type(first[0]) is int:
            entries: list[Any] = functools.reduce(operator.iadd, rows, [])
            if len(first) == 2 and (pairs := _pack_pairs(entries)) is not None:
                return pairs
            if set(map(type, entries)) <= {tuple, list} and set(map(len, entries)) == {len(first)}:
                return _pack_flat(list(map(list, entries)), first[0]).reshape(len(entries), -1)
    except (TypeError, ValueError, struct.error):
        pass
    return None


def _pack_flat(rows: list[list[int]], first: int) -> Array:
    # Most masks and token types are one number throughout, and counting is several times as fast as converting.
    if first in (0, 1):
        for row in rows:
            if row.count(first) != len(row):
                break
        else:
            constant = np.empty(sum(map(len, rows)), np.int64)
            constant.fill(first)
            return constant
    unsigned = array.array("Q")  # several times as fast as the signed kind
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


def _pack_pairs(entries: list[Any]) -> Array | None:
    """Offsets. `marshal` walks nested values in C, and every tag that it writes is checked, so its format may change."""
    written = marshal.dumps(entries, 2)
    if len(written) != _LIST_HEADER + len(entries) * _PAIR.itemsize:
        return None
    pairs = np.frombuffer(written, _PAIR, offset=_LIST_HEADER)
    tags = {"kind": ord("(" if type(entries[0]) is tuple else "["), "size": 2, "tag0": ord("i"), "tag1": ord("i")}
    if not all((pairs[field] == tag).all() for field, tag in tags.items()):
        return None
    return np.stack([pairs["start"], pairs["end"]], axis=1, dtype=np.int64)
