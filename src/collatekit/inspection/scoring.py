"""What a run trains its model to do, and which tokens it scores.

The labels give a first answer. Then the gradient of the real loss on a few rows shows which columns of the batch it
obeys, and those columns tell the targets of all other rows.
"""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from ..backends import Array
from ..data.data_collator import DataCollatorForSeq2Seq, DataCollatorForTokenClassification
from ..models.facts import is_instance
from ..rows.conventions import IGNORED_LABEL, LOSS_MASKS
from .collated_batch import CollatedBatch, IdColumn
from .dataset_rows import columns_of
from .training_setup import TrainingSetup

if TYPE_CHECKING:
    from ..models.training_step import CellGradients

# With "rows", the loss compares whole rows, or it reads targets that are not named `labels`.
Objective = Literal["rows", "classes", "tokens", "masked", "causal", "seq2seq", "pairs"]
_Arrays = Mapping[str, Array]
_MOST_CLASSES = 128


class Scoring(NamedTuple):
    objective: Objective
    source: str = "labels"  # the column with the targets
    masks: tuple[str, ...] = ()  # columns that are 0 where a token is no target
    skipped_id: int | None = None  # A loss may ignore the pad id, as it ignores -100.
    shift: int = 1  # how far a label stands behind the cell that predicts it
    is_traced: bool = False  # whether the gradient has shown exactly these targets

    def labels_of(self, batch: CollatedBatch, text: IdColumn) -> Array | None:
        own = self if text.name == "input_ids" else self._replace(source=text.name.replace("input_ids", "labels"))
        is_aligned = self.objective in ("tokens", "masked", "causal", "pairs")
        return own.labels(batch.arrays, text.ids.shape) if is_aligned else None

    def labels(self, arrays: _Arrays, shape: tuple[int, ...]) -> Array | None:
        """`None` if the batch has no labels that line up with ids of this shape."""
        if any(name not in arrays or arrays[name].shape != shape for name in (self.source, *self.masks)):
            return None
        labels = arrays[self.source]
        for is_spared in [arrays[name] == 0 for name in self.masks] + [labels == self.skipped_id]:
            labels = np.where(is_spared, IGNORED_LABEL, labels) if is_spared.any() else labels
        return labels


def scoring_by_labels(setup: TrainingSetup, collator: object, sample: list[CollatedBatch]) -> Scoring:
    objective, keys = _objective(setup, collator, sample), sample[0].keys
    masks = tuple(name for name in LOSS_MASKS if name in keys)
    if masks and (objective == "pairs" or (objective == "rows" and setup.trainer is not None and setup.generates)):
        return Scoring("pairs" if objective == "pairs" else "causal", "input_ids", masks)
    return Scoring(objective, "shift_labels", shift=0) if "shift_labels" in keys else Scoring(objective)


def scoring_by_gradient(guess: Scoring, trace: "CellGradients", arrays: _Arrays, pad_id: int | None) -> Scoring:
    """The simplest rule that gives the cells with a gradient. It is the `guess` if there is none."""
    columns = {name: values for name, values in arrays.items() if values.shape == trace.scored.shape}
    labels = [name for name in columns if "label" in name or (columns[name] == IGNORED_LABEL).any()]
    sources = list(dict.fromkeys([*[guess.source] * (guess.source in columns), *labels, "input_ids"]))
    masks = [name for name in columns.keys() - {*sources, "attention_mask"} if not name.endswith("_ids")]
    counts, found = trace.scored.any(1), []  # A row may have the weight zero.
    for source, shift in itertools.product(sources, (guess.shift, 1 - guess.shift, 2, -1)):
        wanted = _ahead(columns[source], shift, IGNORED_LABEL)
        agreement = 0 if trace.trained_ids is None else (trace.trained_ids == wanted)[trace.scored].mean()
        agrees = agreement > 0.8 if source in labels or not labels else agreement == 1
        # Soft targets, as in distillation, have no place of their own.
        own_shift = shift if agrees or (trace.trained_ids is None and source in labels) else guess.shift
        obeyed = tuple(name for name in sorted(masks) if _ahead(columns[name], shift, 0)[trace.scored].all())
        # Another mask may fit these few rows by chance, so the usual ones are tried alone first.
        usual = tuple(name for name in obeyed if name in LOSS_MASKS)
        for used, skipped_id in (usual, None), (obeyed, None), ((*obeyed, "attention_mask"), None), (obeyed, pad_id):
            rule = Scoring(guess.objective, source, used, skipped_id, own_shift)
            targets = rule.labels(columns, wanted.shape)
            cells = None if targets is None else _ahead(targets, shift, IGNORED_LABEL) != IGNORED_LABEL
            is_exact = cells is not None and np.array_equal(cells[counts], trace.scored[counts])
            if is_exact and (agrees or source in labels or (shift == 1 and (not labels or trace.trained_ids is None))):
                found.append((not agrees, 0, rule._replace(is_traced=True)))
        found += [(False, 1, guess._replace(source=source, shift=shift))] if agrees and source in labels else []
    if not found:  # A loss that reads one cell of each row treats the model as a classifier.
        return guess._replace(is_traced=guess.objective != "causal" and trace.scored.sum(1).max() == 1)
    best = min(found, key=lambda one: one[:2])[2]
    return best if guess.objective == "pairs" else best._replace(objective="causal")


def scoring_of_padding(guess: Scoring, scored: Array, arrays: _Arrays, pad_id: int | None) -> Scoring:
    """A loss may leave out the padding by the attention mask or by the pad id, and not by -100."""
    rules = [guess, guess._replace(masks=("attention_mask",)), guess._replace(skipped_id=pad_id)]
    for rule in rules[:2] if guess.objective == "tokens" else rules[::2]:
        if (labels := rule.labels(arrays, scored.shape)) is not None and not (labels != IGNORED_LABEL)[~scored].any():
            return rule
    return guess


def _ahead(values: Array, shift: int, filler: int) -> Array:
    """For each cell, the value that stands `shift` cells behind it."""
    return np.pad(values, ((0, 0), (2, 2)), constant_values=filler)[:, 2 + shift : 2 + shift + values.shape[1]]


def _objective(setup: TrainingSetup, collator: object, sample: list[CollatedBatch]) -> Objective:
    first = sample[0]
    is_pair = all(any(side in str(name) for name in columns_of(first.stored[0])) for side in ("chosen", "rejected"))
    if first.texts and is_pair and "input_ids" not in columns_of(first.rows[0]):
        return "pairs"
    pairs = [(one.ids, one.labels) for one in sample if one.labels is not None]
    if not pairs or pairs[0][1].ndim < 2:
        return "classes" if pairs else "rows"
    if "shift_labels" in first.keys:
        return "causal"
    is_tagger = _is_collator(collator, DataCollatorForTokenClassification) or setup.head == "token"
    if is_tagger and not setup.generates:
        return "masked" if setup.head == "masked" else "tokens"
    if setup.classifies and not hasattr(collator, "mlm"):
        return "classes"
    has_decoder = setup.is_encoder_decoder or "decoder_input_ids" in first.keys
    if has_decoder or "labels" in getattr(collator, "own_width", ()) or pairs[0][0] is None:
        return "seq2seq"
    if (stated := predicts_next(collator)) is not None or "perm_mask" in first.keys:
        return "causal" if stated else "masked"
    guess = _guess_from_labels(setup, pairs, says_seq2seq=_is_collator(collator, DataCollatorForSeq2Seq))
    has_masks = any(np.any(ids == setup.token("mask")) for ids, _ in pairs)
    is_aligned = all(getattr(ids, "shape", 0) == labels.shape for ids, labels in pairs)
    if setup.head == "masked" and is_aligned and (guess != "causal" or has_masks):
        return "masked"
    return "causal" if setup.generates and guess != "masked" else guess


def _is_collator(collator: object, ours: type) -> bool:
    """Where the overlay is off, transformers has its own class of that name."""
    return isinstance(collator, ours) or is_instance(collator, "transformers.data.data_collator", ours.__name__)


def predicts_next(collator: object) -> bool | None:
    """Whether the collator says that it makes labels for the next token. `None` if it does not say."""
    return not collator.mlm if hasattr(collator, "mlm") else getattr(collator, "predicts_next", None)


def _guess_from_labels(setup: TrainingSetup, pairs: list[tuple[Array | None, Array]], says_seq2seq: bool) -> Objective:
    aligned = [(ids, labels) for ids, labels in pairs if ids is not None and ids.shape == labels.shape]
    targets = sum(int((labels != IGNORED_LABEL).sum()) for _, labels in aligned)
    masked = sum(int((ids[labels != IGNORED_LABEL] == setup.token("mask")).sum()) for ids, labels in aligned)
    if masked > targets / 3:
        return "masked"
    repeated = sum(max((ids == labels).sum(), (ids[..., 1:] == labels[..., :-1]).sum()) for ids, labels in aligned)
    if 2 * len(aligned) > len(pairs) and (repeated > targets / 2 or not targets):
        return "causal"
    largest = max(labels.max(initial=0) for _, labels in pairs)
    are_tokens = pairs[0][1].dtype.kind != "f" and largest >= min(_MOST_CLASSES, setup.id_limit / 2)
    rows = [row[row != IGNORED_LABEL] for _, labels in pairs[:8] for row in labels]
    end_in_eos = sum(row[-1:].tolist() == [setup.token("eos")] for row in rows) > 0.8 * len(rows)
    if are_tokens or end_in_eos or says_seq2seq:
        return "seq2seq"
    has_one_width = len({labels.shape[1] for _, labels in pairs}) == 1
    return "classes" if has_one_width and len(aligned) < len(pairs) else "tokens"
