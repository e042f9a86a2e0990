"""The labels of `mlm=False`. They are upstream's, but a real EOS is scored, and a prompt that is masked stays so."""

import itertools

import numpy as np

from ...backends import Array
from ...errors import warn_once
from ...rows.conventions import IGNORED_LABEL
from ...rows.labels import are_own_ids
from ...rows.ragged import Ragged, Rows
from ...rows.reading import read_flat
from ...rows.table import Table, all_none
from ...rows.values import Column
from ..calls import Batched
from ..refusals import take_labels_of_all_rows
from .by_settings import Masking
from .grid import Grid
from .reading import PackedBatch, PaddedBatch, read_batch

_REPLACED = (
    "mlm=False replaces the labels in your rows with the ids, since they are neither those ids nor -100. "
    "DataCollatorForCausalLM keeps any labels."
)
_TEXT, _EOS = b"\0", b"\1"  # A row of booleans as bytes, which are quick to look at from both ends.
_ONE_EOS, _TWO_EOS = _TEXT + _EOS, _EOS + _EOS


def causal_batch(masking: Masking, table: Table) -> Batched:
    has_mask, supplied = not all_none(table.get("attention_mask", [None])), take_labels_of_all_rows(table)
    batch = read_batch(masking, table, {})
    grid, pad_id = batch.grid, masking.tokenizer.pad_token_id
    unscored = None if supplied is None else _unscored(masking.collator, supplied, table, batch)
    ignored = np.zeros(grid.ids.shape, bool) if pad_id is None else grid.ids == pad_id
    if pad_id is not None and pad_id == getattr(masking.tokenizer, "eos_token_id", None):
        present = grid.present()
        if has_mask and (grid.attention is None or grid.attention.shape == grid.ids.shape):
            ignored &= ~present
        else:
            _score_real_eos(ignored, present if unscored is None else present & ~(ignored & unscored), grid)
    labels = grid.ids.copy()
    np.copyto(labels, labels.dtype.type(IGNORED_LABEL), where=ignored if unscored is None else ignored | unscored)
    return batch.finished(None, labels)


def _unscored(collator: object, supplied: Column, table: Table, batch: PaddedBatch | PackedBatch) -> Array | None:
    """The cells that the rows' labels take out of the loss. A row whose labels are not its own ids gets its ids."""
    values, sizes = batch.stored or read_flat("input_ids", table["input_ids"])
    try:
        labels, lengths = read_flat("labels", supplied)
    except ValueError:  # Upstream replaces class labels and the like too.
        labels, lengths = values[:0], [0] * len(sizes)
    if lengths != sizes or labels.shape != values.shape:
        warn_once(collator, _REPLACED)
        fits = np.equal(sizes, lengths) & (labels.ndim == 1)
        if not fits.any():
            return None
        labels, given = values.astype(np.int64), labels
        labels[fits.repeat(sizes)] = given[fits.repeat(lengths)]
    changed, ignored = labels != values, labels == IGNORED_LABEL
    if not np.count_nonzero(changed):
        return None
    if np.count_nonzero(changed & ~ignored):
        warn_once(collator, _REPLACED)
        ignored &= are_own_ids(Ragged(labels, sizes), values).repeat(sizes)
    return batch.in_grid("labels", ignored, sizes)


def _score_real_eos(ignored: Array, present: Array, grid: Grid) -> None:
    """Of the `ignored` EOS in rows without an attention mask, keep only those that may be stored padding.

    Rows that were stored with padding have one length. It shows as two EOS at an end of one of them, or as an EOS at
    the end of only some. An EOS between other tokens is never padding, and one at the start of a row is never a target.
    """
    marks, rows = _marked_rows(ignored, present, grid)
    padded = {stop - start for start, stop in rows if marks[stop - 2 : stop] != _ONE_EOS}
    with_padding = [start for start, stop in rows if marks[start] or (stop - start in padded and marks[stop - 1])]
    if with_padding:
        padded |= {stop - start for start, stop in rows if marks.startswith(_TWO_EOS, start)}
        ends = (_eos_at_ends(marks[start:stop], stop - start in padded) for start, stop in rows)
        ignored[present] = np.frombuffer(b"".join(ends), bool)
    else:
        ignored &= ~present


def _marked_rows(is_eos: Array, present: Array, grid: Grid) -> tuple[bytes, list[tuple[int, int]]]:
    """Which tokens are EOS, and where in that each row with tokens starts and stops."""
    layout = grid.layout
    if layout is not None and (present is layout.filled or np.count_nonzero(present) == sum(layout.lengths)):
        # No row has a gap to close, so the tokens can stay where they lie.
        width, rows = layout.width, enumerate(layout.lengths)
        if layout.left:
            return is_eos.tobytes(), [(row * width + width - size, row * width + width) for row, size in rows if size]
        return is_eos.tobytes(), [(row * width, row * width + size) for row, size in rows if size]
    lengths = present.sum(1) if grid.packed_lengths is None else Rows(grid.packed_lengths).sum(present[0])
    edges = itertools.accumulate(filter(None, lengths.tolist()), initial=0)
    return is_eos[present].tobytes(), list(itertools.pairwise(edges))


def _eos_at_ends(row: bytes, is_padded: bool) -> bytes:
    rest = row.lstrip(_EOS)
    text = rest.rstrip(_EOS) if is_padded else rest
    return (_TEXT * len(text)).ljust(len(rest), _EOS).rjust(len(row), _EOS)
