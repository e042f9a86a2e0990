"""The labels of `mlm=False`. They are upstream's, but a real EOS is scored, and a prompt that is masked stays so."""

import numpy as np

from ...backends import Array
from ...errors import warn_once
from ...rows.conventions import IGNORED_LABEL
from ...rows.labels import are_own_ids
from ...rows.ragged import Ragged, Rows
from ...rows.reading import read_flat
from ...rows.table import Table
from ...rows.values import ListColumn
from ...tokenizer_protocol import Tokenizer
from .grid import Grid

_REPLACED = (
    "mlm=False replaces the labels in your rows with the ids, since they are neither those ids nor -100. "
    "DataCollatorForCausalLM keeps any labels."
)


def keep_own_labels(collator: object, table: Table) -> bool:
    """Leave `labels` in the table if they take a token out of the loss. A row with other labels gets its ids."""
    table.refuse_partial(["labels"])
    supplied = table.take("labels")
    if supplied is None:
        return False
    values, sizes = read_flat("input_ids", table["input_ids"])
    if values.ndim > 1:  # The padding names this fault.
        return False
    ids = Ragged(values, Rows(sizes))
    if set(map(type, table["input_ids"])) == {list}:
        table["input_ids"] = ListColumn([values], sizes)  # So that they are read only once.
    try:
        labels, lengths = read_flat("labels", supplied)
    except ValueError:  # Upstream replaces class labels and the like too.
        labels, lengths = ids.values[:0], [0] * len(ids)
    if lengths != ids.rows.sizes or labels.shape != ids.values.shape:
        warn_once(collator, _REPLACED)
        fits = (ids.lengths == lengths) & (labels.ndim == 1)
        if not fits.any():
            return False
        labels, given = ids.values.astype(np.int64), labels
        labels[ids.spread(fits)] = given[Rows(lengths).spread(fits)]
    if (labels == values).all():
        return False
    ignored = labels == IGNORED_LABEL
    if not (are_kept := are_own_ids(ids.like(labels), values)).all():
        warn_once(collator, _REPLACED)
        ignored &= ids.spread(are_kept)
    table["labels"] = ListColumn([ignored * IGNORED_LABEL], sizes)
    return True


def causal_labels(tokenizer: Tokenizer, grid: Grid, has_mask: bool) -> Array:
    """`has_mask` says whether the rows came with an attention mask."""
    pad_id = tokenizer.pad_token_id
    ignored = np.zeros(grid.ids.shape, bool) if pad_id is None else grid.ids == pad_id
    left_out = None if grid.labels is None else grid.labels == IGNORED_LABEL
    if pad_id is not None and pad_id == getattr(tokenizer, "eos_token_id", None):
        present = grid.present()
        if has_mask and (grid.attention is None or grid.attention.shape == grid.ids.shape):
            ignored &= ~present
        else:
            present = present if left_out is None else present & ~(ignored & left_out)
            rows = Rows(present.sum(1) if grid.packed_lengths is None else Rows(grid.packed_lengths).sum(present[0]))
            ignored[present] = _may_be_padding(ignored[present], rows)
    return np.where(ignored if left_out is None else ignored | left_out, grid.ids.dtype.type(IGNORED_LABEL), grid.ids)


def _may_be_padding(is_eos: Array, rows: Rows) -> Array:
    """Which EOS tokens of rows without an attention mask may be stored padding. One between other tokens never is.

    Rows that were stored with padding have one length. It shows as two EOS at an end of one of them, or as an EOS at
    the end of only some. An EOS at the start of a row is no target in any case.
    """
    cells = is_eos.nonzero()[0]
    first, last = cells.searchsorted(rows.starts), cells.searchsorted(rows.ends)  # Each row's range in `cells`.
    row, order = np.arange(len(rows)).repeat(last - first), np.arange(len(cells))
    texts_before = cells - order  # It stays the same within a run of EOS.
    leads, trails = texts_before == (rows.starts - first)[row], texts_before == (rows.ends - last)[row]
    at_start, at_end = (np.bincount(row[marked], minlength=len(rows)) for marked in (leads, trails))
    is_padded = np.bincount(rows.lengths, (at_start > 1) | (at_end != 1))[rows.lengths] > 0
    is_eos[cells] = leads | (trails & is_padded[row])
    return is_eos
