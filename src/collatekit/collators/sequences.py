"""Several texts in a row, such as a query with its positives and negatives."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..backends import Array, Backend
from ..columns.batch import Batch, read_value, take_names
from ..columns.container import deliver, new_batch
from ..columns.errors import bad_value
from ..columns.media import joined_media
from ..columns.reading import check_aligned, read_flat
from ..columns.table import Features, Table, all_none, read_table
from ..columns.values import Column, ListColumn, depth, is_sequence
from .arrangement import Arrangement
from .base import Collator, converted
from .returned import stacked

if TYPE_CHECKING:
    from collatekit import BatchEncoding


@dataclass
class DataCollatorForSequences(Collator):
    """Pads each of `columns` to its own width, with a mask of its own: `query_attention_mask` for `query_input_ids`,
    `query_ids` or `query`.

    A column with several sequences a row gives (rows, most sequences, width), with a mask of 0 for those it lacks.
    """

    columns: Sequence[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.columns, str) or len({*map(mask_name, self.columns)}) < max(len(self.columns), 1):
            raise ValueError(f"columns={self.columns!r} is no list of different texts. Pass one such as ['query_ids'].")

    def _collate(self, features: Features, backend: Backend) -> "BatchEncoding[Any]":
        if self.padding_free:
            raise ValueError("Several texts a row cannot go into one flat row. Leave padding_free out.")
        table = read_table(features, self.columns[0], self.concat_columns)
        take_names(table, self.id_column)
        columns: dict[str, Any] = {}
        for name in self.columns:
            columns |= self._padded(name, table.require(name), table.take(mask_name(name)), backend)
        table.require_all(self)
        for name, rows in table.items():
            if name not in columns and not all_none(rows):
                columns[name] = stacked(name, read_value(name, rows), self.pad_values or {}, None)
        batch = deliver(
            new_batch({name: converted(name, value, backend) for name, value in columns.items()}), backend, table
        )
        batch.update(joined_media(table.media, backend))
        return batch

    def _padded(self, name: str, rows: Column, masks: Column | None, backend: Backend) -> dict[str, Array]:
        shape = [len(rows)]
        if type(rows) is not ListColumn and any(depth(row) > 1 for row in rows):
            shape.append(max(len(row) for row in rows if is_sequence(row)))
            rows, masks = (
                _evened_out(name, rows, shape[1]),
                None if masks is None else _evened_out(name, masks, shape[1]),
            )
        try:
            batch = Batch(Table({name: rows}), name, None)
            ids = batch[name]
            if masks is not None:
                present, lengths = read_flat(mask_name(name), masks)
                check_aligned(mask_name(name), lengths, ids.lengths.tolist())
                ids = ids.keep(present)
        except ValueError as error:
            raise (
                ValueError(f"{error} Its rows count {shape[1]} sequences for each of yours.") if shape[1:] else error
            ) from None
        names = {"input_ids": name, "attention_mask": mask_name(name)}
        fillers = {
            usual: self.pad_values[own] for usual, own in names.items() if self.pad_values and own in self.pad_values
        }
        arrays = Arrangement(self, batch, {"input_ids": ids}, backend, pad_values=fillers).columns
        return {own: arrays[usual].reshape(*shape, arrays[usual].shape[1]) for usual, own in names.items()}


def mask_name(column: str) -> str:
    stem = re.sub("(^|_)(input_)?ids$", "", column)
    return f"{stem}_attention_mask".removeprefix("_")


def _evened_out(name: str, rows: Column, most: int) -> list[object]:
    """All sequences, with empty ones where a row has fewer than the others."""
    sequences: list[object] = []
    for index, row in enumerate(rows):
        if not is_sequence(row) or (len(row) and depth(row) < 2):
            raise bad_value(
                name, index, row, "is no list of sequences, as other rows have", "Put it in a list, or give []."
            )
        sequences += [*row, *[[]] * (most - len(row))]
    return sequences
