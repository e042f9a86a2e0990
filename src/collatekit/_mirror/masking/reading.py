"""Reads and pads the rows for the language-modeling collators."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...backends import Array, Backend, Tensor, to_numpy
from ...collators.batch import take_names
from ...errors import bad_value
from ...layout.padded import ExtraSize, Layout
from ...rows.conventions import IGNORED_LABEL, PadValues
from ...rows.ragged import Rows
from ...rows.reading import check_aligned, read_flat, read_integers
from ...rows.table import Table
from ...rows.values import Column, to_integers
from ..calls import Batched
from ..dtypes import for_backend
from ..padding.bare_rows import pad_bare_rows, pad_by_patched_helper, pad_ids
from ..padding.routes import pad_with, required_layout
from ..refusals import refuse_packed_rows
from .by_settings import Masking
from .grid import Grid
from .seeded import Drawing, SeededCollator

# Guides are the columns that tell the masking where words are: these, and `offset_mapping`. No model takes them.
WORD_GUIDES = ("word_ids", "chinese_ref")


def read_guide(name: str, rows: Column, id_lengths: list[int]) -> Array:
    """Read a column that marks words as a flat array with one entry for each token."""
    if name != "chinese_ref":
        values, lengths = read_flat(name, rows)
        check_aligned(name, lengths, id_lengths)
        if name == "offset_mapping" and values.shape[1:] != (2,):
            if values.size:
                raise bad_value(name, 0, rows[0], "does not hold pairs", "Give each token a (start, end) pair.")
            return values.reshape(0, 2)
        return values
    # chinese_ref lists the tokens that continue a word. After truncation, some lie beyond the end of their row.
    positions, counts = read_integers(name, rows)
    tokens, listed = Rows(id_lengths), Rows(counts)
    within = (positions >= 0) & (positions < listed.spread(tokens.lengths))
    flags = np.zeros(tokens.total, bool)
    flags[(positions + listed.spread(tokens.starts))[within]] = True
    return flags


def take_guides(table: Table, wanted: tuple[str, ...], offsets_decide: bool) -> dict[str, Column]:
    """Remove the columns that mark words, and return them. With `offsets_decide`, offsets replace the others."""
    guides: dict[str, Column] = {}
    for name in wanted:
        if name in WORD_GUIDES and "offset_mapping" in guides and offsets_decide:
            table.discard(name)
        elif (rows := table.take_optional(name, []) if name == "chinese_ref" else table.take(name)) is not None:
            guides[name] = rows
    return guides


def _checked_grid(ids: Tensor, layout: Layout | None, guides: Mapping[str, Column], **known: Any) -> Grid:
    ids = to_numpy(ids)
    if ids.ndim != 2:
        raise bad_value(
            "input_ids",
            0,
            ids.shape[1:],
            "is its shape, but it needs one axis",
            "Give each row one flat sequence of ids.",
        )
    if layout is not None:
        known["filled"] = layout.filled
        known |= {name: layout.place(read_guide(name, rows, layout.lengths), 0) for name, rows in guides.items()}
    return Grid(ids if ids.dtype.kind == "i" else to_integers("input_ids", ids), **known)


def padded_batch(drawing: Masking, table: Table, backend: Backend, guides: tuple[str, ...]) -> tuple[Batched, Grid]:
    """Pad all columns. The columns named in `guides` go into the grid, and not into the batch."""
    names, taken = take_names(table, drawing.id_column), take_guides(table, guides, not drawing.by_example)
    tokenizer, multiple = drawing.tokenizer, drawing.settings.pad_to_multiple_of
    if table.bare:
        if (ids := pad_by_patched_helper(tokenizer, table["input_ids"], multiple, backend)) is not None:
            return {"input_ids": ids}, _checked_grid(ids, None, {})
        ids, layout = pad_bare_rows(tokenizer, table["input_ids"], multiple, backend, drawing.settings.pad_values)
        batch: Batched = {"input_ids": ids}
    else:
        batch, known = pad_with(drawing.collator, table, backend, ExtraSize(columns=1), ("pad_to_multiple_of",))
        layout = required_layout(known, table)
    attention = to_numpy(batch["attention_mask"]) if "attention_mask" in batch else None
    return batch, _checked_grid(batch["input_ids"], layout, taken, attention=attention, names=names)


def ids_grid(
    drawing: Drawing[SeededCollator],
    table: Table,
    backend: Backend,
    multiple: int | None,
    guides: tuple[str, ...] = (),
    columns: int = 2,
) -> tuple[Grid, Layout]:
    """Pad only the ids, for the collators that drop the other columns. `columns` is how many arrays they return."""
    refuse_packed_rows(drawing.collator, table)
    names, taken = take_names(table, drawing.id_column), take_guides(table, guides, not drawing.by_example)
    ids, layout = pad_ids(drawing.tokenizer, *read_integers("input_ids", table.require("input_ids")), multiple, columns)
    attention = None
    if drawing.by_example and (rows := table.take("attention_mask")) is not None:
        attention = layout.place(read_guide("attention_mask", rows, layout.lengths), 0)
    return _checked_grid(
        for_backend("input_ids", ids, backend), layout, taken, attention=attention, names=names
    ), layout


def apply_label_filler(batch: Batched, grid: Grid, pad_values: PadValues | None) -> None:
    """Set the padding of the labels. They were made from padded ids, so `pad_values` has not reached them yet."""
    if pad_values and grid.filled is not None and {"input_ids", "labels"} & pad_values.keys():
        batch["labels"] = np.where(grid.filled, to_numpy(batch["labels"]), pad_values.get("labels", IGNORED_LABEL))
