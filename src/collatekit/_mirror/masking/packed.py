"""Masking without padding between the examples: `padding_free=True`, and rows that come packed."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ...backends import NUMPY, Backend, Tensor, to_numpy
from ...collators.base import Collator
from ...collators.batch import Batch
from ...collators.choice import Request, choose_form
from ...collators.returned import Columns, goes_with_ids, sort_columns
from ...collators.steps import Steps, expects_packed
from ...errors import nothing_to_pack
from ...layout.padded import Layout
from ...rows.conventions import holds_ids
from ...rows.reading import read_flat
from ...rows.stacking import fitted
from ...rows.table import Table
from ...rows.values import row_lengths
from ..calls import Batched
from ..padding.unpadded_columns import per_example_columns
from ..subclassing.options import set_option, settings_of
from .by_settings import Masking
from .grid import Grid
from .reading import read_guide, take_guides

if TYPE_CHECKING:
    from collatekit import DataCollatorForLanguageModeling


class _Masked(Collator):
    predicts_next = False


class _Unmasked(Collator):
    predicts_next = True


class _MaskingSteps(Steps):
    """The core's steps after the masking, with the dtypes of the padded batches."""

    def converted(self, arrays: dict[str, Any], columns: Columns, layout: Layout) -> dict[str, Any]:
        for name, value in arrays.items():
            if isinstance(value, np.ndarray):
                arrays[name] = fitted(
                    name, value.astype(np.int64, copy=False) if holds_ids(name) else value, self.backend
                )
        return arrays | per_example_columns(columns.passed_back, self.backend)


def ask_model(collator: "DataCollatorForLanguageModeling", model: object) -> None:
    settings = settings_of(collator)
    request = Request.of(settings, predicts_next=not settings.mlm)
    form = choose_form(model, request, settings.padding_free)
    set_option(collator, "attention", form)
    if (start := request.start or form.facts.start or 0) != settings.position_ids_start:
        set_option(collator, "position_ids_start", start)


def comes_packed(table: Table, settings: "DataCollatorForLanguageModeling") -> bool:
    """Without masking, upstream's programs pack by positions themselves, so only `seq_lengths` count there."""
    if "seq_lengths" in (*table, *table.gaps, *table.late):
        return table.copy().take_optional("seq_lengths", None) is not None
    if "position_ids" not in table or not (settings.mlm or expects_packed(settings.attention)):
        return False
    try:
        return Batch(table.copy(), "input_ids", None, (), expects_packed(settings.attention)).packing is not None
    except ValueError:  # the padded route names what is wrong, if upstream would not take it either
        return False


class PackedBatch:
    """The examples as one flat row for the masking, which the core then lays out."""

    def __init__(self, masking: Masking, table: Table, guides: tuple[str, ...]) -> None:
        settings = masking.settings
        self._core = (_Masked if settings.mlm else _Unmasked)(
            masking.tokenizer,
            pad_to_multiple_of=settings.pad_to_multiple_of,
            padding_free=settings.padding_free,
            pad_values=settings.pad_values,
            attention=settings.attention,
            rng=settings.rng,
            seed=settings.seed,
            id_column=masking.id_column,
            position_ids_start=settings.position_ids_start,
            return_seq_idx=settings.return_seq_idx,
        )
        taken = take_guides(table, guides, not masking.by_example)
        lengths = row_lengths(table["input_ids"]) or read_flat("input_ids", table["input_ids"])[1]
        for name, rows in taken.items():
            table[name] = np.split(read_guide(name, rows, lengths), np.cumsum(lengths)[:-1])
        self._steps = _MaskingSteps(self._core, NUMPY)
        self._steps.owner = masking.collator
        self._batch = batch = self._steps.read_batch(table)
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

    def finished(self, inputs: Tensor, labels: Tensor, backend: Backend) -> Batched:
        batch, ids = self._batch, self._batch["input_ids"]
        returned = {name: batch[name] for name in batch if goes_with_ids(self._core, batch, name)}
        returned |= {"input_ids": ids.like(to_numpy(inputs)[0]), "labels": ids.like(to_numpy(labels)[0])}
        others = {name: rows for name, rows in batch.table.items() if name not in returned}
        steps, steps.backend = self._steps, backend
        columns = sort_columns(self._core, batch, returned, steps.owner)._replace(passed_back=others)
        return steps.emit(*steps.lay_out(steps.truncate(columns)))
