"""Cutting examples to `max_length`, and saying so where that does harm."""

from typing import TYPE_CHECKING

import numpy as np

from ..errors import has_warned, warn_once
from ..layout.media import has_media
from ..rows.conventions import IGNORED_LABEL
from ..rows.ragged import Ragged, Rows
from ..tokenizer_protocol import Tokenizer
from .batch import Batch
from .returned import FIND_ALL, Columns, refuse_left_behind

if TYPE_CHECKING:
    from collatekit import Collator


def truncates_left(tokenizer: Tokenizer) -> bool:
    return getattr(tokenizer, "truncation_side", "right") == "left"


def truncated(columns: dict[str, Ragged], limit: int, left: bool) -> dict[str, Ragged]:
    """Columns that line up, cut together."""
    rows = next(iter(columns.values())).rows
    if max(rows.sizes) <= limit:
        return columns
    kept = Rows(np.minimum(rows.lengths, limit))
    indices = kept.indices(rows.ends - kept.lengths if left else rows.starts)
    return {name: Ragged(column.values[indices], kept) for name, column in columns.items()}


def truncate_columns(options: "Collator", batch: Batch, columns: Columns, limit: int, owner: object) -> Columns:
    whole, cut = columns.aligned, truncated(columns.aligned, limit, truncates_left(options.tokenizer))
    if cut is not whole:
        if batch.main == "input_ids":
            refuse_left_behind(batch, [*columns.per_example, *columns.passed_back], "max_length cuts the tokens")
        # Random masking can leave a row without targets by chance, so only next-token objectives warn.
        if options.predicts_next is not False:
            _warn_of_lost_targets(owner, batch, whole, cut)
        if batch.table.media:
            _check_placeholders(options, batch, whole["input_ids"], cut["input_ids"])
    own = {name: truncated({name: column}, limit, False)[name] for name, column in columns.own_width.items()}
    return columns._replace(aligned=cut, own_width=own)


def _warn_of_lost_targets(owner: object, batch: Batch, whole: dict[str, Ragged], cut: dict[str, Ragged]) -> None:
    name, ignored = ("labels", IGNORED_LABEL) if "labels" in whole else ("completion_mask", 0)
    if name in whole and whole[name].values.ndim == 1 and not has_warned(owner, "truncation"):
        before, after = (columns[name].rows.sum(columns[name].values != ignored) for columns in (whole, cut))
        if (lost := (before > 0) & (after == 0)).any():
            message = (
                f"Row {batch.row_of(lost)} has no target left after it is cut to max_length, probably because its "
                f'prompt is that long. Raise max_length, or set tokenizer.truncation_side = "left". {FIND_ALL}'
            )
            warn_once(owner, message, "truncation")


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
