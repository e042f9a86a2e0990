"""Packing one block of examples, as `datasets.map(batched=True)` and Ray Data's `map_batches` pass them."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args, overload

import numpy as np

from ..backends import Array
from ..errors import check_choice, check_count, warn_once
from ..rows.arrow import ArrowColumn
from ..rows.data_frames import columns_of_frame, frame_like, is_arrow_table, is_frame
from ..rows.ragged import Rows
from ..rows.table import Table, all_wrapped, read_columns, sized, unwrap_single_texts
from ..rows.values import is_sequence, to_python
from .examples import measure_example, no_input_ids, read_tokens, token_columns, token_columns_by_lengths
from .pieces import Overflow, cut_into_pieces, describe_overflow
from .plan import Plan, PlanKind
from .sources import ArrowExamples

_Table = TypeVar("_Table")

_ADDED_COLUMNS = ("seq_lengths", "position_ids")


@overload
def pack(
    columns: Mapping[str, object], max_length: int, *, overflow: Overflow = "error", plan: PlanKind = "tight"
) -> dict[str, list[Any]]: ...
@overload
def pack(columns: _Table, max_length: int, *, overflow: Overflow = "error", plan: PlanKind = "tight") -> _Table: ...
def pack(columns: object, max_length: int, *, overflow: Overflow = "error", plan: PlanKind = "tight") -> object:
    """Pack one block of examples into rows, for streamed or distributed data. Otherwise use `PackedDataset`.

    A row has the columns of its examples end to end, their lengths in `seq_lengths`, and `position_ids` that restart
    at each example. A column that has one value for each example becomes a list. Examples without tokens are left out.

    Args:
        columns: The tokenized examples: a dict of columns, an Arrow table or a data frame. The result is of the same
            kind. Padding that an `attention_mask` marks is left out.
        max_length: The most tokens in a row.
        overflow: What to do with an example that is longer than a row: raise an `"error"`, `"drop"` it, `"truncate"`
            it to its start, or `"split"` it into several. One warning gives the numbers for the first block affected.
        plan: `"tight"` makes the fewest rows, but puts examples of similar length together. `"mixed"` spreads long and
            short examples over all rows, and shuffles the rows of the block. Use it for fine-tuning.

    Example:
        >>> from collatekit import pack
        >>> rows = pack({"input_ids": [[5, 6, 3], [7, 8, 9, 10, 3], [11, 3]]}, max_length=5)
        >>> rows["input_ids"], rows["seq_lengths"]
        ([[7, 8, 9, 10, 3], [5, 6, 3, 11, 3]], [[5], [3, 2]])
        >>> rows["position_ids"]
        [[0, 1, 2, 3, 4], [0, 1, 2, 0, 1]]
    """
    check_choice("overflow", overflow, get_args(Overflow))
    check_choice("plan", plan, get_args(PlanKind))
    arrange = functools.partial(_Block, check_count("max_length", max_length), overflow, plan)
    if not is_frame(columns) and not isinstance(columns, Mapping):
        raise ValueError(
            f"pack takes a dict of columns, an Arrow table or a data frame, but got a {type(columns).__name__}. For a "
            "whole dataset, use PackedDataset."
        )
    in_buffers = is_arrow_table(columns) and _pack_buffers(ArrowExamples(columns), arrange)
    return frame_like(columns, in_buffers or _pack_lists(columns_of_frame(columns), arrange))


class _Block:
    """The pieces in the order of the packed rows. Tokens are counted through the whole block, without padding."""

    def __init__(self, max_length: int, overflow: Overflow, kind: PlanKind, lengths: Array) -> None:
        def report(cause: str, notice: str) -> None:  # A stream has thousands of blocks, and each has other numbers.
            message = f"pack {notice} These numbers are for one block, and later blocks are not reported."
            warn_once(None, message, f"pack {cause} {max_length}")

        pieces = cut_into_pieces(lengths, max_length, overflow)
        if what_happened := describe_overflow(pieces, lengths, max_length):
            report(overflow, what_happened)
        if empty := len(lengths) - np.count_nonzero(lengths):  # A 0 in `seq_lengths` makes trl join two examples.
            report("empty", f"dropped {empty:,} of {len(lengths):,} examples for having no tokens.")
        filled = np.flatnonzero(pieces.lengths)
        plan = Plan(pieces.lengths[filled], max_length, kind)
        # Rows with neighbouring numbers hold similar lengths, and a stream may reach the trainer in this order.
        order = plan.arrange(0, 0) if kind == "mixed" else plan.in_order()
        self.examples, starts, sizes = pieces.select(filled[order.values])
        self.starts = Rows(lengths).starts[self.examples] + starts  # each piece's first token
        self.pieces = Rows(sizes)
        self.groups = order.rows  # the pieces in each row
        self.rows = Rows(self.groups.sum(self.pieces.lengths))  # the tokens in each row


def _pack_lists(columns: Mapping[str, object], arrange: Callable[[Array], _Block]) -> Mapping[str, object]:
    if "input_ids" not in columns:
        raise no_input_ids("The block", list(columns))
    ids = sized(columns["input_ids"])
    if not len(ids):
        return {name: [] for name in (*columns, *_ADDED_COLUMNS)}
    if (first := next(iter(ids))) is not None and not is_sequence(first):
        raise ValueError(
            f"pack needs a block of examples, but 'input_ids' starts with {first!r:.60}, which is not a list of "
            "token ids. With datasets.map, pass batched=True."
        )
    table = read_columns(columns)
    unwrap_single_texts(table)
    if "labels" in table and all_wrapped(table["labels"], 2):
        table["labels"] = [row[0] for row in table["labels"]]
    names = token_columns(table)
    checked = [name for name in names if name != "attention_mask"]
    needed = Table({name: rows for name, rows in table.items() if name in (*names, *_ADDED_COLUMNS, "attention_mask")})
    lengths = np.array([measure_example(number, example, checked) for number, example in enumerate(needed.rows())])
    block = arrange(lengths)

    tokens = block.pieces.indices(block.starts)
    if "attention_mask" in names and type(table["attention_mask"]) is list:
        pairs = zip(table["attention_mask"], table["input_ids"], strict=True)
        table["attention_mask"] = [[1] * len(row) if mask is None else mask for mask, row in pairs]
    flat = {name: read_tokens(name, table[name], range(len(lengths))) for name in names}
    if lengths.sum() < len(flat["input_ids"]):
        tokens = np.flatnonzero(flat["attention_mask"])[tokens]
    packed = {}
    for name, rows in table.items():
        if name in flat:
            packed[name] = _split(flat[name][tokens], block.rows)
        else:
            values = to_python(rows)
            packed[name] = [[values[at] for at in group] for group in _split(block.examples, block.groups)]
    packed["seq_lengths"] = _split(block.pieces.lengths, block.groups)
    packed["position_ids"] = _split(block.pieces.positions(), block.rows)
    return packed


def _pack_buffers(examples: ArrowExamples, arrange: Callable[[Array], _Block]) -> dict[str, object] | None:
    """Arrow copies whole stretches of tokens at once, and keeps every type. `None` if only lists will do."""
    arrow, columns = sys.modules["pyarrow"], examples.columns
    if "input_ids" not in columns or _needs_lists(columns):
        return None
    stored = {name: column.lengths() for name, column in columns.items() if column.depth}
    names = token_columns_by_lengths(stored)
    lengths = examples.measure([name for name in names if name != "attention_mask"])
    block = arrange(lengths)

    def as_lists(values: object, rows: Rows) -> object:
        kind = arrow.ListArray if rows.total < 2**31 else arrow.LargeListArray
        return kind.from_arrays(np.append(0, rows.ends), values)

    def stretches(values: object, starts: Array) -> object:
        views = arrow.LargeListViewArray.from_arrays(starts, block.pieces.lengths, values)
        return as_lists(views.flatten(), block.rows)

    is_padded = not np.array_equal(lengths, stored["input_ids"])
    present = columns["attention_mask"].flat(0, np.ones(len(lengths), bool)) != 0 if is_padded else None
    packed = {}
    for name in (name for name in columns if name not in _ADDED_COLUMNS):
        chunks, kind = columns[name].chunks, columns[name].column.type
        if name not in names:
            values = arrow.chunked_array(chunks, kind).take(block.examples)
            packed[name] = as_lists(values.combine_chunks(), block.groups)
            continue
        parts = [chunk.flatten() for chunk in chunks] or [arrow.array([], kind.value_type)]
        values = parts[0] if len(parts) == 1 else arrow.concat_arrays(parts)
        values = values if present is None else values.filter(present)
        if name == "attention_mask":  # Only ones are left, so their order does not matter.
            packed[name] = as_lists(values[: block.rows.total], block.rows)
        else:
            packed[name] = stretches(values, block.starts)
    packed["seq_lengths"] = as_lists(block.pieces.lengths.astype(np.int32), block.groups)
    counting = np.arange(block.pieces.lengths.max(initial=0), dtype=np.int32)
    packed["position_ids"] = stretches(arrow.array(counting), np.zeros(len(block.pieces), np.int64))
    return packed


def _needs_lists(columns: Mapping[str, ArrowColumn]) -> bool:
    """Whether the table has a rare form that only `_pack_lists` reads, or explains in its error."""
    ids, labels, mask = columns["input_ids"], columns.get("labels"), columns.get("attention_mask")
    nested = (one.column for one in (ids, labels) if one is not None and one.depth > 1 and len(one.column))
    has_batch_axis = any(all_wrapped(column[:1].to_pylist(), 2) for column in nested)
    return not ids.depth or has_batch_axis or (mask is not None and (mask.depth != 1 or mask.column.null_count > 0))


def _split(values: Array, rows: Rows) -> list[list[int]]:
    return [part.tolist() for part in np.split(values, rows.ends)[:-1]]
