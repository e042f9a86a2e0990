"""Faults in the labels."""

import numpy as np

from ...backends import Array, to_numpy
from ...collators.base import Collator
from ...rows.conventions import IGNORED_LABEL, LOSS_MASKS
from ..batch_group import BatchGroup
from ..by_example import among, any_of, token_at
from ..collated_batch import TARGET_NAMES
from ..dataset_rows import length_of, targets_of
from ..failures import CannotCheck
from .cuts import continues_elsewhere
from .registry import Detail, Found, check

_MASK_NAMES = (*LOSS_MASKS, "loss_mask", "loss_masks", "assistant_mask", "response_mask", "label_mask", "labels_mask")


@check(
    "no_labels",
    "The batches of these rows have no labels, so the model gives no loss.",
    "Use a collator that makes labels, such as DataCollatorForCausalLM, or name the column of your targets 'labels'.",
    objectives=["none"],
    training_only=True,
)
def no_labels(group: BatchGroup) -> Found:
    if len(group.batches[0].texts) > 1 or any(TARGET_NAMES.search(str(name)) for name in group.keys):
        return  # Several texts in a row are each other's targets.
    runner, attempt, trainer = group.questions.runner, group.usual_step(), group.setup.trainer
    if trainer is not None and trainer.has_own_loss:
        lacks_labels = TARGET_NAMES.search(str(attempt.missing_key)) is not None
    elif trainer is not None:
        lacks_labels = attempt.error is not None and not group.questions.gives_a_loss(attempt.batch)
    else:
        lacks_labels = runner.takes("labels", by_name=True) and attempt.step is not None and attempt.step.loss is None
    if lacks_labels:
        yield Detail(group.places, f"The batch has {list(group.keys)}")


@check(
    "no_targets",
    "These rows have no target: all their labels are ignored, or an answer is empty.",
    "Make the labels of chats with tokenize_chats, check that no answer is empty or cut off, or filter the rows out.",
    unless=["split_answer", "joined_examples"],
)
def no_targets(group: BatchGroup) -> Found:
    if group.objective in ("classes", "seq2seq"):
        yield group.own_labels.owners[group.decoder_targets.lengths == 0]
        return
    is_empty = (group.target_counts == 0) & group.has_labels
    if group.objective == "masked":
        is_empty &= _cannot_be_masked(group, is_empty)
    elif group.objective == "causal" and is_empty.any():
        # The last piece of a split example can be a single token.
        is_piece = group.shares_its_row | np.isin(group.owners, list(group.stored_examples))
        is_empty &= ~is_piece | (group.ids.lengths > 1)
    elif group.objective == "pairs":
        yield [at for at, pair in enumerate(group.pairs) if pair and not (len(pair.chosen) and len(pair.rejected))]
    yield group.owners[is_empty]


def _cannot_be_masked(group: BatchGroup, is_empty: Array) -> Array:
    """Of the examples without a target, those for which chance is not the cause."""
    collator = group.loader.collator
    if not is_empty.any() or getattr(collator, "mlm_probability", 1) == 0:
        return is_empty
    hopeless = ~any_of(group.ids, ~np.isin(group.ids.values, group.setup.special_ids))
    for example in np.flatnonzero(is_empty & ~hopeless) if isinstance(collator, Collator) else ():
        row = group.rows[group.owners[example]]
        hopeless[example] = "input_ids" in row and not targets_of(row).any()
    return hopeless


@check(
    "misaligned_labels",
    "The labels of these rows do not line up with their ids.",
    "Give one label for each token, and shift them exactly once: a causal model of transformers does that by itself. "
    'For one label a word, pass word_labels="first".',
    objectives=["tokens", "causal"],
    unless=["scored_padding", "no_targets", "wrong_objective"],
)
def misaligned_labels(group: BatchGroup) -> Found:
    if not getattr(group.loader.collator, "word_labels", None):
        lengths = ((length_of(row, "labels"), length_of(row, "input_ids")) for row in group.rows if "labels" in row)
        places = [place for place, row in enumerate(group.rows) if "labels" in row]
        yield [at for at, pair in zip(places, lengths, strict=True) if None not in pair and pair[0] != pair[1]]
    if group.objective != "causal":
        return
    if group.loss_shift == 2:
        yield Detail(group.places, "The loss shifts the labels twice")
    differs = group.owners[any_of(group.ids, group.scored & (group.labels.values != group.ids.values))]
    yield differs if group.loss_shift else Detail(differs, "The loss does not shift the labels")


@check(
    "bad_label",
    "These rows have a label that is not finite, or an answer span that is not inside the row.",
    "Filter the rows out. For an answer that was cut off, set start_positions and end_positions to 0.",
)
def bad_label(group: BatchGroup) -> Found:
    not_finite = []
    for one, places in zip(group.batches, group.batch_places, strict=True):
        for name, values in one.arrays.items():
            if values.dtype.kind == "f" and values.ndim and TARGET_NAMES.search(name) and not np.isfinite(values).all():
                is_bad = ~np.isfinite(values).reshape(len(values), -1).all(1)
                not_finite += places[is_bad].tolist() if len(values) == len(places) else places.tolist()
    if not_finite and not _loss_skips_them(group, not_finite[0]):
        yield Detail(not_finite, "A label is NaN or infinite")
    if "start_positions" in group.keys and "end_positions" in group.keys:
        start, end = (
            np.concatenate([one.arrays[name].reshape(-1) for one in group.batches])
            for name in ("start_positions", "end_positions")
        )
        if len(start) == len(group.ids):
            first, stop = group.left_padding, group.left_padding + group.ids.lengths
            is_outside = (start < first) | (end >= stop) | (end < start)
            has_no_answer = (start <= 0) & (end <= 0)
            yield Detail(group.owners[is_outside & ~has_no_answer], "The answer span is not inside the row")


def _loss_skips_them(group: BatchGroup, place: int) -> bool:
    """Some losses take NaN for a label that is missing."""
    trainer = group.setup.trainer
    if trainer is None or not trainer.has_own_loss:
        return False
    rows = [group.passed[place], *group.usual_step().rows[1:]]
    attempt = group.questions.once("NaN labels", lambda: group.questions.attempt(rows))
    return attempt is not None and attempt.error is None


@check(
    "eos_not_learned",
    "The end token of a text or an answer is missing or not scored in these rows, so the model does not learn to stop.",
    "End each text with tokenizer.eos_token_id, after any truncation. Make the labels of chats with tokenize_chats. If "
    "EOS is also the pad token, use DataCollatorForCausalLM.",
    objectives=["causal", "pairs", "seq2seq"],
    unless=["truncated_targets", "misaligned_labels", "split_answer", "joined_examples", "wrong_objective"],
    training_only=True,
)
def eos_not_learned(group: BatchGroup) -> Found:
    setup = group.setup
    if group.objective == "seq2seq":
        yield _endless_decoder_labels(group)
        return
    if not setup.end_ids or setup.classifies:  # A reward model generates nothing.
        return
    is_endless = ~any_of(group.ids, group.scored & group.is_end) & (group.target_counts > 0)
    if not group.loss_shift:  # The last label then has no token of its own.
        is_endless &= ~among(token_at(group.given_labels, -1), setup.end_ids)
    for index, turn, ids, scored in group.answers():
        has_no_stop = turn.end == len(ids) and not among(ids[turn.first :], setup.end_ids).any()
        is_endless[index] |= not scored[turn.end - 1] if turn.stopped else has_no_stop and bool(group.loss_shift)
    if is_endless.any():
        is_ignored = group.is_end & ~group.scored
        is_ignored[group.ids.rows.firsts()] = False
        yield group.owners[is_endless & (~continues_elsewhere(group) | any_of(group.ids, is_ignored))]


def _endless_decoder_labels(group: BatchGroup) -> Array:
    setup, labels = group.setup, group.decoder_targets
    has_end = any_of(labels, among(labels.values, setup.end_ids))
    has_vocabulary = hasattr(setup.tokenizer, "decode")
    if not has_vocabulary and not has_end.any() and setup.head != "ctc":
        raise CannotCheck("The collator has a feature extractor, and no vocabulary. Pass tokenizer=tokenizer to audit.")
    # Transcripts for CTC have no EOS. Without ids or a model, only the rows tell them from Whisper's.
    needs_end = bool(setup.end_ids) and (group.cells > 0 or setup.is_encoder_decoder or has_end.mean() > 0.5)
    return np.asarray(group.own_labels.owners[~has_end & (labels.lengths > 0) & needs_end])


@check(
    "only_eos_scored",
    "Only the end token of an answer is scored in these rows. The answer is empty, or it has merged with the prompt.",
    "Move a space at the end of the prompt to the start of the answer. Filter out rows with an empty answer, such as a "
    "tool call that the chat template does not print.",
    objectives=["causal", "pairs"],
    unless=["truncated_targets", "misaligned_labels", "split_answer", "joined_examples", "scored_padding"],
)
def only_eos_scored(group: BatchGroup) -> Found:
    if group.has_prompt.any():
        has_words = any_of(group.ids, group.scored & ~group.is_end)
        yield group.owners[(group.target_counts > 0) & ~has_words & group.has_prompt]
    is_empty = [index for index, turn, _, _ in group.answers() if turn.stopped and turn.end - 1 == turn.first]
    yield group.owners[is_empty]


@check(
    "ignored_loss_mask",
    "These rows have a loss mask or labels that spare some tokens, but those tokens are scored.",
    "Use DataCollatorForCausalLM, which keeps your labels and obeys a mask that is named 'completion_mask'. For such a "
    "mask, pass remove_unused_columns=False to TrainingArguments.",
    objectives=["causal"],
    unless=["dropped_column", "scored_padding", "misaligned_labels"],
)
def ignored_loss_mask(group: BatchGroup) -> Found:
    present = {name for row in group.stored for name in row}
    if group.setup.trainer is not None and group.setup.trainer.ignores_completion_mask:
        present.discard("completion_mask")
    for name in filter(present.__contains__, (*_MASK_NAMES, "labels")):
        scored, kept = group.for_rows(group.target_counts), group.for_rows(group.ids.lengths)
        spared = IGNORED_LABEL if name == "labels" else 0
        places = [
            place
            for place, row in enumerate(group.stored)
            if group.is_traced[place]
            and kept[place] <= (length := length_of(row, name) or 0) == length_of(row, "input_ids")
            and scored[place] > length - _count(row[name], spared)
        ]
        if places and (name == "labels" or not _loss_reads(group, name, places[0])):
            yield Detail(places, f"Nothing obeys the column {name!r}")


def _count(values: object, value: int) -> int:
    return values.count(value) if type(values) is list else int(np.count_nonzero(to_numpy(values) == value))


def _loss_reads(group: BatchGroup, name: str, place: int) -> bool:
    """Whether the trainer's loss changes if the column is all ones."""
    if group.setup.trainer is None or name not in group.keys:
        return False

    def answer() -> bool:
        rows, questions = [group.passed[place]], group.questions
        attempts = questions.attempt(rows), questions.attempt(rows, {name: lambda mask: np.ones_like(to_numpy(mask))})
        return len({attempt and attempt.step and attempt.step.loss for attempt in attempts}) > 1

    return group.questions.once(("reads", name), answer)


@check(
    "padded_decoder_input",
    "These rows have -100 before a target in a decoder's labels, so the decoder sees padding in that place.",
    "Put a decoder's prompt into decoder_input_ids as well, or score it. Pad labels on the right.",
    objectives=["seq2seq"],
)
def padded_decoder_input(group: BatchGroup) -> Found:
    pad_id = group.setup.model_pad_id if group.setup.token("pad") is None else group.setup.token("pad")
    for one, places in zip(group.batches, group.batch_places, strict=True):
        labels, decoder = one.labels, one.arrays.get("decoder_input_ids")
        if labels is None or labels.shape[:-1] != places.shape or "labels_position_ids" in one.keys:
            continue
        # The decoder's input in each cell is the label of the cell before it.
        is_hidden = (labels[:, :-1] == IGNORED_LABEL) & (labels[:, 1:] != IGNORED_LABEL)
        if decoder is not None:
            is_hidden &= decoder.shape == labels.shape and decoder[:, 1:] == pad_id
        if group.setup.head != "ctc":
            yield places[is_hidden.any(1)]
