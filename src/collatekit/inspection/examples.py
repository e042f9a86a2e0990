"""A batch or a list of rows, taken apart into the examples that `show` prints."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..backends import Array, to_numpy
from ..columns.conventions import IGNORED_LABEL, LOSS_MASKS, pad_or_eos_id
from ..columns.datasets import read_example
from ..columns.values import depth, is_sequence, to_integers
from ..objectives.vocabulary import vocabulary_size
from ..tokenizer_protocol import Tokenizer
from .block import segment_starts

# Labels are the ids to predict in their places, classes of the tokens, or something of their own.
LabelKind = Literal["ids", "classes", "own"]
_MOST_CLASSES = 128
_COLUMNS = (
    "input_ids",
    "labels",
    "label",
    "attention_mask",
    "position_ids",
    "seq_lengths",
    "labels_position_ids",
    *LOSS_MASKS,
)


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
    names = [name for name in _COLUMNS if is_sequence(batch.get(name)) and len(batch[name]) == len(ids)]
    rows = [{name: batch[name][index] for name in names} for index in range(len(ids))]
    if depth(ids) > 2:  # each choice is shown with the row's label
        rows = [
            {name: value if name == "labels" else value[at] for name, value in row.items()}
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
        raise ValueError(f"Column 'input_ids' is missing: there are {list(columns)}. Pass tokenized rows, or a batch.")
    return columns["input_ids"]


def _examples(name: str, row: Mapping[str, Any], tokenizer: Tokenizer) -> list[Shown]:
    ids = to_integers("input_ids", to_numpy(_require_ids(row)))
    columns = {key: to_numpy(row[key]) for key in _COLUMNS[1:] if row.get(key) is not None}
    labels = columns.get("labels", columns.get("label"))
    aligned = {key: values for key, values in columns.items() if values.shape == ids.shape}
    for mask in aligned.keys() & set(LOSS_MASKS):
        if labels is None or "labels" in aligned:
            labels = np.where(aligned[mask] != 0, ids if labels is None else labels, IGNORED_LABEL)
    unscored = np.True_ if labels is None or labels.shape != ids.shape else labels == IGNORED_LABEL
    attention = aligned.get("attention_mask")
    # A floating mask is that of sentence order prediction, which covers the targets.
    if attention is not None and attention.dtype.kind != "f":
        padding = attention == 0
    else:
        padding = (ids == tokenizer.pad_token_id) & unscored & ("position_ids" not in aligned)

    if "seq_lengths" in columns:
        cuts = columns["seq_lengths"].cumsum()[:-1]
    else:
        cuts = segment_starts(aligned["position_ids"])[1:] if "position_ids" in aligned else np.zeros(0, int)
    cuts = cuts[(cuts > 0) & (cuts < len(ids))]
    cuts = cuts[~padding[cuts] & ~padding[cuts - 1]]
    if len(cuts) and ((ids == pad_or_eos_id(tokenizer)) & unscored)[cuts[-1] :].all():  # the filler
        padding, cuts = padding | (np.arange(len(ids)) >= cuts[-1]), cuts[:-1]
    if not len(cuts):
        return [Shown(name, ids, padding, labels)]
    parts: list[Array | None] = [None] * (len(cuts) + 1)
    if "labels_position_ids" in columns and labels is not None:
        parts = [*np.split(labels, segment_starts(columns["labels_position_ids"])[1:]), *parts]
    elif labels is not None and labels.shape == ids.shape:
        parts = list(np.split(labels, cuts))
    pieces = zip(np.split(ids, cuts), np.split(padding, cuts), parts, strict=False)
    return [Shown(f"{name}.{number}", *piece) for number, piece in enumerate(pieces)]


def label_kind(examples: list[Shown], tokenizer: Tokenizer, has_decoder: bool, named: bool) -> LabelKind:
    """A decoder's labels may happen to be as wide as the ids, so their values decide."""
    pairs = [(one.ids, one.labels) for one in examples if one.labels is not None]
    if has_decoder or not pairs or any(ids.shape != labels.shape for ids, labels in pairs):
        return "own"
    ids, labels = (np.concatenate(parts) for parts in zip(*pairs, strict=True))
    targets = labels != IGNORED_LABEL
    differing = int((targets & (labels != ids)).sum())
    if named or labels.dtype.kind == "f":
        return "classes"
    if not differing or (ids[targets] == getattr(tokenizer, "mask_token_id", None)).any():
        return "ids"
    # Classes are few, and count from 0.
    are_small = labels.max() < min(_MOST_CLASSES, vocabulary_size(tokenizer) // 16)
    if are_small and 2 * differing > targets.sum():
        return "classes"
    return "ids" if getattr(tokenizer, "mask_token_id", None) is not None and 2 * differing < ids.size else "own"
