"""Faults in the labels."""

from collections.abc import Iterator, Mapping

import numpy as np

from ...backends import Array, to_numpy
from ...chat.keys import MARKS, yes_or_no
from ...collators.base import Collator
from ...rows.conventions import IGNORED_LABEL, LOSS_MASKS
from ..batch_group import BatchGroup
from ..by_example import any_of, token_at
from ..collated_batch import TARGET_NAMES
from ..column_names import ROLES
from ..dataset_rows import length_of, letters, targets_of, text_of, texts_in
from ..faults import CannotCheck, Fault
from ..model_questions import Attempt
from ..printing import decoded
from ..sample import EDGE, SampledRow, sample_of
from ..word_statistics import off_the_rule
from .packing import continues_elsewhere
from .registry import Found, check, rows, targets

_MASK_NAMES = (*LOSS_MASKS, "loss_mask", "loss_masks", "assistant_mask", "response_mask", "label_mask", "labels_mask")
_HUGE_LOSS = 1e5  # A squared error of this size is out of the reach of fine-tuning.
_BROKEN = "truncated_targets misaligned_labels split_answer joined_examples missing_answer malformed_chat"


@check(rows, "rows", training_only=True)
def no_labels(group: BatchGroup) -> Found:
    """The batches of these rows have no labels, so the model gives no loss.
    Fix: Use a collator that makes labels, such as DataCollatorForCausalLM, or name your targets 'labels'."""
    # Several texts in a row are each other's targets.
    if len(group.batches[0].texts) < 2 and not any(TARGET_NAMES.search(str(name)) for name in group.keys):
        step, wants_labels = group.usual_step(), group.questions.runner.takes("labels", by_name=True)
        if group.setup.has_own_loss:
            wants_labels = step.error_type is KeyError and "label" in str(step.error)
        yield Fault(group.places if wants_labels and step.loss is None else [], f"The batch has {list(group.keys)}")


def _answers(group: BatchGroup) -> Array | None:
    return {"pairs": group.places, "rows": None}.get(group.objective, targets(group))


@check(_answers, unless="split_answer joined_examples lost_prompt")
def no_targets(group: BatchGroup) -> Found:
    """These rows have no target: all their labels are ignored, or an answer is empty.
    Fix: Check that no answer is empty or cut off, and that the labels keep it. Or filter the rows out."""
    yield Fault(group.decoder_text.owners[group.decoder_text.ids.lengths == 0], "It has no label")
    is_empty, collator = (group.target_counts == 0) & group.has_labels, group.loader.collator
    if group.objective == "masked" and getattr(collator, "mlm_probability", None) != 0:  # Chance may be the cause.
        for index in np.flatnonzero(is_empty & any_of(group.ids, ~np.isin(group.ids.values, group.setup.special_ids))):
            row = group.rows[group.owners[index]]
            is_empty[index] = isinstance(collator, Collator) and "input_ids" in row and not targets_of(row).any()
    elif group.objective == "causal":  # The last piece of a split example can be a single token.
        is_packed = group.shares_its_row | np.isin(group.owners, list(group.stored_examples))
        is_empty &= ~is_packed | (group.ids.lengths > 1)
    elif group.objective == "pairs":
        lengths = ([length_of(row, f"{side}_ids") for side in ("chosen", "rejected")] for row in group.stored)
        yield Fault([place for place, both in enumerate(lengths) if 0 in both], "An answer has no tokens")
    answered = [index for index, turns in group.chats.items() if is_empty[index] and turns[-1].stopped]
    yield group.inputs.at_ends(answered, "The row has an answer, but it is not scored", "{remake}")
    yield group.inputs.at_ends(is_empty)
    yield Fault(group.owners[is_empty], "The row has no tokens", "Filter the rows out.")


@check(targets, "tokens", "causal", "seq2seq", unless="no_targets wrong_objective")
def misaligned_labels(group: BatchGroup) -> Found:
    """The labels of these rows do not line up with their ids.
    Fix: Give one label for each token, and -100 for those that are not scored."""
    for places, labels, decoder in _decoder_batches(group):
        is_seen = ((decoder == labels) | (labels == IGNORED_LABEL)).all(1) & ((labels >= 0).sum(1) > 1)
        fix = "Leave out decoder_input_ids. The model makes them from the labels."
        yield Fault(places[is_seen], "The decoder gets each label in the cell that predicts it", fix)
        if len(firsts := set(decoder[:, 0].tolist())) > 1 and firsts.isdisjoint(group.setup.control_ids):
            yield Fault(places, "The decoder begins with a word of the target, and not with its start token", fix)
    if group.objective != "seq2seq" and not getattr(group.loader.collator, "word_labels", None):
        sizes = [{length_of(row, "labels"), length_of(row, "input_ids")} - {None} for row in group.rows]
        fix = 'For one label a word, pass word_labels="first" to the collator.' * group.inputs.has_classes
        yield Fault([at for at, both in enumerate(sizes) if len(both) > 1], "Their numbers differ", fix)
    if group.objective == "tokens":  # Labels of words that were padded to the number of tokens fill the first cells.
        counts, is_first = group.target_counts, group.ids.positions() < group.ids.spread(group.target_counts)
        is_padded = ~any_of(group.ids, group.scored != is_first) & (counts > 1) & (counts <= group.ids.lengths - 2)
        starts = group.ids.rows.starts[is_padded & np.isin(token_at(group.ids, 0), group.setup.start_ids)]
        fix = 'Store one label a word without padding, and pass word_labels="first" to the collator.'
        yield group.inputs.at(starts, "The start token has a label, and the last words have none", fix)
        yield from _shifted_tags(group)
    if group.objective == "causal":
        differs = group.scored & (group.labels.values != group.ids.values) & (group.ids.values != group.setup.pad_id)
        yield group.inputs.at(differs if group.scoring.shift in (0, 1) else group.scored, *_wrong_shift(group, differs))


def _shifted_tags(group: BatchGroup) -> Found:
    """A token tells its own tag better than it tells the tag of a neighbour."""
    tokens, labels = np.flatnonzero(group.scored)[: 2**14], group.labels.values
    errors = [
        len(off_the_rule(list(zip(np.roll(group.ids.values, shift)[tokens], labels[tokens], strict=True))))
        for shift in (0, 1, -1)
    ]
    if errors[0] > 2 * min(errors) + 16:
        fix = "Give the special tokens a label of -100, and align the other labels by word_ids."
        yield Fault(group.places, "Each tag fits the token beside it better than its own", fix)
    begins = np.isin(labels, [number for number, name in group.setup.class_names.items() if name.startswith("B-")])
    again = np.flatnonzero(begins & (labels == np.roll(labels, 1)))[:64]
    inside = [at for at in again if decoded(group.setup.tokenizer, group.ids.values[at - 1 : at + 1]).strip().isalpha()]
    yield group.inputs.at(inside, "A later piece of a word begins an entity again", "Give it the I- tag, or -100.")


def _wrong_shift(group: BatchGroup, differs: Array) -> tuple[str, str]:
    """The cause, and its fix."""
    trainer, shift = group.setup.trainer, group.scoring.shift
    if group.scoring.source == "shift_labels":
        return "shift_labels are not the next tokens", "Give each cell the id of the token after it."
    if not shift and trainer is not None and trainer.args.label_smoothing_factor and not trainer.has_own_loss:
        cause = "With label smoothing, Trainer shifts the labels only for the model classes that it knows"
        return cause, "Set label_smoothing_factor=0, or smooth the labels in a compute_loss_func that shifts them."
    if shift != 1:
        cause = f"The loss shifts the labels by {shift} tokens, and not by one"
        return cause, "In the loss, compare logits[:, :-1] with labels[:, 1:]."
    if 2 * (differs & (group.labels.values == np.roll(group.ids.values, -1))).sum() > differs.sum():
        return "The labels are shifted already, and the loss shifts them again", "Make the labels a copy of the ids."
    fix = "Join the prompt and the answer in input_ids. Make the labels a copy of them, with -100 for the prompt."
    return "The labels are other tokens than the ids, and a causal model needs the same", fix


def _decoder_batches(group: BatchGroup) -> Iterator[tuple[Array, Array, Array]]:
    """The places, the labels and the decoder's ids of each batch. By default, those ids are the labels before them."""
    for one, places in zip(group.batches, group.batch_places, strict=True) if group.objective == "seq2seq" else ():
        if (labels := one.labels) is not None and labels.shape[:-1] == places.shape:
            decoder = one.arrays.get("decoder_input_ids", np.pad(labels[:, :-1], ((0, 0), (1, 0)), constant_values=-1))
            if decoder.shape == labels.shape and "labels_position_ids" not in one.keys and group.setup.head != "ctc":
                yield places, labels, decoder


def _masked_by_others(group: BatchGroup) -> Array | None:
    """Our own objectives, such as masked diffusion, mask in other ways on purpose."""
    return None if isinstance(group.loader.collator, Collator) else targets(group)


@check(_masked_by_others, "masked", unless="no_targets wrong_objective scored_padding", sampled=True)
def bad_masking(group: BatchGroup) -> Found:
    """These rows are not masked as a masked language model needs it.
    Fix: Use DataCollatorForLanguageModeling, with the model's own tokenizer and an mlm_probability near 0.15."""
    setup, text, mask = group.setup, group.inputs, group.setup.token("mask")
    labels, is_word = text.labels[group.scored], ~np.isin(group.original_ids.values, setup.special_ids)
    shown, counts = np.unique(group.ids.values[group.scored], return_counts=True)
    share = group.scored[is_word].mean() if is_word.sum() > 500 else 0.15
    if (labels == mask).sum() > max(0.03 * len(labels), 2):
        yield text.at(text.labels == mask, "The target is the mask token", "Copy the labels before you mask the ids.")
    elif 2 * (is_visible := group.scored & (text.labels == group.ids.values)).sum() > len(labels) > 16:
        fix = "Score only the tokens that you mask, as DataCollatorForLanguageModeling does with mlm=True."
        yield text.at(is_visible, "Most targets are not masked", fix)
    elif np.isin(labels, setup.start_ids).sum() > max(0.05 * len(group.ids), 2):
        yield text.at(np.isin(text.labels, setup.start_ids), "Special tokens are targets")
    elif not 0.03 < share < 0.7 and not group.setup.has_own_loss and "perm_mask" not in group.keys:
        yield Fault(group.places, f"{share:.1%} of the tokens are targets")
    elif len(labels) > 16 and 2 * counts.max() > len(labels) and mask not in (None, other := shown[counts.argmax()]):
        yield text.at(group.scored & (group.ids.values == other), f"The id {other} masks, and not the mask token")


@check(targets, "seq2seq")
def padded_decoder_input(group: BatchGroup) -> Found:
    """These rows have -100 before a target in a decoder's labels, so the decoder sees padding in that place.
    Fix: Put a decoder's prompt into decoder_input_ids as well, or score it. Pad labels on the right."""
    pads = [one for one in (IGNORED_LABEL, group.setup.model_pad_id, group.setup.pad_id) if one is not None]
    for places, labels, decoder in _decoder_batches(group):
        is_hidden = (labels[:, :-1] == IGNORED_LABEL) & (labels[:, 1:] != IGNORED_LABEL) & np.isin(decoder[:, 1:], pads)
        yield Fault(places[is_hidden.any(1)])


@check(lambda group: rows(group) if group.class_columns else None)
def bad_label(group: BatchGroup) -> Found:
    """These rows have a label that is not finite or not in the range of the loss, or an answer span outside the row.
    Fix: Filter the rows out."""
    for name in group.class_columns:
        values = np.concatenate([one.arrays[name].reshape(len(one.rows), -1) for one in group.batches], dtype=float)
        is_nan, is_large = ~np.isfinite(values).all(1), ((values > 1) | (values < 0) & (values != IGNORED_LABEL)).any(1)
        is_large |= values.sum(1) > 1
        # Some losses take NaN for a label that is missing.
        if is_nan.any() and not (group.setup.has_own_loss and _step(group, int(is_nan.argmax())).error is None):
            yield Fault(group.places[is_nan], "A label is NaN or infinite")
        if is_large.any() and group.setup.runner is not None and not len(group.out_of_range):
            step = _step(group, int((np.abs(np.nan_to_num(values) - 0.5).max(1) * is_large).argmax()))
            if step.misuse is not None and step.misuse.is_of_a_label:
                yield Fault(group.places[is_large], step.misuse.cause, step.misuse.fix)
            elif (step.loss or 0) > _HUGE_LOSS and group.loader.is_training:
                cause = f"A label is so far from the model's outputs that the loss is {step.loss:,.0f}"
                fix = "Scale the labels to a size near 1, and filter out those that stand for a missing value."
                yield Fault(group.places[(values**2 > _HUGE_LOSS).any(1)], cause, fix)
    if {"start_positions", "end_positions"} <= set(group.class_columns) and len(group.ids) == len(group.rows):
        start, end, left = group.class_column("start_positions"), group.class_column("end_positions"), group.padding[0]
        is_outside = (start < left) | (end >= left + group.ids.lengths) | (end < start)
        fix = "Count the span in tokens, from the row's first cell. If the answer was cut off, set both positions to 0."
        yield Fault(group.owners[is_outside & ((start > 0) | (end > 0))], "The answer span is not inside the row", fix)


def _step(group: BatchGroup, place: int) -> Attempt:
    given, usual = [group.passed[place]], group.usual_step()
    return group.questions.once("odd label", lambda: group.questions.attempt(given + usual.rows[1:]) or usual)


@check(targets, "causal", "pairs", "seq2seq", unless=f"{_BROKEN} wrong_objective wrong_tokenizer", training_only=True)
def eos_not_learned(group: BatchGroup) -> Found:
    """The end token of a text or an answer is missing or not scored in these rows, so the model does not learn to stop.
    Fix: End each text with tokenizer.eos_token_id, after any truncation."""
    setup, text, goes_on = group.setup, group.outputs, continues_elsewhere(group)
    is_endless = any_of(text.ids, text.labels != IGNORED_LABEL) & ~any_of(text.ids, np.isin(text.labels, setup.end_ids))
    if group.objective == "seq2seq" and not group.cells and not setup.is_encoder_decoder:
        if not hasattr(setup.tokenizer, "decode") and is_endless.all() and setup.head != "ctc":
            raise CannotCheck("The collator has a feature extractor, and no vocabulary. Pass tokenizer=tokenizer.")
        is_endless &= is_endless.mean() < 0.5  # Transcripts for CTC have no EOS, and Whisper's have.
    if not setup.end_ids or setup.classifies:  # A reward model generates nothing.
        return
    for start, turn, ids, scored in group.answers():
        if turn.stopped and not scored[turn.end - 1]:
            yield text.at([start + turn.end - 1], "The end token of an answer is not scored", "{remake}")
        elif turn.end == len(ids) and group.scoring.shift and not np.isin(ids[turn.first :], setup.end_ids).any():
            yield text.at_ends(~goes_on & (group.ids.rows.starts == start), "The last answer has no end token")
    if text is group.inputs and is_endless.any():
        if not group.scoring.shift:  # The last label then has no token of its own.
            is_endless &= ~np.isin(token_at(group.given_labels, -1), setup.end_ids)
        is_ignored = group.is_end & np.roll(group.scored, 1) & group.ids.spread(is_endless)
        fix = "Make the labels from the rows' lengths, as DataCollatorForCausalLM does, and not from the pad id."
        yield text.at(is_ignored & (group.ids.positions() > 0), "The end token is not scored", fix)
    yield text.at_ends(is_endless & ~goes_on, "No end token is among the targets")


@check(targets, "causal", "pairs", "seq2seq", unless=f"{_BROKEN} scored_padding")
def only_eos_scored(group: BatchGroup) -> Found:
    """An answer in these rows is empty or has merged with the prompt, so only its end token is scored.
    Fix: Filter out rows with an empty answer. If the prompt ends with a space, move it to the answer's start."""
    setup, text = group.setup, group.outputs
    fix = "Filter out the rows with an empty answer, or with a tool call that the chat template does not print."
    for start, turn, ids, _ in group.answers():
        if turn.stopped and setup.is_blank(ids[turn.first : turn.end]):
            yield text.at([start + turn.first], "The answer is empty", fix)
    counts = text.ids.rows.sum(text.labels != IGNORED_LABEL) * (text is not group.inputs or group.has_prompt)
    for index in np.flatnonzero((counts > 0) & (counts <= 3)).tolist():
        own = text.labels[text.ids.rows.starts[index] : text.ids.rows.ends[index]]
        yield text.at_ends([index] * setup.is_blank(own[~np.isin(own, [IGNORED_LABEL, *setup.start_ids])]))


@check(targets, "causal", unless="dropped_column scored_padding misaligned_labels")
def ignored_loss_mask(group: BatchGroup) -> Found:
    """These rows have a loss mask or labels that spare some tokens, but those tokens are scored.
    Fix: Use DataCollatorForCausalLM, which keeps your labels and obeys a mask that is named 'completion_mask'."""
    present, trainer, scoring = {name for row in group.stored for name in row}, group.setup.trainer, group.scoring
    if group.setup.has_own_loss and not scoring.is_traced:
        raise CannotCheck("The gradient of the loss does not follow the batch's labels or masks. Check it yourself.")
    present -= {"completion_mask"} if trainer is not None and trainer.ignores_completion_mask else set()
    arrays, shape = group.batches[0].arrays.values(), getattr(group.batches[0].ids, "shape", None)
    if group.setup.has_own_loss and any(one.shape == shape and (one % 1).any() for one in arrays):
        present = set()  # The loss gets weights, so it may score a prompt a little on purpose.
    scored, kept = group.for_rows(group.target_counts), group.for_rows(group.ids.lengths)
    for name in filter(present.__contains__, (*_MASK_NAMES, "labels")):
        spared = IGNORED_LABEL if name == "labels" else 0
        is_by_the_loss = group.setup.has_own_loss and not {name, "labels"}.isdisjoint({*group.keys} - {scoring.source})
        for place, row in enumerate(group.stored):
            length = length_of(row, name) or 0
            is_comparable = group.is_traced[place] and kept[place] <= length == length_of(row, "input_ids")
            if is_comparable and scored[place] > np.count_nonzero(to_numpy(row[name]) != spared):
                yield Fault([place], f"Nothing obeys the column {name!r}", "Apply it in your loss." * is_by_the_loss)
    if group.is_first:
        places = [row.place for row in sample_of(group) if _scores_a_spared_message(group, row)]
        fix = "Make the rows with tokenize_chats, which obeys the marks."
        yield Fault(places, "A message that the record marks as not to be trained is scored", fix)


def _scores_a_spared_message(group: BatchGroup, row: SampledRow) -> bool:
    for messages in (one for one in row.record.values() if isinstance(one, list)):
        spared = texts_in({"": list(filter(_is_spared, messages))})
        if answers := [letters(text) for path, text in spared if ROLES.get(path[1]) == "assistant"]:
            labels = group.inputs.labels[group.ids.spread(group.owners) == row.place]
            scored = group.setup.letters(labels[labels != IGNORED_LABEL])
            others = letters(text_of({"": [one for one in messages if not _is_spared(one)]}, ""))
            if any(text[EDGE:] and text not in others and text in scored for text in answers):
                return True
    return False


def _is_spared(message: object) -> bool:
    return isinstance(message, Mapping) and any(yes_or_no(message.get(mark)) is False for mark in MARKS)
