"""The first three steps from rows to a batch: read, transform and truncate. `Collator._collate` calls all five."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..backends import Array, Backend
from ..errors import check_count
from ..guesses import is_stock
from ..layout.media import has_media
from ..randomness.named import Random
from ..rows.image_files import IMAGES, holds_files
from ..rows.processors import tokenizer_of
from ..rows.ragged import Ragged, Rows
from ..rows.table import Features, Table, read_table
from ..tokenizer_protocol import Tokenizer
from .batch import Batch
from .placing import PlacingSteps
from .returned import Columns, refuse_left_behind, sort_columns
from .targets import check_cut_leaves_targets, check_masks_leave_targets

if TYPE_CHECKING:
    from collatekit import Collator


def length_limits(options: "Collator") -> tuple[int | None, int | None]:
    """The most tokens that an example keeps, and the width that was asked for."""
    limit = None if options.max_length is None else check_count("max_length", options.max_length)
    padding: object = options.padding
    if padding is True or padding == "longest":
        return limit, None
    if padding != "max_length":
        raise ValueError(f'padding={padding!r} is unknown. Use True or "max_length". For none, pass padding_free=True.')
    if limit is None:
        raise ValueError('padding="max_length" needs a length to pad to. Pass max_length too.')
    if options.padding_free:
        raise ValueError(
            'padding_free=True cannot be used with padding="max_length". For one shape, use PackedDataset.'
        )
    return limit, limit


class Steps(PlacingSteps):
    """One call of a collator. The steps are no methods of the collator, whose names belong to its subclasses."""

    options: "Collator"
    random: Random | None = None
    image_ids: Sequence[int] = ()  # the tokens that stand for images, if a processor has shown them

    def __init__(self, collator: "Collator", backend: Backend) -> None:
        self.owner = self.options = collator
        self.backend, self.predicts_next, self.main = backend, collator.predicts_next, collator.main_column
        self.tokenizer, self.concat_columns = collator.tokenizer, collator.concat_columns
        self.pad_values = collator.pad_values or {}
        self.fillers = {**collator.fillers, **self.pad_values}
        self.limit, self.width = length_limits(collator)

    # 1. Read.

    def read(self, features: Features) -> Batch:
        """The rows as checked columns, with one entry for each example and no padding."""
        table = read_table(features, self.main, self.concat_columns, self.pad_values)
        if table.late:  # A key that row 0 lacks is an error once it is used, like one that any other row lacks.
            table.gaps, table.late = [*table.gaps, *table.late], ()
        self.batch = self.batch_of(table)
        has_files = IMAGES in table and not table.media and any(map(holds_files, table[IMAGES]))
        if has_files and is_stock(self.options.transform):
            raise ValueError(
                f"The rows have {IMAGES!r}, which would not reach the model. Give the collator the model's processor "
                "in place of its tokenizer."
            )
        return self.batch

    def batch_of(self, table: Table) -> Batch:
        batch = Batch(table, self.options, self.main, self.options.own_width)
        batch.drop_padding()
        return batch

    # 2. Transform.

    def transform(self, batch: Batch) -> Columns:
        self.random = Random(batch.main_ids, (self.options, batch.names, self.backend))
        columns = sort_columns(self.options, batch, self.options.transform(batch, self.random))
        if "labels" in columns.aligned:
            check_masks_leave_targets(self.options, batch, columns.aligned["labels"])
        return columns

    def undo_draws(self) -> None:
        if self.random is not None and self.random._rewind is not None:
            self.random._rewind()

    # 3. Truncate.

    def truncate(self, columns: Columns) -> Columns:
        if (limit := self.limit) is None:
            return columns
        batch, cut = self.batch, cutter(columns.ids.rows, limit, truncates_left(tokenizer_of(self.tokenizer)))
        kept = {name: cut(column) for name, column in columns.aligned.items()}
        if kept["input_ids"] is not columns.ids:
            if batch.main == "input_ids":
                refuse_left_behind(batch, [*columns.per_example, *columns.passed_back], "max_length cuts the tokens")
            check_cut_leaves_targets(self.options, batch, columns.aligned, kept, cut)
            if batch.table.media or self.image_ids:
                self._refuse_cut_placeholders(columns.ids, kept["input_ids"])
        own = {name: cutter(column.rows, limit, False)(column) for name, column in columns.own_width.items()}
        return columns._replace(aligned=kept, own_width=own)

    def _refuse_cut_placeholders(self, whole: Ragged, cut: Ragged) -> None:
        """A model needs a placeholder for each feature of an image. If their ids are unknown, any token may be one."""
        named = (getattr(self.options.tokenizer, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        ignored = getattr(self.options, "ignore_token_ids", None)
        guessed = [*(index for index in named if index is not None), *(() if ignored is None else ignored)]
        if known := self.image_ids or guessed:
            lost = count_tokens(whole, known) != count_tokens(cut, known)
        else:
            with_media = [any(map(has_media, values)) for values in zip(*self.batch.table.media.values(), strict=True)]
            lost = (whole.lengths != cut.lengths) & np.resize(with_media, len(whole))
        if lost.any():
            advice = "" if known else " To have only the placeholders protected, name them in ignore_token_ids."
            raise ValueError(
                f"Row {self.batch.row_of(lost)} has {whole.lengths[lost.argmax()]} tokens, and cutting it to "
                f"{self.limit} {'would' if known else 'may'} cut an image's placeholders. Raise max_length, or filter "
                f"such rows out.{advice}"
            )


def count_tokens(ids: Ragged, wanted: Sequence[int]) -> Array:
    return ids.rows.sum(np.isin(ids.values, wanted))


def truncates_left(tokenizer: Tokenizer) -> bool:
    return getattr(tokenizer, "truncation_side", "right") == "left"


def cutter(rows: Rows, limit: int, left: bool) -> Callable[[Ragged], Ragged]:
    """A function that cuts any column with these rows."""
    if max(rows.sizes) <= limit:
        return lambda column: column
    kept = Rows(np.minimum(rows.lengths, limit))
    indices = kept.indices(rows.ends - kept.lengths if left else rows.starts)
    return lambda column: Ragged(column.values[indices], kept)
