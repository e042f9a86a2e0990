"""The columns that have one entry per token, while tokens are dropped from them or their rows are packed together."""

from collections.abc import Collection
from typing import Any

import numpy as np

from ..backends import Array
from .conventions import usual_filler
from .reading import Ragged, check_aligned, read_integers, read_ragged
from .segments import Segments
from .stacking import is_opaque, row_lengths
from .table import Table, all_none

TokenColumns = dict[str, Ragged]


def take_token_columns(table: Table, required: Collection[str], optional: Collection[str] = ()) -> TokenColumns:
    """Move the ids and the columns aligned with them out of the table. Those in `required` have to be aligned."""
    ids = read_integers("input_ids", table.pop("input_ids"))
    columns = {"input_ids": ids}
    for name, rows in list(table.items()):
        if name in required:
            if (rows := table.take(name)) is not None:
                columns[name] = read_ragged(name, rows)
                check_aligned(name, columns[name].lengths, ids.lengths)
        elif name in optional or usual_filler(name, None) is not None:
            if all_none(rows):
                del table[name]
            elif _is_aligned(rows, ids):
                columns[name] = read_ragged(name, table.pop(name))
    return columns


def _is_aligned(rows: Any, ids: Ragged) -> bool:
    return row_lengths(rows) == ids.lengths and not is_opaque(rows)


def keep_tokens(columns: TokenColumns, keep: Array) -> TokenColumns:
    if keep.all():
        return columns
    lengths = Segments(columns["input_ids"].lengths).sum(keep).tolist()
    return {name: Ragged(column.values[keep], lengths, column.literal) for name, column in columns.items()}


def drop_padding(columns: TokenColumns) -> TokenColumns:
    """Remove the attention mask, and the tokens that it marks as padding."""
    columns = dict(columns)
    attention = columns.pop("attention_mask", None)
    return columns if attention is None else keep_tokens(columns, attention.values != 0)


def truncate(columns: TokenColumns, max_length: int, left: bool) -> TokenColumns:
    rows = Segments(columns["input_ids"].lengths)
    positions = rows.positions()
    return keep_tokens(columns, positions >= rows.spread(rows.lengths - max_length) if left else positions < max_length)


def boundaries(rows: Segments) -> dict[str, Any]:
    """Where the examples of a packed row begin and end, as FlashAttention takes it."""
    edges = np.concatenate([[0], rows.ends]).astype(np.int32)
    longest = int(rows.lengths.max())
    return {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges.copy(), "max_length_q": longest, "max_length_k": longest}


def packed_rows(lengths: list[int]) -> Segments:
    """The examples of a packed row. An empty one leaves no trace."""
    if not any(lengths):
        raise ValueError("Column 'input_ids' is empty in every row, so there is nothing to pack. Filter such rows out.")
    return Segments([length for length in lengths if length])
