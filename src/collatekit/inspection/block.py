"""Many collated batches as flat arrays, so that each check is a few calls however small the batches are."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..backends import Array, to_numpy
from ..columns.conventions import IGNORED_LABEL, mask_name
from ..columns.datasets import read_example
from ..columns.ragged import Ragged
from ..columns.stacking import stack_numbers
from ..columns.unpacking import Unpacked, unpack_batch
from ..data.data_collator.token_classification import DataCollatorForTokenClassification
from .examples import padding_id, unpack_labels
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
    """The examples of some batches, without padding. `owners` says which of the `rows` each example came from."""

    def __init__(self, subject: Subject, objective: Objective, batches: list[Collated]) -> None:
        self.numbers = np.array([number for one in batches for number in one.numbers])
        self.rows = [columns_of(row) for one in batches for row in one.rows]
        self._subject, self._objective = subject, objective
        self._parts: dict[str, list[Array]] = collections.defaultdict(list)
        self.cells = first = 0
        for one in batches:
            self._add(one, np.arange(first, first + len(one.rows)))
            first += len(one.rows)

        self.ids = Ragged(self._joined("ids"), self._joined("lengths"))
        self.labels, self.owners = self.ids.like(self._joined("labels")), self._joined("owners")
        self.packed, self.has_labels = self._joined("packed") != 0, self._joined("has labels") != 0
        self.rows_with_scored_padding = self._joined("scored padding")
        # These labels do not line up with the ids: they are a decoder's, or classes.
        self.own_labels = Ragged(self._joined("own labels"), self._joined("own lengths"))
        self.own_owners, self.decoder_starts = self._joined("own owners"), self._joined("decoder starts")

    def _joined(self, name: str) -> Array:
        return np.concatenate(self._parts[name] or [np.zeros(0, np.int64)], axis=None)

    def _append(self, parts: Mapping[str, Array]) -> None:
        for name, values in parts.items():
            self._parts[name].append(values)

    def _add(self, one: Collated, places: Array) -> None:
        labels = one.array("labels")
        for name in getattr(self._subject.collator, "columns", None) or ["input_ids"]:
            if (ids := one.array(name)) is not None and ids.ndim > 1:
                columns = {**one.batch, "input_ids": ids, "attention_mask": one.batch.get(mask_name(name))}
                found = unpack_batch(columns | {"seq_lengths": None}, padding_id(self._subject.tokenizer, columns))
                self._add_examples(found, ids, labels if self._objective in _ALIGNED else None, places)
        if labels is not None and self._objective in ("classes", "seq2seq") and labels.ndim:
            labels = labels.reshape(len(labels), -1)
            found, decoder = unpack_labels(one.batch, labels), one.array("decoder_input_ids")
            start = -1 if self._subject.decoder_start is None else self._subject.decoder_start
            self._append({
                "own labels": found.tokens(labels.reshape(-1)).values,
                "own lengths": found.examples.lengths,
                "own owners": self._owners(found, places, labels.ndim),
                "decoder starts": np.full(len(found.examples), start) if decoder is None else decoder[:, 0],
            })  # fmt: skip

    def _add_examples(self, found: Unpacked, ids: Array, labels: Array | None, places: Array) -> None:
        has_labels, count = labels is not None and labels.shape == ids.shape, len(found.examples)
        labels = labels.reshape(-1) if labels is not None and has_labels else np.full(ids.size, IGNORED_LABEL)
        owners = self._owners(found, places, ids.ndim)
        self.cells += ids.size
        self._append({
            "ids": found.tokens(ids.reshape(-1)).values,
            "labels": found.tokens(labels).values,
            "lengths": found.examples.lengths,
            "owners": owners,
            "packed": np.full(count, count > len(found.counts)),
            "has labels": np.full(count, has_labels),
        })  # fmt: skip
        if found.present is not None and (scored := (labels != IGNORED_LABEL) & ~found.present).any():
            self._append({"scored padding": owners[scored.reshape(len(found.counts), -1).any(1)[found.row_numbers()]]})

    def _owners(self, found: Unpacked, places: Array, axes: int) -> Array:
        """The row that each example came from."""
        count = len(found.examples)
        if len(found.counts) == len(places):
            return places.repeat(found.counts)
        if axes > 2:  # The choices of a row stand together.
            return places.repeat(len(found.counts) // len(places))[found.row_numbers()]
        stored = places.repeat([examples_in(self.rows[place]) for place in places])
        # Pairs go through the rows twice. Some collators take a packed row for one example.
        return np.resize(stored if 0 < len(stored) <= count else places, count)


def columns_of(row: object) -> Mapping[str, Any]:
    """The columns of a row. It has none if only its collator understands it, as with a text."""
    try:
        return read_example(0, row)
    except ValueError:
        return {}


def examples_in(row: Mapping[str, Any]) -> int:
    """How many examples with tokens a stored row holds."""
    if row.get("input_ids") is None:
        return 1
    if row.get("seq_lengths") is None and row.get("position_ids") is None:
        return int(len(row["input_ids"]) > 0)
    return int(np.count_nonzero(unpack_batch(row).examples.lengths))
