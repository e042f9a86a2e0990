"""Faults in the labels."""

import numpy as np

from ...backends import Array, to_numpy
from ...collators.base import Collator
from ...rows.conventions import IGNORED_LABEL, LOSS_MASKS
from ..block import Block, among, any_of, token_at
from ..collated import TARGET_NAMES
from ..probes import CannotCheck
from ..stored import length_of, targets_of
from .base import Detail, Found, check
from .cuts import continues_elsewhere

_MASK_NAMES = (*LOSS_MASKS, "loss_mask", "loss_masks", "assistant_mask", "response_mask", "label_mask", "labels_mask")


@check(
    "no_labels",
    "The batches of these rows have no labels, so the model gives no loss.",
    "Use a collator that makes labels, such as DataCollatorForCausalLM, or name the column of your targets 'labels'.",
    objectives=["none"],
    training_only=True,
)
def no_labels(block: Block) -> Found:
    if len(block.batches[0].texts) > 1 or any(TARGET_NAMES.search(str(name)) for name in block.keys):
        return  # Several texts in a row are each other's targets.
    runner, attempt = block.probes.runner, block.probes.usual_step(block)
    if block.subject.trainer is not None:
        lacks_labels = attempt.error is not None and ("loss" in attempt.error or "label" in attempt.error)
    else:
        lacks_labels = runner.takes("labels", by_name=True) and attempt.step is not None and attempt.step.loss is None
    if lacks_labels:
        yield Detail(block.places, f"The batch has {list(block.keys)}")


@check(
    "no_targets",
    "These rows have no target: all their labels are ignored, or an answer is empty.",
    "Make the labels of chats with tokenize_chats, check that no answer is empty or cut off, or filter the rows out.",
    unless=["split_answer", "joined_examples"],
)
def no_targets(block: Block) -> Found:
    if block.objective in ("classes", "seq2seq"):
        yield block.own_labels.owners[block.decoder_targets.lengths == 0]
        return
    is_empty = (block.target_counts == 0) & block.has_labels
    if block.objective == "masked":
        is_empty &= _cannot_be_masked(block, is_empty)
    elif block.objective == "causal" and is_empty.any():
        # The last piece of a split example can be a single token.
        is_piece = block.shares_its_row | np.isin(block.owners, list(block.stored_examples))
        is_empty &= ~is_piece | (block.ids.lengths > 1)
    elif block.objective == "pairs":
        yield [at for at, pair in enumerate(block.pairs) if pair and not (len(pair.chosen) and len(pair.rejected))]
    yield block.owners[is_empty]


def _cannot_be_masked(block: Block, is_empty: Array) -> Array:
    """Of the examples without a target, those for which chance is not the cause."""
    collator = block.feed.collator
    if not is_empty.any() or getattr(collator, "mlm_probability", 1) == 0:
        return is_empty
    hopeless = ~any_of(block.ids, ~np.isin(block.ids.values, block.subject.special_ids))
    for example in np.flatnonzero(is_empty & ~hopeless) if isinstance(collator, Collator) else ():
        row = block.rows[block.owners[example]]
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
def misaligned_labels(block: Block) -> Found:
    if not getattr(block.feed.collator, "word_labels", None):
        lengths = ((length_of(row, "labels"), length_of(row, "input_ids")) for row in block.rows if "labels" in row)
        places = [place for place, row in enumerate(block.rows) if "labels" in row]
        yield [at for at, pair in zip(places, lengths, strict=True) if None not in pair and pair[0] != pair[1]]
    if block.objective != "causal":
        return
    if block.loss_shift == 2:
        yield Detail(block.places, "The loss shifts the labels twice")
    differs = block.owners[any_of(block.ids, block.scored & (block.labels.values != block.ids.values))]
    yield differs if block.loss_shift else Detail(differs, "The loss does not shift the labels")


@check(
    "bad_label",
    "These rows have a label that is not finite, or an answer span that is not inside the row.",
    "Filter the rows out. For an answer that was cut off, set start_positions and end_positions to 0.",
)
def bad_label(block: Block) -> Found:
    not_finite = []
    for one, places in zip(block.batches, block.batch_places, strict=True):
        for name, values in one.arrays.items():
            if values.dtype.kind == "f" and values.ndim and TARGET_NAMES.search(name) and not np.isfinite(values).all():
                is_bad = ~np.isfinite(values).reshape(len(values), -1).all(1)
                not_finite += places[is_bad].tolist() if len(values) == len(places) else places.tolist()
    if not_finite and not _loss_skips_them(block, not_finite[0]):
        yield Detail(not_finite, "A label is NaN or infinite")
    if "start_positions" in block.keys and "end_positions" in block.keys:
        start, end = (
            np.concatenate([one.arrays[name].reshape(-1) for one in block.batches])
            for name in ("start_positions", "end_positions")
        )
        if len(start) == len(block.ids):
            first, stop = block.left_padding, block.left_padding + block.ids.lengths
            is_outside = (start < first) | (end >= stop) | (end < start)
            has_no_answer = (start <= 0) & (end <= 0)
            yield Detail(block.owners[is_outside & ~has_no_answer], "The answer span is not inside the row")


def _loss_skips_them(block: Block, place: int) -> bool:
    """Some losses take NaN for a label that is missing."""
    trainer = block.subject.trainer
    if trainer is None or not trainer.has_own_loss:
        return False
    rows = [block.passed[place], *block.probes.usual_step(block).rows[1:]]
    attempt = block.probes.once("NaN labels", lambda: block.probes.attempt(rows))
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
def eos_not_learned(block: Block) -> Found:
    subject = block.subject
    if block.objective == "seq2seq":
        yield _endless_decoder_labels(block)
        return
    if not subject.end_ids or subject.has_head("Classification"):  # A reward model generates nothing.
        return
    is_endless = ~any_of(block.ids, block.scored & block.is_end) & (block.target_counts > 0)
    if not block.loss_shift:  # The last label then has no token of its own.
        is_endless &= ~among(token_at(block.given_labels, -1), subject.end_ids)
    for index, turn, ids, scored in block.answers():
        has_no_stop = turn.end == len(ids) and not among(ids[turn.first :], subject.end_ids).any()
        is_endless[index] |= not scored[turn.end - 1] if turn.stopped else has_no_stop and bool(block.loss_shift)
    if is_endless.any():
        is_ignored = block.is_end & ~block.scored
        is_ignored[block.ids.rows.firsts()] = False
        yield block.owners[is_endless & (~continues_elsewhere(block) | any_of(block.ids, is_ignored))]


def _endless_decoder_labels(block: Block) -> Array:
    subject, labels = block.subject, block.decoder_targets
    has_end = any_of(labels, among(labels.values, subject.end_ids))
    has_vocabulary = hasattr(subject.tokenizer, "decode")
    if not has_vocabulary and not has_end.any() and not subject.has_head("CTC"):
        raise CannotCheck("The collator has a feature extractor, and no vocabulary. Pass tokenizer=tokenizer to audit.")
    # Transcripts for CTC have no EOS. Without ids or a model, only the rows tell them from Whisper's.
    needs_end = bool(subject.end_ids) and (block.cells > 0 or subject.is_encoder_decoder or has_end.mean() > 0.5)
    return np.asarray(block.own_labels.owners[~has_end & (labels.lengths > 0) & needs_end])


@check(
    "only_eos_scored",
    "Only the end token of an answer is scored in these rows. The answer is empty, or it has merged with the prompt.",
    "Move a space at the end of the prompt to the start of the answer. Filter out rows with an empty answer, such as a "
    "tool call that the chat template does not print.",
    objectives=["causal", "pairs"],
    unless=["truncated_targets", "misaligned_labels", "split_answer", "joined_examples", "scored_padding"],
)
def only_eos_scored(block: Block) -> Found:
    if block.has_prompt.any():
        has_words = any_of(block.ids, block.scored & ~block.is_end)
        yield block.owners[(block.target_counts > 0) & ~has_words & block.has_prompt]
    is_empty = [index for index, turn, _, _ in block.answers() if turn.stopped and turn.end - 1 == turn.first]
    yield block.owners[is_empty]


@check(
    "ignored_loss_mask",
    "These rows have a loss mask or labels that spare some tokens, but those tokens are scored.",
    "Use DataCollatorForCausalLM, which keeps your labels and obeys a mask that is named 'completion_mask'. For such a "
    "mask, pass remove_unused_columns=False to TrainingArguments.",
    objectives=["causal"],
    unless=["dropped_column", "scored_padding", "misaligned_labels"],
)
def ignored_loss_mask(block: Block) -> Found:
    present = {name for row in block.stored for name in row}
    if block.subject.setting("completion_only_loss") is False:  # That is how trl is asked to score the prompt too.
        present.discard("completion_mask")
    for name in filter(present.__contains__, (*_MASK_NAMES, "labels")):
        scored, kept = block.for_rows(block.target_counts), block.for_rows(block.ids.lengths)
        spared = IGNORED_LABEL if name == "labels" else 0
        places = [
            place
            for place, row in enumerate(block.stored)
            if block.is_traced[place]
            and kept[place] <= (length := length_of(row, name) or 0) == length_of(row, "input_ids")
            and scored[place] > length - _count(row[name], spared)
        ]
        if places and (name == "labels" or not _loss_reads(block, name, places[0])):
            yield Detail(places, f"Nothing obeys the column {name!r}")


def _count(values: object, value: int) -> int:
    return values.count(value) if type(values) is list else int(np.count_nonzero(to_numpy(values) == value))


def _loss_reads(block: Block, name: str, place: int) -> bool:
    """Whether the trainer's loss changes if the column is all ones."""
    if block.subject.trainer is None or name not in block.keys:
        return False

    def answer() -> bool:
        rows, probes = [block.passed[place]], block.probes
        attempts = probes.attempt(rows), probes.attempt(rows, {name: lambda mask: np.ones_like(to_numpy(mask))})
        return len({attempt and attempt.step and attempt.step.loss for attempt in attempts}) > 1

    return block.probes.once(("reads", name), answer)


@check(
    "padded_decoder_input",
    "These rows have -100 before a target in a decoder's labels, so the decoder sees padding in that place.",
    "Put a decoder's prompt into decoder_input_ids as well, or score it. Pad labels on the right.",
    objectives=["seq2seq"],
)
def padded_decoder_input(block: Block) -> Found:
    pad_id = block.subject.model_pad_id if block.subject.token("pad") is None else block.subject.token("pad")
    for one, places in zip(block.batches, block.batch_places, strict=True):
        labels, decoder = one.labels, one.arrays.get("decoder_input_ids")
        if labels is None or labels.shape[:-1] != places.shape or "labels_position_ids" in one.keys:
            continue
        # The decoder's input in each cell is the label of the cell before it.
        is_hidden = (labels[:, :-1] == IGNORED_LABEL) & (labels[:, 1:] != IGNORED_LABEL)
        if decoder is not None:
            is_hidden &= decoder.shape == labels.shape and decoder[:, 1:] == pad_id
        if not block.subject.has_head("CTC"):
            yield places[is_hidden.any(1)]
