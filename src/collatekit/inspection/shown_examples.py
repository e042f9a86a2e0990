"""A batch or a list of rows, taken apart into the examples that `show` prints."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..backends import Array, to_numpy
from ..layout.unpacking import Unpacked, unpack_batch
from ..objectives.vocabulary import vocabulary_size
from ..rows.conventions import IGNORED_LABEL, LOSS_MASKS, pad_or_eos_id
from ..rows.datasets import read_example
from ..rows.values import depth, is_sequence, to_integers
from ..tokenizer_protocol import Tokenizer

# Labels are the ids to predict, a class for each token, or values that do not line up with the tokens.
LabelKind = Literal["ids", "classes", "own"]
_MOST_CLASSES = 128


class Shown(NamedTuple):
    name: str  # "3" for a row, and "3.1" for the second example of a packed one
    ids: Array
    padding: Array
    labels: Array | None


def examples_to_show(batch: Mapping[str, Any] | Sequence[Any], tokenizer: Tokenizer) -> list[Shown]:
    if not isinstance(batch, Mapping):
        rows = [read_example(index, row) for index, row in enumerate(batch)]
        return [example for number, row in enumerate(rows) for example in _examples(str(number), row, tokenizer)]
    ids = _require_ids(batch)
    if depth(ids) < 2:
        return _examples("0", batch, tokenizer)
    names = [name for name, value in batch.items() if is_sequence(value) and len(value) == len(ids)]
    shared = {name: batch[name] for name in ("cu_seq_lens_q", "sentence_order_label") if name in batch}
    rows = [shared | {name: batch[name][index] for name in names} for index in range(len(ids))]
    if depth(ids) > 2:  # Each choice is shown with the row's label.
        rows = [
            {name: value[at] if depth(value) > 1 else value for name, value in row.items()}
            for row in rows
            for at in range(len(row["input_ids"]))
        ]
    examples = [example for number, row in enumerate(rows) for example in _examples(str(number), row, tokenizer)]
    if len(rows) > 1 or len(examples) == 1:
        return examples
    # The examples of a flat row were rows, and may have one label each.
    classes = batch["labels"] if "labels" not in names and depth(batch.get("labels")) == 1 else None
    return [
        one._replace(name=str(at), labels=one.labels if classes is None else to_numpy(classes[at]))
        for at, one in enumerate(examples)
    ]


def _require_ids(columns: Mapping[str, Any]) -> Any:
    if columns.get("input_ids") is None:
        raise ValueError(f"There is no 'input_ids'. The keys are {list(columns)}. Pass tokenized rows, or a batch.")
    return columns["input_ids"]


def padding_id(tokenizer: object, columns: Mapping[str, Any]) -> int | None:
    """EOS fills packed rows where there is no pad token. In a row that is not packed, it is a real token."""
    is_packed = any(columns.get(name) is not None for name in ("position_ids", "attention_mask", "cu_seq_lens_q"))
    return pad_or_eos_id(tokenizer) if is_packed else getattr(tokenizer, "pad_token_id", None)


def unpack_labels(columns: Mapping[str, Any], labels: Array) -> Unpacked:
    """The examples in a decoder's labels, which have positions and segments of their own if they are packed."""
    marks = {name: columns.get(f"labels_{name}") for name in ("position_ids", "segment_ids")}
    return unpack_batch({"input_ids": labels, **marks})


def _examples(name: str, row: Mapping[str, Any], tokenizer: Tokenizer) -> list[Shown]:
    ids = to_integers("input_ids", to_numpy(_require_ids(row)))
    given = row.get("label") if row.get("labels") is None else row["labels"]
    labels = None if given is None else to_numpy(given)
    for mask in (to_numpy(row[name]) for name in LOSS_MASKS if row.get(name) is not None):
        if mask.shape == ids.shape and (labels is None or (labels.shape == ids.shape and _are_numbers(labels))):
            labels = np.where(mask != 0, ids if labels is None else labels, IGNORED_LABEL)
    found = unpack_batch({**row, "input_ids": ids, "labels": labels}, padding_id(tokenizer, row))
    padding = np.zeros(len(ids), bool) if found.present is None else ~found.present
    cuts = _later_starts(found)
    if not len(cuts):
        return [Shown(name, ids, padding, labels)]
    parts: list[Array | None] = [None] * (len(cuts) + 1)
    if labels is not None and "labels_position_ids" in row:
        parts = [*np.split(labels, _later_starts(unpack_labels(row, labels))), *parts]
    elif labels is not None and labels.shape == ids.shape:
        parts = list(np.split(labels, cuts))
    pieces = zip(np.split(ids, cuts), np.split(padding, cuts), parts, strict=False)
    return [Shown(f"{name}.{number}", *piece) for number, piece in enumerate(pieces)]


def _later_starts(found: Unpacked) -> Array:
    """The first cell of each example but the first. Padding is shown with the example beside it."""
    return np.asarray(found.cells().values[found.examples.firsts()[1:]])


def _are_numbers(labels: Array) -> bool:
    return labels.dtype.kind in "biuf"


def label_kind(examples: list[Shown], tokenizer: Tokenizer, has_decoder: bool, named: bool) -> LabelKind:
    """What the labels are. A decoder's labels can be as wide as the ids by chance, so their values decide."""
    pairs = [(one.ids, one.labels) for one in examples if one.labels is not None]
    if has_decoder or not pairs or any(ids.shape != labels.shape for ids, labels in pairs):
        return "own"
    if named or any(labels.dtype.kind not in "biu" for _, labels in pairs):
        return "classes"
    ids, labels = (np.concatenate(parts) for parts in zip(*pairs, strict=True))
    targets = labels != IGNORED_LABEL
    differing = int((targets & (labels != ids)).sum())
    if not differing or (ids[targets] == getattr(tokenizer, "mask_token_id", None)).any():
        return "ids"
    # Classes are few, and count from 0.
    are_small = labels.max() < min(_MOST_CLASSES, vocabulary_size(tokenizer) // 16)
    if are_small and 2 * differing > targets.sum():
        return "classes"
    return "ids" if getattr(tokenizer, "mask_token_id", None) is not None and 2 * differing < ids.size else "own"
