"""Cutting examples to `max_length`."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ..layout.media import has_media
from ..rows.processors import tokenizer_of
from ..rows.ragged import Ragged, Rows
from ..tokenizer_protocol import Tokenizer
from .batch import Batch
from .returned import Columns, refuse_left_behind
from .targets import check_cut_leaves_targets

if TYPE_CHECKING:
    from collatekit import Collator


def truncates_left(tokenizer: Tokenizer) -> bool:
    return getattr(tokenizer, "truncation_side", "right") == "left"


def cutter(rows: Rows, limit: int, left: bool) -> Callable[[Ragged], Ragged]:
    """A function that cuts any column with these rows."""
    if max(rows.sizes) <= limit:
        return lambda column: column
    kept = Rows(np.minimum(rows.lengths, limit))
    indices = kept.indices(rows.ends - kept.lengths if left else rows.starts)
    return lambda column: Ragged(column.values[indices], kept)


def truncate_columns(options: "Collator", batch: Batch, columns: Columns, limit: int) -> Columns:
    cut = cutter(columns.ids.rows, limit, truncates_left(tokenizer_of(options.tokenizer)))
    kept = {name: cut(column) for name, column in columns.aligned.items()}
    if kept["input_ids"] is not columns.ids:
        if batch.main == "input_ids":
            refuse_left_behind(batch, [*columns.per_example, *columns.passed_back], "max_length cuts the tokens")
        check_cut_leaves_targets(options, batch, columns.aligned, kept, cut)
        if batch.table.media:
            _check_placeholders(options, batch, columns.ids, kept["input_ids"])
    own = {name: cutter(column.rows, limit, False)(column) for name, column in columns.own_width.items()}
    return columns._replace(aligned=kept, own_width=own)


def _check_placeholders(options: "Collator", batch: Batch, whole: Ragged, cut: Ragged) -> None:
    """A model needs one placeholder for each feature of an image. If their ids are unknown, any token may be one."""
    named = (getattr(options.tokenizer, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    ignored = getattr(options, "ignore_token_ids", None)
    known = [*(() if ignored is None else ignored), *(index for index in named if index is not None)]
    if known:
        lost = whole.rows.sum(np.isin(whole.values, known)) != cut.rows.sum(np.isin(cut.values, known))
    else:
        with_media = [any(map(has_media, values)) for values in zip(*batch.table.media.values(), strict=True)]
        lost = (whole.lengths != cut.lengths) & np.resize(with_media, len(whole))
    if lost.any():
        row = int(lost.argmax())
        raise ValueError(
            f"Row {row} has {whole.lengths[row]} tokens, and cutting it to {options.max_length} "
            f"{'would' if known else 'may'} cut an image's placeholders. Raise max_length, or filter such rows out."
            + " To have only the placeholders protected, name them in ignore_token_ids."
            * (not known)
        )
