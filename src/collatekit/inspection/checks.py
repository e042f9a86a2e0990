"""The faults that show in a block of batches. Each check gives the places of its rows in the block."""

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..backends import Array, to_numpy
from ..collators.base import Collator
from ..columns.conventions import IGNORED_LABEL, LOSS_MASKS
from ..columns.ragged import Ragged
from ..columns.values import depth, is_sequence
from .block import Block, Objective
from .subject import Subject

Found = Iterator[tuple[str, Array]]

_TELLING = 8  # tokens that tell on which side a row was cut


def check(subject: Subject, objective: Objective, block: Block) -> Found:
    yield from _check_ids(subject, objective, block)
    if objective == "seq2seq":
        yield from _check_decoder_labels(subject, block)
    elif objective == "classes":
        yield from _check_classes(subject, block)
    elif objective != "none":
        yield from _check_token_labels(subject, objective, block)


def count_targets(objective: Objective, block: Block) -> int:
    """A causal model scores no first token."""
    labels = block.labels.values if objective in ("tokens", "masked", "causal") else block.own_labels.values
    firsts = labels[block.labels.rows.firsts()] if objective == "causal" else labels[:0]
    return int(np.count_nonzero(labels != IGNORED_LABEL) - np.count_nonzero(firsts != IGNORED_LABEL))


def _any(column: Ragged, marks: Array) -> Array:
    """For each row. Most marks are never set."""
    return column.rows.sum(marks) > 0 if marks.any() else np.zeros(len(column), bool)


def _at(column: Ragged, place: int) -> Array:
    """Each row's token at that place, or -1."""
    rows = column.rows
    present = rows.lengths > place
    tokens = np.full(len(rows), -1, np.int64)
    tokens[present] = column.values[rows.starts[present] + place]
    return tokens


def _among(values: Array, ids: Sequence[int]) -> Array:
    return functools.reduce(operator.or_, (values == index for index in ids), np.zeros(values.shape, bool))


def _outside(labels: Ragged, limit: float) -> Array:
    values = labels.values
    if values.dtype.kind == "f":
        return np.zeros(len(labels), bool)
    return _any(labels, (values >= limit) | ((values < 0) & (values != IGNORED_LABEL)))


def _check_ids(subject: Subject, objective: Objective, block: Block) -> Found:
    ids = block.ids
    too_long = ids.lengths > subject.position_limit
    yield "bad_id", block.owners[too_long | _any(ids, (ids.values < 0) | (ids.values >= subject.id_limit))]
    first, second = _at(ids, 0), _at(ids, 1)
    if objective == "masked":  # what was there before the masking counts
        first, second = (
            np.where(was < 0, now, was) for now, was in ((first, _at(block.labels, 0)), (second, _at(block.labels, 1)))
        )
    yield "doubled_start", block.owners[_among(first, subject.start_ids) & (first == second)]


def _class_limit(subject: Subject) -> float:
    has_classes = subject.runner is not None and "Classification" in subject.runner.name
    return max(getattr(subject.config, "num_labels", math.inf), 2) if has_classes else math.inf


def _check_classes(subject: Subject, block: Block) -> Found:
    labels = block.own_labels
    yield "no_targets", block.own_owners[~_any(labels, labels.values != IGNORED_LABEL)]
    yield "bad_id", block.own_owners[_outside(labels, _class_limit(subject))]


def _check_token_labels(subject: Subject, objective: Objective, block: Block) -> Found:
    ids, labels, owners, rows = block.ids, block.labels, block.owners, block.ids.rows
    scored = labels.values != IGNORED_LABEL
    if objective == "causal":
        scored[rows.firsts()] = False
    empty = (rows.sum(scored) == 0) & block.has_labels
    if objective == "masked":
        empty &= _cannot_be_masked(subject, block, empty)
    elif objective == "causal":
        empty &= ~block.packed | (ids.lengths > 1)  # what is left of a split example can be one token
    yield "no_targets", owners[empty]

    pad_id = subject.token("pad")
    yield "scored_padding", block.rows_with_scored_padding
    if objective != "tokens" and pad_id not in (None, *subject.end_ids, *subject.start_ids, subject.token("unk")):
        yield "scored_padding", owners[_any(ids, scored & (labels.values == pad_id))]
    yield "bad_id", owners[_outside(labels, _class_limit(subject) if objective == "tokens" else subject.id_limit)]
    if objective == "masked":
        return

    faulty = np.zeros(len(block.rows), bool)
    if not getattr(subject.collator, "word_labels", None):
        faulty[:] = [_length(row, "labels") not in (None, _length(row, "input_ids")) for row in block.rows]
    if objective == "causal":
        faulty[owners[_any(ids, scored & (labels.values != ids.values))]] = True
    yield "misaligned_labels", np.flatnonzero(faulty)
    truncated = _truncated(block, faulty)
    yield "truncated_targets", truncated
    if objective == "causal" and subject.end_ids:
        faulty[truncated] = True  # which explains the missing EOS
        endless = (
            ~_any(ids, scored & _among(labels.values, subject.end_ids)) & ~empty & block.has_labels & (ids.lengths > 1)
        )
        if getattr(subject.dataset, "_splits_examples", False):  # a piece that fills a row goes on in another
            endless &= np.bincount(owners[block.has_labels], minlength=len(faulty))[owners] > 1
        yield "eos_not_learned", owners[endless & ~faulty[owners]]


def _cannot_be_masked(subject: Subject, block: Block, empty: Array) -> Array:
    """Of the examples without a target, those for which chance is not the cause."""
    if not empty.any() or getattr(subject.collator, "mlm_probability", 1) == 0:
        return empty
    hopeless = ~_any(block.ids, ~np.isin(block.ids.values, subject.special_ids))
    for example in np.flatnonzero(empty & ~hopeless):
        row = block.rows[block.owners[example]]
        spared = isinstance(subject.collator, Collator) and any(
            not np.any(row[name]) for name in LOSS_MASKS if name in row
        )
        hopeless[example] = spared
    return hopeless


def _length(row: Mapping[str, Any], name: str) -> int | None:
    value = row.get(name)
    return len(value) if value is not None and is_sequence(value) else None


def _truncated(block: Block, skipped: Array) -> Array:
    """The rows that came out shorter than they went in, by tokens that were targets."""
    kept = np.bincount(block.owners, block.ids.lengths, len(block.rows)).astype(np.int64)
    given = np.array([_length(row, "input_ids") or 0 for row in block.rows])
    shorter = np.flatnonzero((kept < given) & ~skipped).tolist()
    examples = np.bincount(block.owners[block.has_labels], minlength=len(given))
    first_example = block.owners.searchsorted(shorter).clip(max=max(len(block.owners) - 1, 0))
    starts, found = block.ids.rows.starts, []
    for place, example in zip(shorter, first_example.tolist(), strict=True):
        row, count = block.rows[place], int(kept[place])
        mask = row.get("attention_mask")
        if examples[place] == 0 or (type(mask) is list and len(mask) - mask.count(0) <= count):
            continue
        real = np.ones(given[place], bool) if mask is None or depth(mask) != 1 else to_numpy(mask) != 0
        targets = real.copy()
        for name, ignored in (("labels", IGNORED_LABEL), *((name, 0) for name in LOSS_MASKS)):
            if _length(row, name) == len(real):
                targets &= to_numpy(row[name]) != ignored
        targets = targets[real]
        if examples[place] > 1:  # each example of a packed row has lost its first label anyway
            own = block.labels.values[starts[example] :][:count]
            is_lost = count < len(targets) and targets.sum() > np.count_nonzero(own != IGNORED_LABEL) + examples[place]
        else:
            beginning, first = block.ids.values[starts[example] :][: min(count, _TELLING)], int(real.argmax())
            kept_its_start = np.array_equal(beginning, to_numpy(row["input_ids"][first : first + len(beginning)]))
            is_lost = (targets[count:] if kept_its_start else targets[: len(targets) - count]).any()
        found += [place] * bool(is_lost)
    return np.array(found, np.int64)


def _check_decoder_labels(subject: Subject, block: Block) -> Found:
    owners, pad_id = block.own_owners, subject.token("pad")
    labels = block.own_labels.keep(block.own_labels.values != IGNORED_LABEL)
    yield "no_targets", owners[labels.lengths == 0]
    yield "bad_id", owners[_outside(labels, subject.id_limit)]
    first, second = _at(labels, 0), _at(labels, 1)
    doubled = (_among(first, subject.start_ids) & (first == second)) | ((first == block.decoder_starts) & (second >= 0))
    yield "doubled_start", owners[doubled & (first != pad_id)]

    pads = labels.rows.sum(labels.values == pad_id)
    yield "scored_padding", owners[pads > (pad_id in subject.end_ids)]
    kept = np.bincount(owners, labels.lengths, len(block.rows))
    truncated = np.zeros(len(kept), bool)
    for place, row in enumerate(block.rows):
        if (_length(row, "labels") or 0) > kept[place] and "seq_lengths" not in row:
            truncated[place] = np.count_nonzero(to_numpy(row["labels"]) != IGNORED_LABEL) > kept[place]
    yield "truncated_targets", np.flatnonzero(truncated)
    has_end = _any(labels, _among(labels.values, subject.end_ids))
    # Transcripts for CTC have no EOS. Without ids or a model, only the rows themselves tell them from Whisper's.
    if subject.end_ids and (
        block.cells or getattr(subject.config, "is_encoder_decoder", False) or has_end.mean() > 0.5
    ):
        yield "eos_not_learned", owners[~has_end & (labels.lengths > 0) & ~truncated[owners]]
