"""Many collated batches as flat arrays, so that each check is a few calls however small the batches are."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..backends import Array, to_numpy
from ..columns.conventions import IGNORED_LABEL, mask_name, pad_or_eos_id
from ..columns.datasets import read_example
from ..columns.ragged import Ragged, Rows
from ..columns.stacking import stack_numbers
from ..columns.values import depth
from ..data.data_collator.token_classification import DataCollatorForTokenClassification
from .subject import Subject

Objective = Literal["none", "classes", "tokens", "masked", "causal", "seq2seq"]
_ALIGNED = ("tokens", "masked", "causal")


class Collated(NamedTuple):
    numbers: Sequence[int]  # of the rows
    rows: list[Any]
    batch: Mapping[str, Any]

    def array(self, name: str) -> Array | None:
        """`None` unless the batch holds numbers under that name."""
        value = self.batch.get(name)
        if value is None or isinstance(value, Mapping):
            return None
        array = stack_numbers(name, value) if type(value) is list else to_numpy(value)
        return array if array.dtype.kind in "biuf" else None


def objective_of(subject: Subject, sample: list[Collated]) -> Objective:
    """By what the collator and the model say of themselves, or else by what most labels look like."""
    collator, first = subject.collator, sample[0].batch
    pairs = [(one.array("input_ids"), labels) for one in sample if (labels := one.array("labels")) is not None]
    if not pairs or pairs[0][1].ndim < 2:
        return "classes" if pairs else "none"
    if isinstance(collator, DataCollatorForTokenClassification) or "TokenClassification" in type(collator).__name__:
        return "tokens"
    has_decoder = getattr(subject.config, "is_encoder_decoder", False) or "decoder_input_ids" in first
    if has_decoder or "labels" in getattr(collator, "own_width", ()) or pairs[0][0] is None:
        return "seq2seq"
    stated = getattr(collator, "predicts_next", None) if not hasattr(collator, "mlm") else not collator.mlm
    if stated is not None or "perm_mask" in first:
        return "causal" if stated else "masked"
    alike = [
        (ids, labels, labels != IGNORED_LABEL) for ids, labels in pairs if ids is not None and ids.shape == labels.shape
    ]
    targets = sum(int(scored.sum()) for _, _, scored in alike)
    if sum(int((ids[scored] == subject.token("mask")).sum()) for ids, _, scored in alike) > targets / 3:
        return "masked"
    repeated = sum(max((ids == labels).sum(), (ids[..., 1:] == labels[..., :-1]).sum()) for ids, labels, _ in alike)
    if 2 * len(alike) > len(pairs) and (repeated > targets / 2 or not targets):
        return "causal"
    are_text = pairs[0][1].dtype.kind != "f" and max(labels.max(initial=0) for _, labels in pairs) >= min(
        128, subject.id_limit / 2
    )
    rows = [row[row != IGNORED_LABEL] for _, labels in pairs[:8] for row in labels]
    end_in_eos = sum(row[-1:].tolist() == [subject.token("eos")] for row in rows) > 0.8 * len(rows)
    if are_text or end_in_eos or "Seq2Seq" in type(collator).__name__:
        return "seq2seq"
    return "classes" if len({labels.shape[1] for _, labels in pairs}) == 1 and len(alike) < len(pairs) else "tokens"


class Block:
    """The examples of the batches, without padding. `owners` says which of the `rows` each came from."""

    def __init__(self, subject: Subject, objective: Objective, batches: list[Collated]) -> None:
        self.numbers = np.array([number for one in batches for number in one.numbers])
        self.rows = [columns_of(row) for one in batches for row in one.rows]
        self._subject, self._objective = subject, objective
        self._parts: dict[str, list[Any]] = collections.defaultdict(list)
        first = 0
        for one in batches:
            self._add(one, first)
            first += len(one.rows)

        cells, ids, present = Rows(self._parts["widths"]), self._joined("ids"), self._joined("present") != 0
        self.cells, self.owners = cells.total, np.array(self._parts["owners"], np.int64)
        self.packed = np.array(self._parts["packed"], bool)
        self.ids = Ragged(ids[present], cells.sum(present))
        self.labels = self.ids.like(IGNORED_LABEL)  # of each token
        self.scores_padding = np.zeros(len(cells), bool)
        if objective in _ALIGNED:
            labels = self._joined("labels")
            self.labels = self.ids.like(labels[present])
            if np.count_nonzero(labels != IGNORED_LABEL) > np.count_nonzero(self.labels.values != IGNORED_LABEL):
                self.scores_padding = cells.sum((labels != IGNORED_LABEL) & ~present) > 0
        # False for a filler, and where the labels were not as wide as the ids.
        self.is_judged = np.array(self._parts["judged"], bool)
        # Labels that stand by themselves: a decoder's or a class.
        self.own_labels = Ragged(self._joined("own"), self._parts["own widths"])
        self.own_owners = np.array(self._parts["own owners"], np.int64)
        self.decoder_starts = self._joined("decoder starts")

    def _joined(self, name: str) -> Array:
        return np.concatenate(self._parts[name] or [np.zeros(0, np.int64)], axis=None)

    def _add(self, one: Collated, first: int) -> None:
        labels = one.array("labels")
        own = list(range(first, first + len(one.rows)))
        for name in getattr(self._subject.collator, "columns", None) or ["input_ids"]:
            ids = one.array(name)
            if ids is not None and ids.ndim > 1:
                self._add_ids(one, ids, one.array(mask_name(name)), labels, own)
        if labels is not None and self._objective in ("classes", "seq2seq") and labels.ndim:
            self._add_own_labels(one, labels, own)

    def _add_own_labels(self, one: Collated, labels: Array, own: list[int]) -> None:
        parts, owners, widths = self._parts, own, [labels.size // len(labels)] * len(labels)
        if (positions := one.array("labels_position_ids")) is not None:
            widths, owners = self._segments(positions, own)
            real = np.asarray(one.array("labels_segment_ids")).reshape(-1) > 0
            kept = Rows(widths).sum(real) > 0
            labels = labels.reshape(-1)[real]
            widths, owners = np.compress(kept, widths).tolist(), np.compress(kept, owners).tolist()
        parts["own"].append(labels)
        parts["own widths"] += widths
        parts["own owners"] += [owners[index % len(owners)] for index in range(len(widths))]
        decoder, known = one.array("decoder_input_ids"), self._subject.decoder_start
        starts = np.full(len(widths), -1 if known is None else known) if decoder is None else decoder[:, 0]
        parts["decoder starts"].append(starts)

    def _add_ids(self, one: Collated, ids: Array, mask: Array | None, labels: Array | None, own: list[int]) -> None:
        parts, count = self._parts, math.prod(ids.shape[:-1])
        is_aligned = labels is not None and labels.shape == ids.shape
        labels = labels if labels is not None and is_aligned else np.full(ids.shape, IGNORED_LABEL)
        # A floating mask is that of sentence order prediction, which covers the targets.
        mask = mask if mask is not None and mask.shape == ids.shape and mask.dtype.kind != "f" else None
        positions = one.array("position_ids") if mask is None else None
        is_packed = positions is not None and positions.shape == ids.shape and ids.ndim == 2
        judged = [is_aligned] * count
        if positions is not None and is_packed:
            widths, owners = self._segments(positions, own)
            fillers = self._fillers(ids, labels, Rows(widths))
            mask, judged = (~fillers).repeat(widths), (~fillers & is_aligned).tolist()
        else:
            widths = [ids.shape[-1]] * count
            owners = _owners(own, count, in_turn=ids.ndim == 2)
            if mask is None:
                mask = (ids != self._subject.token("pad")) | (labels != IGNORED_LABEL)
        for name, values in {"ids": ids, "present": mask, "labels": labels}.items():
            parts[name].append(values)
        parts["widths"] += widths
        parts["owners"] += owners
        parts["judged"] += judged
        parts["packed"] += [is_packed] * len(widths)

    def _segments(self, positions: Array, own: list[int]) -> tuple[list[int], list[int]]:
        """The widths of the packed examples, and the row that each came from."""
        starts = segment_starts(positions)
        widths = np.diff(starts, append=positions.size).tolist()
        if len(positions) == len(own):
            return widths, (own[0] + starts // positions.shape[1]).tolist()
        owners = [index for index in own for _ in range(examples_in(self.rows[index]))]
        if len(owners) > len(widths):  # the collator took each packed row for one example
            owners = own
        return widths, [owners[index % len(owners)] for index in range(len(widths))]

    def _fillers(self, ids: Array, labels: Array, segments: Rows) -> Array:
        """The segments that end a row, and hold nothing but padding."""
        pad_id = pad_or_eos_id(self._subject.tokenizer)
        fillers = (segments.ends % ids.shape[1] == 0) & (ids.take(segments.starts) == pad_id)
        if fillers.any():
            fillers &= segments.sum(((ids != pad_id) | (labels != IGNORED_LABEL)).reshape(-1)) == 0
        return np.asarray(fillers)


def columns_of(row: object) -> Mapping[str, Any]:
    """Empty for a row that only its collator understands, such as a text."""
    try:
        return read_example(0, row)
    except ValueError:
        return {}


def _owners(rows: list[int], count: int, in_turn: bool) -> list[int]:
    """The row of each of `count` sequences. Pairs of answers go through the rows in turn; choices stand together."""
    each = count // len(rows)
    owners = rows * each if in_turn else [row for row in rows for _ in range(each)]
    return (owners + rows[-1:] * count)[:count]


def segment_starts(positions: Array) -> Array:
    """The cells at which a row begins, or its positions do not go on counting."""
    starts = np.ones(positions.shape, bool)
    starts[..., 1:] = positions[..., 1:] != positions[..., :-1] + 1
    return np.flatnonzero(starts)


def examples_in(row: Mapping[str, Any]) -> int:
    """Those that have tokens."""
    if row.get("seq_lengths") is not None:
        return int(np.count_nonzero(to_numpy(row["seq_lengths"])))
    if row.get("position_ids") is not None and depth(row["position_ids"]) == 1:
        return len(segment_starts(to_numpy(row["position_ids"])))
    return int(len(row.get("input_ids", [0])) > 0)
