"""Faults that show when the batch meets the model."""

import collections
import re
from collections.abc import Iterator

import numpy as np

from ...backends import Array, to_numpy
from ...layout.unpacking import unpack_batch
from ...models.facts import text_config, uses_flash_attention
from ...models.probe import ordinary_tokens, reaches
from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..collated_batch import as_numbers
from ..dataset_rows import columns_of, example_lengths
from ..faults import CannotCheck, Fault
from ..scoring import predicts_next
from ..shown_examples import padding_id
from .padding import joined_rows
from .registry import Found, check, rows, targets

_KEYS_WITHOUT_BOUNDARIES = {"input_ids", "attention_mask", "labels", "token_type_ids", "seq_lengths"}
_POOLING_HEADS = ("sequence", "choice")
_FOR_THE_LOSS = re.compile("label|num_items_in_batch|p_mask|logits_to_keep")
_MOST_FAILED_STEPS = 64
_EXPLAINED = "bad_id bad_label no_labels no_targets misaligned_labels packed_classification wrong_pad_token"


def rows_with_several_examples(group: BatchGroup) -> Array:
    """The places of the rows whose examples stand beside others in a row of the batch."""
    flat = [part.places for part in group.parts if len(part.text.found.counts) == 1 < len(part.places)]
    return np.unique(np.concatenate([group.owners[group.shares_its_row], joined_rows(group), *flat])).astype(np.int64)


@check(rows)
def packed_classification(group: BatchGroup) -> Found:
    """These rows are packed, but the model gives one output for a whole row of the batch.
    Fix: Pad instead: leave out padding_free and the packing. collatekit.unpad(model) saves the work on the padding."""
    if group.setup.head in _POOLING_HEADS:
        yield Fault(rows_with_several_examples(group))


@check(rows)
def leak(group: BatchGroup) -> Found:
    """The examples in these rows attend to other examples.
    Fix: Use a collator of collatekit with model=model, which finds what keeps the examples apart. Or pad instead."""
    places, setup = rows_with_several_examples(group), group.setup
    if not len(places) or setup.head in _POOLING_HEADS:
        return
    if setup.is_encoder_decoder:
        yield Fault(places, "The decoder attends to the whole row of the encoder")
    elif _KEYS_WITHOUT_BOUNDARIES.issuperset(group.keys) and not group.shares_its_row.any() and setup.runner is None:
        yield Fault(places, "Nothing in the batch marks where an example begins")
    elif uses_flash_attention(setup.config) and "cu_seq_lens_q" not in group.keys and len(group.parts[0].text.ids) > 1:
        yield Fault(places, "FlashAttention finds positions that restart only in a batch of one row")
    elif len(safe := np.setdiff1d(places, group.out_of_range)):
        yield Fault(places if group.questions.once("leak", lambda: _leaks(group, safe)) else [])


def _leaks(group: BatchGroup, places: Array) -> bool:
    """Whether other tokens in the first example of each row change the outputs of the examples after it."""
    questions, setup, runner = group.questions, group.setup, group.questions.runner
    # Some leaks show only in a batch of several rows.
    count = min(max(len(one.rows) for one in group.batches), 2 if group.stored_examples else 4)
    if (small := questions.small_batch([group.passed[at] for at in np.resize(places, count)], True)) is None:
        raise CannotCheck("The rows are too long to run, and cannot be shortened. Audit a few short rows.")
    first, batch = columns_of(small[0][0]), small[1]
    found = unpack_batch({**batch, "seq_lengths": None}, padding_id(setup.tokenizer, batch))
    cells, row_numbers = found.cells(), found.row_numbers()
    later = cells.spread(np.append(False, row_numbers[1:] == row_numbers[:-1]))
    if not later.any():  # The batch does not show the boundaries, so they come from the first row.
        start = (example_lengths(first) or [len(first["input_ids"])])[0]
        later = (cells.positions() >= start) & cells.spread(row_numbers == 0)
    with questions.running(batch) as step:
        given = {name: value for name, value in step.inputs().items() if not _FOR_THE_LOSS.search(name)}
        inputs = {name: one for name, one in given.items() if name in (*batch, "use_cache") or hasattr(one, "shape")}
        checkpoints = getattr(runner.model, "is_gradient_checkpointing", False)
        checkpoints |= setup.trainer is not None and setup.trainer.checkpoints
        inputs |= {"use_cache": False} if checkpoints and group.loader.is_training else {}  # as in training mode
        ids = inputs["input_ids"] = to_numpy(inputs["input_ids"])
        numbers = np.arange(ids.size).reshape(ids.shape)
        is_first, is_later = np.isin(numbers, cells.values[~later]), np.isin(numbers, cells.values[later])
        if ids.shape != np.shape(batch["input_ids"]) or not later.any():
            raise CannotCheck("No short batch with two examples in a row could be made. Audit a few short rows.")
        # Prompt tuning puts tokens before each row.
        if (outputs := runner.outputs(inputs)).shape[:2] != ids.shape or not np.isfinite(outputs[is_later]).all():
            raise ValueError(f"The outputs, of the shape {outputs.shape}, have no finite value for each token")
        changed = is_first & ~np.isin(ids, setup.placeholder_ids)
        return reaches(runner, ordinary_tokens(runner, setup.tokenizer), inputs, outputs, changed, is_later)


@check(rows, unless="leak packed_classification")
def unsuitable_packing(group: BatchGroup) -> Found:
    """The way in which the collator packs these rows does not suit the trainer's model or its arguments.
    Fix: Follow the advice in the message."""
    if group.loader.packing_problem is not None:
        yield Fault(rows_with_several_examples(group), group.loader.packing_problem)


@check(targets, "causal", "masked", "seq2seq")
def wrong_objective(group: BatchGroup) -> Found:
    """The labels of these rows do not suit the model.
    Fix: Use DataCollatorForCausalLM for a causal model, and mask tokens for a model that sees the whole row."""
    setup, is_causal = group.setup, group.objective == "causal"
    # With these inputs, a model attends in both directions only within its prompt, or as its mask says.
    is_prefix_model = "token_type_ids" in group.keys and text_config(setup.config) is not setup.config
    if group.objective == "seq2seq":
        if predicts_next(group.loader.collator) and setup.is_encoder_decoder:
            fix = "Give the targets as labels, and use DataCollatorForSeq2Seq."
            yield Fault(group.places, "The encoder sees the tokens that the decoder has to predict", fix)
    elif is_prefix_model or "perm_mask" in group.keys or (setup.has_own_loss and not is_causal):
        return
    elif group.questions.is_causal() != is_causal:
        cause, fix = "sees the tokens that it predicts", "Use DataCollatorForLanguageModeling with mlm=True."
        if not is_causal:
            cause, fix = "cannot see the tokens after a mask", "Use DataCollatorForCausalLM."
        fix = "Load the model with is_decoder=True." if is_causal and setup.generates else fix
        yield Fault(group.places, f"{group.questions.runner.name} {cause}", fix)
    for batch, _, labels, places, *_ in group.parts if is_causal else ():
        sees_next = batch.sees_next
        if sees_next is not None and labels is not None and (sees_next & (labels[:, 1:] != IGNORED_LABEL)).any():
            yield Fault(places, "The attention mask shows a token the one that it predicts", "Hide the later tokens.")


@check(rows, unless=f"{_EXPLAINED} missing_media")
def failed_step(group: BatchGroup) -> Found:
    """The model or the loss raises an error on these rows, or the loss is not finite. Only some rows are tried.
    Fix: Follow the error. Remove columns that the model should not get, and filter out rows that it cannot take."""
    questions = group.questions
    inputs = [name for name in map(str, group.keys) if "label" not in name and "mask" not in name]
    if not group.loader.is_training and group.objective == "rows":  # Without labels, evaluation computes no loss.
        return
    if group.setup.trainer is None and not any(questions.runner.takes(name, by_name=True) for name in inputs):
        raise CannotCheck("The model does not take these batches. Call audit(trainer), which runs its loss.")
    if (usual := group.usual_step()).error is not None:
        yield Fault(group.places, usual.error)
        return
    # A model fails on what is too long, too large or too small, so each group's new extremes are tried.
    passed: dict[object, float] = questions.once("extremes that passed", dict)
    errors: dict[int, str | None] = questions.once("errors of steps", dict)
    for measure, values in _measures(group):
        for place in sorted(values.keys() - set(group.out_of_range), key=values.__getitem__, reverse=True):
            if values[place] <= passed.get(measure, -np.inf) or sum(map(bool, errors.values())) >= _MOST_FAILED_STEPS:
                break
            if (number := int(group.numbers[place])) not in errors:
                errors[number] = (questions.attempt([group.passed[place], *usual.rows[1:]]) or usual).error
            if error := errors[number]:
                yield Fault([place], error)
            else:
                passed[measure] = values[place]


def _measures(group: BatchGroup) -> Iterator[tuple[object, dict[int, float]]]:
    """Numbers that describe the rows, by their places. Each comes twice, so that its smallest value is tried too."""
    measures: dict[object, dict[int, float]] = collections.defaultdict(dict)
    measures["tokens"] = dict(enumerate(group.for_rows(group.ids.lengths).tolist()))
    measures["targets"] = dict(zip(group.outputs.owners.tolist(), group.outputs.ids.lengths.tolist(), strict=True))
    placeholders = group.for_rows(group.ids.rows.sum(np.isin(group.ids.values, group.setup.placeholder_ids)))
    # The ids, their mask and labels for tokens are compared with the model's sizes by other checks.
    known = {"input_ids", "position_ids", "seq_lengths", *["labels"] * (group.objective != "classes")}
    for name in (name for name in {*map(str, group.keys), "label"} - known if "mask" not in name):
        for place, row in enumerate(group.rows):
            if (values := as_numbers(name, row.get(name))) is not None and values.size:
                ends = [np.isfinite(values).all()] if values.dtype.kind == "f" else [values.min(), values.max()]
                # Correct rows have about the same number of placeholders for each pixel.
                for index, value in enumerate([values.size, placeholders[place] / values.size, *ends]):
                    measures[name, index][place] = float(value)
    for measure, by_place in measures.items():
        yield from (((measure, sign), {place: sign * value for place, value in by_place.items()}) for sign in (1, -1))
