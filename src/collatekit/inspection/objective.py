"""What a dataset's batches train a model to do. The collator and the model may say so, or else the labels show it."""

from typing import Literal

from ..backends import Array
from ..data.data_collator import DataCollatorForSeq2Seq, DataCollatorForTokenClassification
from ..models.facts import is_instance
from ..rows.conventions import IGNORED_LABEL
from .collated_batch import CollatedBatch
from .dataset_rows import columns_of, is_pair
from .training_setup import TrainingSetup

Objective = Literal["none", "classes", "tokens", "masked", "causal", "seq2seq", "pairs"]
_MOST_CLASSES = 128


def objective_of(setup: TrainingSetup, collator: object, sample: list[CollatedBatch]) -> Objective:
    first = sample[0]
    if first.texts and is_pair(columns_of(first.stored[0])) and "input_ids" not in columns_of(first.rows[0]):
        return "pairs"
    pairs = [(one.ids, one.labels) for one in sample if one.labels is not None]
    if not pairs or pairs[0][1].ndim < 2:
        return "classes" if pairs else "none"
    if "shift_labels" in first.keys:
        return "causal"
    is_tagger = _is_collator(collator, DataCollatorForTokenClassification) or setup.head == "token"
    if is_tagger and not setup.generates:
        return "tokens"
    if setup.classifies and not hasattr(collator, "mlm"):
        return "classes"
    has_decoder = setup.is_encoder_decoder or "decoder_input_ids" in first.keys
    if has_decoder or "labels" in getattr(collator, "own_width", ()) or pairs[0][0] is None:
        return "seq2seq"
    if (stated := predicts_next(collator)) is not None or "perm_mask" in first.keys:
        return "causal" if stated else "masked"
    guess = _guess_from_labels(setup, pairs, says_seq2seq=_is_collator(collator, DataCollatorForSeq2Seq))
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
