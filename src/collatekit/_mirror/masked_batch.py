"""From rows to the padded batch that the language-modeling collators mask."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..backends import Array, Backend, to_numpy
from ..columns.batch import take_names
from ..columns.conventions import IGNORED_LABEL, PadValues
from ..columns.errors import bad_value
from ..columns.layout import ExtraSize, Layout
from ..columns.ragged import Rows
from ..columns.reading import check_aligned, read_flat, read_integers
from ..columns.table import Table
from ..columns.values import Column, to_integers
from .bare_rows import pad_bare_rows, pad_by_patched_helper, pad_ids
from .calls import Batched, check_for_packed_rows
from .dtypes import for_backend
from .grid import Grid
from .seeded import Drawing
from .tokenizer_padding import pad_with, rectangular

# Like `offset_mapping`, they guide the masking, and are no inputs of a model.
WORD_GUIDES = ("word_ids", "chinese_ref")


def read_guide(name: str, rows: Column, id_lengths: list[int]) -> Array:
    """One entry for each token."""
    if name != "chinese_ref":
        values, lengths = read_flat(name, rows)
        check_aligned(name, lengths, id_lengths)
        if name == "offset_mapping" and values.shape[1:] != (2,):
            if values.size:
                raise bad_value(name, 0, rows[0], "holds no pairs", "Give each token its start and end.")
            return values.reshape(0, 2)
        return values
    # The positions of the tokens that go on with a word. Truncation leaves some behind the end of their row.
    positions, counts = read_integers(name, rows)
    tokens, listed = Rows(id_lengths), Rows(counts)
    within = (positions >= 0) & (positions < listed.spread(tokens.lengths))
    flags = np.zeros(tokens.total, bool)
    flags[(positions + listed.spread(tokens.starts))[within]] = True
    return flags


def take_guides(table: Table, wanted: tuple[str, ...], offsets_decide: bool) -> dict[str, Any]:
    guides = {}
    for name in wanted:
        if name in WORD_GUIDES and "offset_mapping" in guides and offsets_decide:
            table.discard(name)
        elif (name == "chinese_ref" and (rows := table.take_optional(name, [])) is not None) or (
            rows := table.take(name)
        ) is not None:
            guides[name] = rows
    return guides


def _placed_guides(guides: Mapping[str, Any], layout: Layout) -> dict[str, Array]:
    return {name: layout.place(read_guide(name, rows, layout.lengths), 0) for name, rows in guides.items()}


def checked_grid(ids: Any, guides: Mapping[str, Any], **known: Any) -> Grid:
    ids = to_numpy(ids)
    if ids.ndim != 2:
        raise bad_value("input_ids", 0, ids.shape[1:], "is its shape", "Give each row one flat sequence of ids.")
    return Grid(ids if ids.dtype.kind == "i" else to_integers("input_ids", ids), **guides, **known)


def padded_batch(
    drawing: Drawing[Any], table: Table, backend: Backend, guides: tuple[str, ...]
) -> tuple[Batched, Grid]:
    """All columns padded. The `guides` go into the grid instead."""
    names = take_names(table, drawing.id_column)
    taken = take_guides(table, guides, not drawing.by_example) if guides else {}
    multiple = drawing.settings.pad_to_multiple_of
    if (
        table.bare
        and (ids := pad_by_patched_helper(drawing.tokenizer, table["input_ids"], multiple, backend)) is not None
    ):
        return {"input_ids": ids}, checked_grid(ids, {})
    if table.bare:
        ids, layout = pad_bare_rows(
            drawing.tokenizer, table["input_ids"], multiple, backend, drawing.settings.pad_values
        )
        batch: Batched = {"input_ids": ids}
    else:
        batch, known = pad_with(drawing.collator, table, backend, ExtraSize(columns=1), pad_to_multiple_of=multiple)
        layout = rectangular(known, table)
    attention = to_numpy(batch["attention_mask"]) if "attention_mask" in batch else None
    placed = _placed_guides(taken, layout) if taken else {}
    return batch, checked_grid(batch["input_ids"], placed, filled=layout.filled, attention=attention, names=names)


def ids_grid(
    drawing: Drawing[Any],
    table: Table,
    backend: Backend,
    multiple: int | None,
    guides: tuple[str, ...] = (),
    columns: int = 2,
) -> tuple[Grid, Layout]:
    """For the collators that return nothing of the other columns. `columns` is how many they make."""
    check_for_packed_rows(drawing.collator, table)
    names, taken = take_names(table, drawing.id_column), take_guides(table, guides, not drawing.by_example)
    ids, layout = pad_ids(drawing.tokenizer, table.require("input_ids"), multiple, columns)
    attention = None
    if drawing.by_example and (rows := table.take("attention_mask")) is not None:
        attention = layout.place(read_guide("attention_mask", rows, layout.lengths), 0)
    ids = for_backend("input_ids", ids, backend)
    return checked_grid(
        ids, _placed_guides(taken, layout), filled=layout.filled, attention=attention, names=names
    ), layout


def refill_labels(batch: Batched, grid: Grid, pad_values: PadValues | None) -> None:
    """The labels were made from padded ids, so their padding is set afterwards where `pad_values` bears on it."""
    if pad_values and grid.filled is not None and {"input_ids", "labels"} & pad_values.keys():
        batch["labels"] = np.where(grid.filled, to_numpy(batch["labels"]), pad_values.get("labels", IGNORED_LABEL))
