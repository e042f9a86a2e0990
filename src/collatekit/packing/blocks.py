"""Packing one block of rows, as `datasets.map(batched=True)` and Ray Data's `map_batches` pass them."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar, overload

import numpy as np

from ..backends import Array
from ..columns.arrow import chunks_of, is_number_list, list_lengths, read_arrow_column
from ..columns.conventions import LOSS_MASKS
from ..columns.errors import check_count
from ..columns.ragged import Rows
from ..columns.reading import check_aligned, read_flat
from ..columns.table import Table, read_columns
from ..columns.values import is_sequence, to_python
from .pieces import Overflow, check_overflow, cut_into_pieces, refuse_packed, token_columns
from .plan import Plan

_Table = TypeVar("_Table")


@overload
def pack(columns: Mapping[str, Any], max_length: int, *, overflow: Overflow = "error") -> dict[str, list[Any]]: ...
@overload
def pack(columns: _Table, max_length: int, *, overflow: Overflow = "error") -> _Table: ...
def pack(columns: Any, max_length: int, *, overflow: Overflow = "error") -> Any:
    """Pack a dict of columns or an Arrow table into rows of at most `max_length` tokens, and return the same kind.

    It adds `seq_lengths`, and `position_ids` that restart. A column that has no entry for each token becomes a list
    with one value for each example.
    """
    max_length = check_count("max_length", max_length)
    check_overflow(overflow)
    if hasattr(columns, "to_pydict"):
        return _pack_arrow(columns, max_length, overflow)
    if not isinstance(columns, Mapping):
        raise ValueError(
            f"pack takes a dict of columns or an Arrow table, not a {type(columns).__name__}. Use PackedDataset."
        )
    ids = Table(columns).require("input_ids")
    if not len(ids):
        return {name: [] for name in (*columns, "seq_lengths", "position_ids")}
    if not is_sequence(ids[0]) and ids[0] is not None:
        raise ValueError("pack got one example, not a block of rows. With datasets.map, pass batched=True.")
    table = read_columns(columns)
    flat = {name: read_flat(name, table[name]) for name in token_columns(table)}
    for name, (_, lengths) in flat.items():
        check_aligned(name, lengths, flat["input_ids"][1])
    mask = flat["attention_mask"][0] != 0 if "attention_mask" in flat else None
    block = _Block(Rows(flat["input_ids"][1]), mask, max_length, overflow)
    tokens = block.pieces.indices(block.starts)
    tokens = tokens if block.present is None else np.flatnonzero(block.present)[tokens]
    packed = {
        name: _split(flat[name][0][tokens], block.rows) if name in flat else block.grouped(to_python(rows))
        for name, rows in table.items()
    }
    positions = _split(block.pieces.positions(), block.rows)
    return packed | {"seq_lengths": _split(block.pieces.lengths, block.groups), "position_ids": positions}


class _Block:
    """`pieces` in the order of the packed rows, with the `examples` and the tokens that they start at."""

    def __init__(self, stored: Rows, mask: Array | None, max_length: int, overflow: Overflow) -> None:
        self.present = None if mask is None or mask.all() else mask
        real = stored if self.present is None else Rows(stored.sum(self.present))
        pieces = cut_into_pieces(real.lengths, max_length, overflow)
        order, counts = Plan(pieces.lengths, max_length).in_order().flat()
        self.examples, starts, _ = pieces.select(order)
        self.starts = real.starts[self.examples] + starts
        self.pieces, self.groups = Rows(pieces.lengths[order]), Rows(counts)
        self.rows = Rows(self.groups.sum(self.pieces.lengths))

    def grouped(self, values: list[object]) -> list[list[object]]:
        bounds = zip(self.groups.starts, self.groups.ends, strict=True)
        return [[values[index] for index in self.examples[start:end]] for start, end in bounds]


def _split(values: Array, rows: Rows) -> list[list[object]]:
    return [part.tolist() for part in np.split(values, rows.ends[:-1])]


def _pack_arrow(table: Any, max_length: int, overflow: Overflow) -> Any:
    """Arrow copies whole stretches of tokens, and keeps every type."""
    arrow = sys.modules["pyarrow"]
    columns = {name: arrow.chunked_array(chunks_of(table[name]), table[name].type) for name in table.column_names}
    ids = Table(columns).require("input_ids")
    refuse_packed(columns)
    lengths = {name: _arrow_lengths(column) for name, column in columns.items()}
    if lengths["input_ids"] is None:
        read_flat("input_ids", read_arrow_column(ids))  # which names the row
        raise ValueError(f"Column 'input_ids' has the type {columns['input_ids'].type}. Store it as lists of integers.")
    stored = Rows(lengths["input_ids"])
    for name in {"attention_mask", *LOSS_MASKS} & columns.keys():
        if (own := lengths[name]) is not None:
            check_aligned(name, own.tolist(), stored.lengths.tolist())
    flat = {
        name: _flattened(arrow, columns[name])
        for name, own in lengths.items()
        if own is not None and np.array_equal(own, stored.lengths) and name != "position_ids"
    }
    mask = flat["attention_mask"].to_numpy(zero_copy_only=False) if "attention_mask" in flat else None
    all_ones = mask is not None and mask.min(initial=1) == mask.max(initial=1) == 1
    block = _Block(stored, None if mask is None or all_ones else mask != 0, max_length, overflow)

    def as_lists(values: object, rows: Rows) -> object:
        kind = arrow.ListArray if rows.total < 2**31 else arrow.LargeListArray
        return kind.from_arrays(np.append(0, rows.ends), values)

    def stretches(values: object, starts: Array) -> object:
        views = arrow.LargeListViewArray.from_arrays(starts, block.pieces.lengths, values)
        return as_lists(views.flatten(), block.rows)

    packed = {}
    for name, column in columns.items():
        if name == "attention_mask" and all_ones:  # in any order
            packed[name] = as_lists(flat[name][: block.rows.total], block.rows)
        elif name in flat:
            values = flat[name] if block.present is None else flat[name].filter(block.present)
            packed[name] = stretches(values, block.starts)
        elif name != "position_ids":
            packed[name] = as_lists(column.take(block.examples).combine_chunks(), block.groups)
    packed["seq_lengths"] = as_lists(block.pieces.lengths.astype(np.int32), block.groups)
    counting = np.arange(block.pieces.lengths.max(initial=0), dtype=np.int32)
    packed["position_ids"] = stretches(arrow.array(counting), np.zeros(len(block.pieces), np.int64))
    return arrow.record_batch(packed) if isinstance(table, arrow.RecordBatch) else arrow.table(packed)


def _arrow_lengths(column: Any) -> Array | None:
    """`None` unless every row is a list of numbers, or of lists of them."""
    kind = column.type
    if column.null_count or not (
        is_number_list(kind) or ("list<" in str(kind)[:16] and is_number_list(kind.value_type))
    ):
        return None
    return np.concatenate([np.zeros(0, np.int64), *map(list_lengths, column.chunks)])


def _flattened(arrow: Any, column: Any) -> Any:
    parts = [chunk.flatten() for chunk in column.chunks] or [arrow.array([], column.type.value_type)]
    return parts[0] if len(parts) == 1 else arrow.concat_arrays(parts)
