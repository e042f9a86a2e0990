"""The labels of `mlm=False`. They are upstream's, but a real EOS is scored, and a prompt that is masked stays so."""

import itertools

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
_TEXT, _EOS = b"\0", b"\1"  # A row of booleans as bytes, which are quick to look at from both ends.
_TWO_EOS, _ENDS_WITH_ONE_EOS = 2 * _EOS, (_TEXT + _EOS, _EOS)


def keep_own_labels(collator: object, table: Table) -> bool:
    """Whether the rows' labels take a token out of the loss. The table's `labels` then mark those tokens.

    A row whose labels are not its own ids gets its ids.
    """
    table.refuse_partial(["labels"])
    supplied = table.take("labels")
    if supplied is None:
        return False
    values, sizes = read_flat("input_ids", table["input_ids"])
    if values.ndim > 1:  # The padding names this fault.
        return False
    if set(map(type, table["input_ids"])) == {list}:
        table["input_ids"] = ListColumn([values], sizes)  # So that they are read only once.
    try:
        labels, lengths = read_flat("labels", supplied)
    except ValueError:  # Upstream replaces class labels and the like too.
        labels, lengths = values[:0], [0] * len(sizes)
    if lengths != sizes or labels.shape != values.shape:
        warn_once(collator, _REPLACED)
        fits = np.equal(sizes, lengths) & (labels.ndim == 1)
        if not fits.any():
            return False
        labels, given = values.astype(np.int64), labels
        labels[fits.repeat(sizes)] = given[fits.repeat(lengths)]
    changed, ignored = labels != values, labels == IGNORED_LABEL
    if not np.count_nonzero(changed):
        return False
    if np.count_nonzero(changed & ~ignored):
        warn_once(collator, _REPLACED)
        ignored &= are_own_ids(Ragged(labels, sizes), values).repeat(sizes)
    table["labels"] = ListColumn([ignored], sizes)
    return True


def causal_labels(tokenizer: Tokenizer, grid: Grid, has_mask: bool) -> Array:
    """`has_mask` says whether the rows came with an attention mask."""
    pad_id = tokenizer.pad_token_id
    ignored = np.zeros(grid.ids.shape, bool) if pad_id is None else grid.ids == pad_id
    if pad_id is not None and pad_id == getattr(tokenizer, "eos_token_id", None):
        present = grid.present()
        if has_mask and (grid.attention is None or grid.attention.shape == grid.ids.shape):
            ignored &= ~present
        else:
            _score_real_eos(ignored, present if grid.labels is None else present & ~(ignored & grid.labels), grid)
    labels = grid.ids.copy()
    np.copyto(labels, IGNORED_LABEL, where=ignored if grid.labels is None else ignored | grid.labels)
    return labels


def _score_real_eos(ignored: Array, present: Array, grid: Grid) -> None:
    """Of the `ignored` EOS in rows without an attention mask, keep only those that may be stored padding.

    Rows that were stored with padding have one length. It shows as two EOS at an end of one of them, or as an EOS at
    the end of only some. An EOS between other tokens is never padding, and one at the start of a row is never a target.
    """
    marks = ignored[present].tobytes()
    lengths = present.sum(1, np.int32) if grid.packed_lengths is None else Rows(grid.packed_lengths).sum(present[0])
    edges = list(itertools.accumulate(lengths.tolist(), initial=0))
    rows = [marks[start:end] for start, end in itertools.pairwise(edges)]
    padded = {len(row) for row in rows if row.startswith(_TWO_EOS) or row[-2:] not in _ENDS_WITH_ONE_EOS}
    if any(row.startswith(_EOS) or (len(row) in padded and row.endswith(_EOS)) for row in rows):
        ignored[present] = np.frombuffer(b"".join(_eos_at_ends(row, len(row) in padded) for row in rows), bool)
    else:
        ignored &= ~present


def _eos_at_ends(row: bytes, is_padded: bool) -> bytes:
    rest = row.lstrip(_EOS)
    text = rest.rstrip(_EOS) if is_padded else rest
    return (_TEXT * len(text)).ljust(len(rest), _EOS).rjust(len(row), _EOS)
