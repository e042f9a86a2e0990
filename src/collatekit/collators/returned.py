"""Checking what a transform returns, and telling its kinds of columns apart."""

import itertools
import reprlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..backends import Array
from ..errors import bad_length, how_to_batch, unknown_filler
from ..layout.media import pad_later_axis
from ..layout.padded import Layout, column_bytes
from ..rows.conventions import PadValues
from ..rows.ragged import Ragged
from ..rows.stacking import stack_numbers
from ..rows.values import Column, is_opaque, is_sequence, to_integers
from .batch import Batch, Value

if TYPE_CHECKING:
    from collatekit import Collator


class Columns(NamedTuple):
    """The columns of a batch between the steps."""

    aligned: dict[str, Ragged]  # The ids, and the columns with one entry for each of them.
    own_width: dict[str, Ragged]
    per_example: dict[str, Value]
    copies: int = 1  # how many examples each stored one has become, as a pair of answers becomes two
    passed_back: Mapping[str, Column] = {}  # as they were stored

    @property
    def ids(self) -> Ragged:
        return self.aligned["input_ids"]

    def other_bytes(self, width: int | None) -> int:
        """The size that the columns which are not aligned will have once they are padded."""
        size = 0
        for own in self.own_width.values():
            size += 8 * len(own) * max(*own.rows.sizes, width or 0)
        for column in (*self.per_example.values(), *self.passed_back.values()):
            if isinstance(column, Ragged):
                size += len(column) * max(column.rows.sizes) * column.values[:1].nbytes
            else:
                size += column_bytes(column)
        return size

    def of_examples(self, kept: Array) -> "Columns":
        """Only these examples."""
        if self.copies > 1:
            row = int(kept.argmin()) % (len(kept) // self.copies)
            raise ValueError(
                f"Row {row} has an empty sequence, and a packed batch has no place for it. Filter such rows out."
            )

        def ragged(column: Ragged) -> Ragged:
            return Ragged(column.values[column.spread(kept)], column.lengths[kept])

        def some(column: Value) -> Value:
            if isinstance(column, Ragged):
                return ragged(column)
            return column[kept] if isinstance(column, np.ndarray) else list(itertools.compress(column, kept))

        return Columns(
            {name: ragged(column) for name, column in self.aligned.items()},
            {name: ragged(column) for name, column in self.own_width.items()},
            {name: some(column) for name, column in self.per_example.items()},
            passed_back={name: list(itertools.compress(rows, kept)) for name, rows in self.passed_back.items()},
        )


def sort_columns(options: "Collator", batch: Batch, returned: Mapping[str, Value]) -> Columns:
    method = f"{type(options).__name__}.transform"
    ids, count = returned_ids(method, returned, "input_ids"), len(batch.main_ids.rows.sizes)
    if not (made := len(ids.rows.sizes)) or (batch.packing is not None and made != count):
        raise ValueError(f"{method} returned {made} rows of 'input_ids' for {count} examples. Return one for each.")
    columns = Columns({"input_ids": ids}, {}, {}, made // count)
    for name, column in returned.items():
        if name == "input_ids":
            continue
        if not isinstance(column, Ragged):
            columns.per_example[name] = one_for_each_example(method, name, column, {count, made})
        elif name not in options.own_width and column is batch.columns_read.get(name) and not batch.goes_with_ids(name):
            columns.per_example[name] = column
        elif len(sizes := column.rows.sizes) != made:
            problem = f"{method} returned {len(sizes)} rows of {name!r} and {made} of 'input_ids'"
            raise ValueError(f"{problem}. Return as many rows of each.")
        elif name in options.own_width:
            columns.own_width[name] = column
        elif sizes == ids.rows.sizes:
            columns.aligned[name] = column
        else:
            row = int((column.lengths != ids.lengths).argmax())
            fix = f"Give it one entry for each token, or set own_width = ({name!r},) on the class."
            raise bad_length(name, row, sizes[row], f"but {method} returned {ids.lengths[row]} 'input_ids'", fix)
    return columns


def returned_ids(method: str, returned: Mapping[str, Value], name: str) -> Ragged:
    ids = returned.get(name) if isinstance(returned, (dict, Mapping)) else None
    if not isinstance(ids, Ragged) or ids.values.ndim != 1:
        found = f"{ids!r:.60} for {name!r}" if isinstance(returned, Mapping) else f"{returned!r:.60}"
        raise ValueError(
            f"{method} returned {found}. Return a dict whose {name!r} is a Ragged of ids, such as ids.like(values)."
        )
    return ids if ids.values.dtype == np.int64 else ids.like(to_integers(name, ids.values, ids.rows.sizes))


def one_for_each_example(method: str, name: str, column: object, counts: Collection[int]) -> Array | list[object]:
    if isinstance(column, (np.ndarray, list)) and is_sequence(column) and len(column) in counts:
        return column
    raise ValueError(
        f"{method} returned {reprlib.repr(column)} for {name!r}, but there are {min(counts)} examples. Return one "
        "value for each example. For one value for each token, return a Ragged such as ids.like(values)."
    )


def refuse_left_behind(batch: Batch, names: Collection[str], what_happened: str) -> None:
    """Raise for a column that seems to have an entry for each token, but that would not move with the tokens."""
    for name in filter(batch.is_aligned, names):
        raise ValueError(
            f"Column {name!r} has one entry for each token, and {what_happened}. To move the column with its tokens, "
            f"pass pad_values={{{name!r}: 0}}. If it describes the whole example, wrap each row's value in a list."
        )


def stacked(name: str, column: Value, pad_values: PadValues, ids: Layout | None) -> Array | list[object]:
    """A column with one value for each example, in memory of its own. It is padded only if `pad_values` names it."""
    if isinstance(column, Ragged):
        lengths = column.rows.sizes
        if len(set(lengths)) > 1 and name not in pad_values:
            raise unknown_filler(name, lengths)
        column = Layout(name, lengths, max(lengths), False).place(column.values, pad_values.get(name))
        if name not in pad_values:
            return column
    if is_opaque(column):
        return list(column)
    padded = pad_later_axis(name, column, pad_values[name], ids) if name in pad_values else None
    return stack_numbers(name, column, how_to_batch(name)) if padded is None else padded
