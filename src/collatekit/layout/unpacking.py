"""The inverse of a layout: which cells of some rows are which example.

This is the one place that reads attention masks, `seq_lengths` and positions that restart.
"""

import contextlib
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..backends import Array, to_numpy
from ..errors import bad_value
from ..rows.conventions import IGNORED_LABEL, mask_name
from ..rows.packed_rows import SeqLengths
from ..rows.ragged import Ragged, Rows
from ..rows.reading import check_aligned, constant_bit, read_flat, read_integers
from ..rows.table import Table
from ..rows.values import Column, ListColumn, depth, row_lengths


class Unpacked(NamedTuple):
    """The examples in some rows. Cells are counted through all rows, as in a flattened batch."""

    examples: Rows  # their lengths, without padding
    counts: list[int]  # how many examples each row has
    present: Array | None  # for each cell, whether it holds a token; `None` if all do

    def cells(self) -> Ragged:
        """The cells of each example."""
        cells = np.arange(self.examples.total) if self.present is None else np.flatnonzero(self.present)
        return Ragged(cells, self.examples)

    def tokens(self, column: Array) -> Ragged:
        """Each example's entries in a column that has one entry for each cell."""
        return Ragged(column if self.present is None else column[self.present], self.examples)

    def row_numbers(self) -> Array:
        """The row of each example."""
        return np.arange(len(self.counts)).repeat(self.counts)


def unpack(rows: Rows, present: Array | None = None, positions: Array | None = None) -> Unpacked:
    """A new example begins wherever the positions do not count on by one. Without positions, a row is one example.

    `present` and `positions` have one entry for each cell.
    """
    tokens = _without_padding(rows, present)
    if positions is None:
        return Unpacked(tokens, [1] * len(rows), present)
    starts = _breaks(positions if present is None else positions[present], tokens)
    starts[tokens.firsts()] = True
    return Unpacked(Rows(np.diff(np.flatnonzero(starts), append=tokens.total)), tokens.sum(starts).tolist(), present)


def unpack_batch(batch: Mapping[str, Any], pad_id: int | None = None) -> Unpacked:
    """The examples in the `input_ids` of any collator's batch, or of one row. All axes but the last count as rows.

    A flat attention mask marks the padding, and such rows are one example each unless their positions restart. Without
    one, cells are padding if they hold `pad_id`, have no label, and stand at an end of their row.
    """
    ids = to_numpy(batch["input_ids"])
    rows = Rows([ids.shape[-1]] * math.prod(ids.shape[:-1]))

    def column(name: str) -> Array | None:
        value = batch.get(name)
        is_aligned = value is not None and not isinstance(value, Mapping) and tuple(np.shape(value)) == ids.shape
        return to_numpy(value).reshape(-1) if is_aligned else None

    mask, positions, segments = column("attention_mask"), column("position_ids"), column("segment_ids")
    if mask is not None and mask.dtype.kind == "f" and "sentence_order_label" in batch:
        mask = None  # This mask hides the targets, and not the padding.
    if mask is None and positions is not None:  # Without positions, `segment_ids` may be BERT's token types.
        mask = segments
    present = None if mask is None or mask.all() else mask != 0
    if batch.get("seq_lengths") is not None:
        stated = batch["seq_lengths"] if ids.ndim > 1 else [batch["seq_lengths"]]
        return _unpack_by_lengths(list(stated), rows, present)
    if mask is not None:
        padded = unpack(rows, present)
        is_packed = positions is not None and (mask is segments or _mark_examples(padded.tokens(positions), False))
        return unpack(rows, present, positions) if is_packed else padded

    if positions is None and (numbers := _example_numbers(batch, ids, column("seq_idx"))) is not None:
        positions = np.arange(ids.size) + 2 * ids.size * numbers  # They jump wherever another example begins.
    if pad_id is None:
        return unpack(rows, None, positions)
    is_pad = ids.reshape(-1) == pad_id
    if (labels := column("labels")) is not None:
        is_pad &= labels == IGNORED_LABEL
    padding = _fillers(is_pad, unpack(rows, None, positions), is_packed=positions is not None)
    return unpack(rows, ~padding if padding.any() else None, positions)


def _example_numbers(batch: Mapping[str, Any], ids: Array, seq_idx: Array | None) -> Array | None:
    """For a batch without positions, a number for each cell that changes where another example begins."""
    if seq_idx is not None:
        return seq_idx.astype(np.int64)
    if batch.get("cu_seq_lens_q") is not None:
        return to_numpy(batch["cu_seq_lens_q"]).searchsorted(np.arange(ids.size), "right")
    mask, width = batch.get("attention_mask"), ids.shape[-1]
    mask = next(iter(mask.values()), None) if isinstance(mask, Mapping) else mask
    shape = () if mask is None else tuple(np.shape(mask))
    if len(shape) <= ids.ndim or shape[-2:] != (width, width) or math.prod(shape) != ids.size * width or not ids.size:
        return None
    square = to_numpy(mask).reshape(-1, width, width)
    # A token sees itself, so the diagonal tells which value means "visible" in this mask.
    is_additive = square.dtype.kind == "f" and not (square.diagonal(0, 1, 2) > 0).any()
    sees_previous = (square.diagonal(-1, 1, 2) == 0) == is_additive
    return np.pad(~sees_previous, ((0, 0), (1, 0))).cumsum()


def _fillers(is_pad: Array, found: Unpacked, is_packed: bool) -> Array:
    """The cells before the first token of their row or after its last. In packed rows, only whole segments count."""
    if not is_pad.any():
        return is_pad
    if not is_packed:
        return _at_an_end(Ragged(~is_pad, found.examples))
    return found.examples.spread(_at_an_end(Ragged(found.examples.sum(~is_pad) > 0, found.counts)))


def _at_an_end(is_real: Ragged) -> Array:
    seen = is_real.cumsum()
    return np.asarray(~is_real.values & ((seen == 0) | (seen == is_real.spread(is_real.sum()))))


def take_attention_mask(table: Table, id_lengths: list[int]) -> Array | None:
    """Remove the rows' attention mask. Return which cells hold tokens, or `None` if all do."""
    rows = table.take("attention_mask")
    if rows is None or (constant_bit(rows) == 1 and list(map(len, rows)) == id_lengths):
        return None
    values, lengths = read_flat("attention_mask", rows)
    check_aligned("attention_mask", lengths, id_lengths)
    if values.ndim != 1:
        problem = "is its shape, but this collator needs a flat mask"
        fix = "Give each row one 0 or 1 for each token. Only the padding and causal collators take square masks."
        raise bad_value("attention_mask", 0, (lengths[0], *values.shape[1:]), problem, fix)
    return None if values.all() else values != 0


def take_square_masks(table: Table) -> list[object] | None:
    """Remove and return the rows' attention masks if they have two or more axes, and are no batch of one flat mask."""
    masks = table.get("attention_mask")
    if masks is None or type(masks) is ListColumn:
        return None
    if (type(masks[0]) is list and masks[0] and type(masks[0][0]) is int) or depth(masks[0]) < 2:
        return None
    is_square = all(depth(mask) > 2 or (depth(mask) == 2 and len(mask) == len(mask[0])) for mask in masks)
    return list(table.pop("attention_mask")) if is_square else None


def take_text(table: Table, name: str, ids: Ragged | None = None) -> Ragged:
    """A column of ids without the padding that its own attention mask marks. That mask leaves the table."""
    if ids is None:
        ids = Ragged(*read_integers(name, table.require(name)))
    masks = table.take_optional(mask_name(name), None)
    if masks is None:
        return ids
    if type(masks) is list:
        masks = [[1] * length if mask is None else mask for mask, length in zip(masks, ids.rows.sizes, strict=True)]
    present, lengths = read_flat(mask_name(name), masks)
    check_aligned(mask_name(name), lengths, ids.rows.sizes)
    return ids.keep(present)


def take_packing(table: Table, rows: Rows, present: Array | None, expected: bool) -> Unpacked | None:
    """For stored rows that are packed, remove the columns that mark their examples. Other rows give `None`.

    Programs also pass positions of their own, so positions mark examples only where they go back to one start. If
    packed rows are `expected`, positions that count from 0 are enough, so that a row means the same in any batch.
    """
    stated = table.take_optional("seq_lengths", None)
    found = None
    if stated is not None:
        found = _unpack_by_lengths(stated, rows, present)
    elif "position_ids" in table and rows.total and row_lengths(table["position_ids"]) == rows.sizes:
        positions, _ = read_flat("position_ids", table["position_ids"])
        if positions.ndim == 1 and _mark_examples(unpack(rows, present).tokens(positions), expected):
            found = unpack(rows, present, positions)
    if found is not None:
        table.discard("position_ids")
    return found


def find_packing(table: Table, expected: bool = False) -> Unpacked | None:
    """As `take_packing`, but the table stays whole. Faulty marks give `None`, and their reader names the fault."""
    has_marks = table.mentions("seq_lengths") or "position_ids" in table
    if has_marks and (lengths := row_lengths(table.get("input_ids", []))):
        with contextlib.suppress(ValueError):
            rest = table.copy()
            return take_packing(rest, Rows(lengths), take_attention_mask(rest, lengths), expected)
    return None


def has_several_examples(rows: Rows, present: Array | None, positions: Array) -> Array:
    """For each row, whether its positions restart or jump. Packing it would overwrite them, and so lose that."""
    return np.array(unpack(rows, present, positions).counts, np.int64) > 1


def _without_padding(rows: Rows, present: Array | None) -> Rows:
    return rows if present is None else Rows(rows.sum(present))


def _breaks(positions: Array, rows: Rows) -> Array:
    """For each token but a row's first, whether its position is not the one before it plus one."""
    breaks = np.ones(rows.total, bool)
    breaks[1:] = positions[1:] != positions[:-1] + 1
    breaks[rows.firsts()] = False
    return breaks


def _mark_examples(positions: Ragged, expected: bool) -> bool:
    values, rows = positions.values, positions.rows
    breaks = _breaks(values, rows)
    if not breaks.any():
        return expected and rows.total > 0 and not values[rows.firsts()].any()
    restarts = breaks & (values == values.min())
    if (restarts == breaks).all():
        return expected or int(np.count_nonzero(breaks)) < rows.total - len(rows.firsts())  # Some have to count up.
    is_odd = rows.sum(breaks & ~restarts) > 0
    if expected and (rows.sum(restarts) > 0)[~is_odd].any():
        row = int(is_odd.argmax())
        problem = "do not count up from one start, but other rows of the batch are packed and theirs do"
        fix = "Let the positions of each example count from 0, or mark the examples with 'seq_lengths'."
        raise bad_value("position_ids", row, values[rows.starts[row] : rows.ends[row]].tolist(), problem, fix)
    return False


def _unpack_by_lengths(stated: Column, rows: Rows, present: Array | None) -> Unpacked:
    """The stated lengths may count the padding or leave it out. A row that states none is one example."""
    tokens = _without_padding(rows, present)
    if type(stated) is list:
        stated = [[length] if row is None else row for row, length in zip(stated, tokens.sizes, strict=True)]
        if set(map(type, stated)) == {SeqLengths} and list(map(sum, stated)) == tokens.sizes:  # Ours need no check.
            return Unpacked(Rows(list(itertools.chain.from_iterable(stated))), list(map(len, stated)), present)
    lengths, counts = read_integers("seq_lengths", [list(row) if type(row) is SeqLengths else row for row in stated])
    by_row = Rows(counts)
    totals, is_negative = by_row.sum(lengths), by_row.sum(lengths < 0) > 0
    if not is_negative.any():
        if (totals == tokens.lengths).all():
            return Unpacked(Rows(lengths), counts, present)
        if (totals == rows.lengths).all():
            return Unpacked(_without_padding(Rows(lengths), present), counts, present)
    row = int(((totals != tokens.lengths) | is_negative).argmax())
    problem = f"do not add up to the row's {tokens.lengths[row]} tokens"
    fix = "Give each example's length, and truncate the examples before you pack them."
    raise bad_value("seq_lengths", row, lengths[by_row.starts[row] : by_row.ends[row]].tolist(), problem, fix)
