"""Masking without padding between the examples: `padding_free=True`, and rows that come packed."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from ...backends import Backend, Tensor, to_numpy
from ...collators.batch import Batch
from ...collators.model_option import PackingCollator
from ...collators.placing import Arrays, PlacingSteps
from ...collators.returned import Columns
from ...errors import nothing_to_pack
from ...layout.padded import Layout
from ...layout.unpacking import find_packing
from ...rows.reading import read_flat
from ...rows.table import Table
from ...rows.values import row_lengths
from ..calls import Batched
from ..padding.columns import convert_stored
from ..subclassing.options import set_option, settings_of
from .by_settings import Masking
from .grid import Grid
from .reading import read_guide, take_guides

if TYPE_CHECKING:
    from collatekit import DataCollatorForLanguageModeling


def masking_as_packing(collator: "DataCollatorForLanguageModeling") -> PackingCollator:
    return PackingCollator(settings_of(collator), not collator.mlm, functools.partial(set_option, collator))


def comes_packed(table: Table, settings: "DataCollatorForLanguageModeling") -> bool:
    """Without masking, upstream's programs pack by positions themselves, so only `seq_lengths` count there."""
    if table.mentions("seq_lengths"):
        return table.copy().take_optional("seq_lengths", None) is not None
    is_expected = settings.attention not in (None, "refused")
    return (settings.mlm or is_expected) and find_packing(table, is_expected) is not None


class PackedBatch(PlacingSteps):
    """The examples as one flat row for the masking, which the core then lays out."""

    def __init__(self, masking: Masking, table: Table, guides: tuple[str, ...], backend: Backend) -> None:
        self.owner, self.options = masking.collator, masking.settings
        self.tokenizer, self.backend = masking.tokenizer, backend
        self.predicts_next, self.fillers = not masking.settings.mlm, dict(masking.settings.pad_values or {})
        taken = take_guides(table, guides, not masking.by_example)
        lengths = row_lengths(table["input_ids"]) or read_flat("input_ids", table["input_ids"])[1]
        for name, rows in taken.items():
            table[name] = np.split(read_guide(name, rows, lengths), np.cumsum(lengths)[:-1])
        self.batch = batch = Batch(table, self.options)
        table.require_all(masking.collator)
        batch.drop_padding()
        ids = batch["input_ids"]
        if not len(ids.values):
            raise nothing_to_pack("input_ids")
        flat = {name: batch[name].values[None] for name in taken}
        self.special = (
            batch.aligned("special_tokens_mask").values[None].copy() if "special_tokens_mask" in batch else None
        )
        for name in (*taken, "special_tokens_mask"):
            table.discard(name)
        self.grid = Grid(ids.values[None].copy(), packed_lengths=ids.lengths.tolist(), names=batch.names, **flat)

    def finished(self, inputs: Tensor, labels: Tensor) -> Batched:
        batch, ids = self.batch, self.batch.main_ids
        aligned = {name: batch.aligned(name) for name in batch if batch.goes_with_ids(name)}
        for name, values in (("input_ids", inputs), ("labels", labels)):
            aligned[name] = ids.like(to_numpy(values)[0].astype(np.int64, copy=False))
        others = {name: rows for name, rows in batch.table.items() if name not in aligned}
        return self.emit(*self.lay_out(Columns(aligned, {}, {}, passed_back=others)))

    def converted(self, arrays: Arrays, columns: Columns, layout: Layout) -> Arrays:
        return convert_stored(self, arrays, columns.passed_back, layout)
