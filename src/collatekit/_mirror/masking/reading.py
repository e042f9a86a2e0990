"""From rows to the grid that the language-modeling collators mask, padded or packed, and from there to a batch.

Guides are the columns that tell the masking where words are, and that no model takes: `offset_mapping`, `word_ids`
and `chinese_ref`.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from ...backends import Array, Tensor, to_numpy
from ...collators.batch import Batch, take_names
from ...collators.placing import Arrays, PlacingSteps
from ...collators.returned import Columns
from ...errors import bad_value, nothing_to_pack
from ...layout.forms import left_padding_inputs
from ...layout.padded import ExtraSize, Layout
from ...layout.unpacking import find_packing
from ...rows.conventions import IGNORED_LABEL
from ...rows.ragged import Rows
from ...rows.reading import check_aligned, read_flat, read_integers
from ...rows.table import Table, deliver
from ...rows.values import Column, to_integers
from ..calls import Batched, on_device_of_rows
from ..padding.bare_rows import pad_bare_rows, pad_by_patched_helper
from ..padding.columns import convert_stored
from ..padding.routes import pad_with, pads_on_left, required_layout
from ..refusals import refuse_packed_rows
from .by_settings import OFFSETS, Masking
from .grid import Grid
from .seeded import Drawing, SeededCollator

Guides = Mapping[str, Column]
WORD_GUIDES = ("word_ids", "chinese_ref")
_LABELS = ExtraSize(columns=1)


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


def take_guides(table: Table, names: Iterable[str]) -> Guides:
    """Remove these columns, and return those that the rows have. Any row may lack `chinese_ref`."""
    taken = {name: table.take_optional(name, []) if name == "chinese_ref" else table.take(name) for name in names}
    return {name: rows for name, rows in taken.items() if rows is not None}


def take_word_guides(masking: Masking, table: Table, for_override: bool) -> Guides:
    """The guides that the masking collator or an override will use. With `rng="stream"`, offsets replace the others."""
    words, by_example = masking.collator.whole_word_mask, masking.by_example
    uses_offsets = OFFSETS in table and (for_override or (words and not by_example))
    offsets = take_guides(table, [OFFSETS]) if uses_offsets else {}
    if words and (by_example or not offsets):
        return {**offsets, **take_guides(table, WORD_GUIDES)}
    for name in WORD_GUIDES if words else ():
        table.discard(name)
    return offsets


def _padded_grid(
    ids: Tensor, layout: Layout | None, attention: Array | None, names: list[int | str] | None, guides: Guides
) -> Grid:
    ids = to_numpy(ids)
    if ids.ndim != 2:
        fix = "Give each row one flat sequence of ids."
        raise bad_value("input_ids", 0, ids.shape[1:], "is its shape, but it needs one axis", fix)
    placed = {name: layout.place(read_guide(name, rows, layout.lengths), 0) for name, rows in guides.items() if layout}
    return Grid(ids if ids.dtype.kind == "i" else to_integers("input_ids", ids), layout, attention, None, names, placed)


def ids_grid(
    drawing: Drawing[SeededCollator], table: Table, multiple: int | None, guides: Iterable[str] = (), columns: int = 2
) -> tuple[Grid, Layout]:
    """Pad only the ids, for the collators that drop the other columns. `columns` is how many arrays they return."""
    refuse_packed_rows(drawing.collator, table)
    names, taken = take_names(table, drawing.id_column), take_guides(table, guides)
    ids, layout = pad_bare_rows(drawing.tokenizer, table.require("input_ids"), multiple, drawing.backend, None, columns)
    attention = None
    if drawing.by_example and (rows := table.take("attention_mask")) is not None:
        attention = layout.place(read_guide("attention_mask", rows, layout.lengths), 0)
    return _padded_grid(to_integers("input_ids", ids), layout, attention, names, taken), layout


def read_batch(masking: Masking, table: Table, guides: Guides) -> "PaddedBatch | PackedBatch":
    """Without masking, upstream's programs pack by positions themselves, so only `seq_lengths` count there."""
    settings = masking.settings
    table.discard(OFFSETS)
    if table.mentions("seq_lengths"):
        comes_packed = table.copy().take_optional("seq_lengths", None) is not None
    else:
        is_expected = settings.attention not in (None, "refused")
        comes_packed = (settings.mlm or is_expected) and find_packing(table, is_expected) is not None
    return (PackedBatch if settings.padding_free or comes_packed else PaddedBatch)(masking, table, guides)


class PaddedBatch:
    """All columns, padded as upstream pads them. `grid` and `special` are for the masking."""

    def __init__(self, masking: Masking, table: Table, guides: Guides) -> None:
        settings, backend = masking.settings, masking.backend
        self.settings, self.table, self.backend = settings, table, backend
        tokenizer, multiple, rows = masking.tokenizer, settings.pad_to_multiple_of, table["input_ids"]
        names, layout, self.stored = take_names(table, masking.id_column), None, None
        if table.bare:
            if (ids := pad_by_patched_helper(tokenizer, rows, multiple, backend)) is None:
                filler = (settings.pad_values or {}).get("input_ids")
                ids, layout = pad_bare_rows(tokenizer, rows, multiple, backend, filler)
            batch: Batched = {"input_ids": ids}
        else:
            batch, layout, self.stored = pad_with(masking.collator, table, backend, _LABELS, ("pad_to_multiple_of",))
            layout = required_layout(layout, table)
        says_more = self.stored is None or "attention_mask" in table  # A mask that we made only repeats the layout.
        attention = to_numpy(batch["attention_mask"]) if says_more and "attention_mask" in batch else None
        self.batch, self.grid = batch, _padded_grid(batch["input_ids"], layout, attention, names, guides)
        self.special = batch.pop("special_tokens_mask") if "special_tokens_mask" in batch else None

    def in_grid(self, name: str, values: Array, lengths: list[int]) -> Array:
        """A column with one entry for each stored id, in the shape of the grid."""
        layout = required_layout(self.grid.layout, self.table)
        check_aligned(name, lengths, layout.lengths)
        return layout.place(values, 0)

    def finished(self, inputs: Tensor | None, labels: Tensor) -> Batched:
        """Without `inputs`, the ids stay as they are."""
        batch, grid, settings, table = self.batch, self.grid, self.settings, self.table
        if inputs is not None:
            batch["input_ids"] = inputs
        # The labels were made from padded ids, so `pad_values` has not reached them yet.
        if (fillers := settings.pad_values) and grid.layout is not None and {"input_ids", "labels"} & fillers.keys():
            labels = np.where(grid.layout.filled, to_numpy(labels), fillers.get("labels", IGNORED_LABEL))
        batch["labels"] = labels
        if settings.attention is not None and "position_ids" not in batch:
            batch.update(left_padding_inputs(settings.attention, grid.present(), pads_on_left(settings.tokenizer)))
        return deliver(on_device_of_rows(batch, table, self.backend) if table.bare else batch, self.backend, table)


class PackedBatch(PlacingSteps):
    """The same with the examples in one flat row, which the core lays out after the masking."""

    def __init__(self, masking: Masking, table: Table, guides: Guides) -> None:
        self.owner, self.options = masking.collator, masking.settings
        self.tokenizer, self.backend = masking.tokenizer, masking.backend
        self.predicts_next, self.fillers = not masking.settings.mlm, dict(masking.settings.pad_values or {})
        self.batch = batch = Batch(table, self.options)
        table.require_all(masking.collator)
        batch.drop_padding()
        ids = batch.main_ids
        if not len(ids.values):
            raise nothing_to_pack("input_ids")
        self.stored, stored = (batch.stored_ids, batch.stored_lengths), batch.stored_lengths
        flat = {name: self.in_grid(name, read_guide(name, rows, stored), stored) for name, rows in guides.items()}
        self.grid = Grid(ids.values[None].copy(), packed_lengths=ids.rows.sizes, names=batch.names, guides=flat)
        name = "special_tokens_mask"
        self.special = batch.aligned(name).values[None].copy() if name in batch else None
        table.discard(name)

    def in_grid(self, name: str, values: Array, lengths: list[int]) -> Array:
        return (values if self.batch.kept is None else values[self.batch.kept])[None]

    def finished(self, inputs: Tensor | None, labels: Tensor) -> Batched:
        batch, ids = self.batch, self.batch.main_ids
        aligned = {name: batch.aligned(name) for name in batch if batch.goes_with_ids(name)}
        for name, values in (("input_ids", self.grid.ids if inputs is None else inputs), ("labels", labels)):
            aligned[name] = ids.like(to_numpy(values)[0].astype(np.int64, copy=False))
        others = {name: rows for name, rows in batch.table.items() if name not in aligned}
        return self.emit(*self.lay_out(Columns(aligned, {}, {}, passed_back=others)))

    def converted(self, arrays: Arrays, columns: Columns, layout: Layout) -> Arrays:
        return convert_stored(self, arrays, columns.passed_back, layout)
