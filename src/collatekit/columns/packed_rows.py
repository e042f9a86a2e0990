"""Rows that come packed: each is several examples, told apart by `seq_lengths` or by positions that restart."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..backends import Array
from .conventions import LOSS_MASKS
from .errors import FOR_PACKED_ROWS, bad_value
from .ragged import Rows
from .reading import read_flat, read_integers
from .stacking import row_lengths
from .table import Table
from .values import Column, is_sequence


class SeqLengths(list[int]):
    """The lengths of a row's examples, which also knows how wide the row is meant to be."""

    width: int | None = None


def refuse_planned_rows(table: Table) -> None:
    """For a collator that would take a row of a `PackedDataset` for one example."""
    if "seq_lengths" in table and type(table["seq_lengths"][0]) is SeqLengths:
        raise ValueError(f"This collator cannot keep the examples of a PackedDataset apart. {FOR_PACKED_ROWS}")


class Packing(NamedTuple):
    examples: Rows
    groups: list[int]  # how many examples each row has
    kept: Array | None  # the tokens that are no padding, unless all are
    width: int | None

    def per_example(self, name: str, rows: Column) -> list[object]:
        """A column that has no entry for each token: one for each example, or one for the whole row."""
        if row_lengths(rows) == self.groups:
            return [entry for row in rows for entry in row]
        if name in (*LOSS_MASKS, "labels") and is_sequence(rows[0]):
            fix = "Give it one entry for each token, or one for each example."
            raise bad_value(name, 0, rows[0], "fits neither the ids nor the examples of the packed rows", fix)
        return [row for row, count in zip(rows, self.groups, strict=True) for _ in range(count)]

    def media_per_example(self, rows: list[Any]) -> list[Any]:
        """A packed row has a list with an entry for each example, or one array that is joined already."""
        lists = (
            row if type(row) is list and len(row) == count else [row, *[None] * (count - 1)]
            for row, count in zip(rows, self.groups, strict=True)
        )
        return list(itertools.chain.from_iterable(lists))


def read_packing(table: Table, rows: Rows, present: Array | None, expected: bool) -> Packing | None:
    """Remove the columns that tell the examples apart. `None`, and no change, for rows that are one example each.

    If packed rows are `expected`, positions that count from 0 make one, though it hold a single example.
    """
    stated = table.take_optional("seq_lengths", None)
    if stated is None and "position_ids" not in table:
        return None
    tokens = rows if present is None else Rows(rows.sum(present))
    lengths: ArrayLike
    width = None
    if stated is None:
        starts = _restarts(table["position_ids"], rows, tokens, present, expected)
        if starts is None:
            return None
        lengths, groups = np.diff(np.flatnonzero(starts), append=tokens.total), tokens.sum(starts).tolist()
    else:
        if type(stated) is list:  # rows of mixed sources, of which some were never packed
            stated = [[length] if row is None else row for row, length in zip(stated, tokens.sizes, strict=True)]
        width = max((row.width or 0 for row in stated if type(row) is SeqLengths), default=0) or None
        lengths, groups = _read_lengths(stated, rows, tokens, present)
    table.discard("position_ids")
    return Packing(Rows(lengths), groups, present, width)


def _read_lengths(stated: Column, rows: Rows, tokens: Rows, present: Array | None) -> tuple[ArrayLike, list[int]]:
    """The examples' lengths, and how many each row has."""
    if set(map(type, stated)) == {SeqLengths} and list(map(sum, stated)) == tokens.sizes:  # ours need no checking
        return list(itertools.chain.from_iterable(stated)), list(map(len, stated))
    lengths, groups = read_integers("seq_lengths", [list(row) if type(row) is SeqLengths else row for row in stated])
    return _checked(lengths, Rows(groups), rows, tokens, present), groups


def _checked(lengths: Array, groups: Rows, rows: Rows, tokens: Rows, present: Array | None) -> Array:
    """The lengths without padding, whether they count it or not."""
    totals = groups.sum(lengths)
    if not (lengths < 0).any():
        if (totals == tokens.lengths).all():
            return lengths
        if present is not None and (totals == rows.lengths).all():
            return Rows(lengths).sum(present)
    row = int(((totals != tokens.lengths) | (groups.sum(lengths < 0) > 0)).argmax())
    stated = lengths[groups.starts[row] : groups.ends[row]].tolist()
    problem = f"are not the lengths of its {tokens.lengths[row]} tokens' examples"
    raise bad_value("seq_lengths", row, stated, problem, "Truncate the examples before you pack them.")


def _restarts(column: Column, rows: Rows, tokens: Rows, present: Array | None, expected: bool) -> Array | None:
    """The first token of each example, if the positions count up and go back to one start in some row."""
    if row_lengths(column) != rows.lengths.tolist() or not rows.total:
        return None
    positions, _ = read_flat("position_ids", column)
    if positions.ndim != 1:
        return None
    positions = positions if present is None else positions[present]
    starts = np.ones(tokens.total, bool)
    starts[1:] = positions[1:] != positions[:-1] + 1
    starts[tokens.firsts()] = False
    restarts = positions[starts]
    counts_up = len(restarts) < tokens.total - len(tokens.firsts())
    if len(restarts):
        is_packed = counts_up and (restarts == positions.min()).all()
    else:
        is_packed = expected and len(positions) and not positions[tokens.firsts()].any()
    if not is_packed:
        return None
    starts[tokens.firsts()] = True
    return starts
