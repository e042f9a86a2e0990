"""Faults that show when the batch meets the model."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...backends import Array, to_numpy
from ...layout.unpacking import unpack_batch
from ...models.facts import text_config, uses_flash_attention
from ...models.probe import reaches
from ...rows.conventions import IGNORED_LABEL
from ...rows.values import first_leaf, is_sequence
from ..batch_group import BatchGroup
from ..by_example import among
from ..dataset_rows import columns_of, example_lengths, is_packed
from ..failures import CannotCheck
from ..objective import predicts_next
from ..shown_examples import padding_id
from .padding import joined_rows
from .registry import Detail, Found, check

_KEYS_WITHOUT_BOUNDARIES = {"input_ids", "attention_mask", "labels", "token_type_ids", "seq_lengths"}
_POOLING_HEADS = ("sequence", "choice")
_MOST_FAILED_STEPS = 64


def rows_with_several_examples(group: BatchGroup) -> Array:
    """The places of the rows whose examples stand beside others in a row of the batch."""
    flat = [part.places for part in group.parts if len(part.text.found.counts) == 1 < len(part.places)]
    return np.unique(np.concatenate([group.owners[group.shares_its_row], joined_rows(group), *flat])).astype(np.int64)


@check(
    "packed_classification",
    "These rows are packed, but the model gives one output for a whole row of the batch.",
    "Pad instead: leave out padding_free and the packing. collatekit.unpad(model) saves the work on the padding.",
)
def packed_classification(group: BatchGroup) -> Found:
    if group.setup.head in _POOLING_HEADS:
        yield rows_with_several_examples(group)


@check(
    "leak",
    "The examples in these rows attend to other examples.",
    "Use a collator of collatekit with model=model, which finds what keeps the examples apart. Or pad instead.",
)
def leak(group: BatchGroup) -> Found:
    places, setup = rows_with_several_examples(group), group.setup
    if not len(places) or setup.head in _POOLING_HEADS:
        return
    if setup.is_encoder_decoder:
        yield Detail(places, "The decoder attends to the whole row of the encoder")
    elif _KEYS_WITHOUT_BOUNDARIES.issuperset(group.keys) and not group.shares_its_row.any() and setup.runner is None:
        yield Detail(places, "Nothing in the batch marks where an example begins")
    elif uses_flash_attention(setup.config) and "cu_seq_lens_q" not in group.keys and len(group.parts[0].text.ids) > 1:
        yield Detail(places, "FlashAttention finds positions that restart only in a batch of one row")
    else:
        safe = np.setdiff1d(places, group.out_of_range)
        if len(safe) and group.questions.once("leak", lambda: _leaks(group, safe)):
            yield places


def _leaks(group: BatchGroup, places: Array) -> bool:
    """Whether other tokens in the first example of each row change the outputs of the examples after it."""
    questions = group.questions
    with questions.running() as runner:
        # Some leaks show only in a batch of several rows.
        count = min(max(len(one.rows) for one in group.batches), 2 if group.stored_examples else 4)
        small = questions.small_batch([group.passed[place] for place in np.resize(places, count)], always_shorten=True)
        if small is None:
            raise CannotCheck("The rows are too long to run, and cannot be shortened. Audit a few short rows.")
        rows, batch = small
        inputs = questions.model_inputs(batch)
        ids = inputs["input_ids"] = to_numpy(inputs["input_ids"])
        is_first, is_later = _first_and_later_examples(group, rows, batch)
        if is_first.shape != ids.shape or not is_later.any():
            raise CannotCheck("No short batch with two examples in a row could be made. Audit a few short rows.")
        outputs = runner.outputs(inputs)
        if outputs.shape[:2] != ids.shape:  # Prompt tuning puts tokens before each row.
            raise ValueError(f"The model gives outputs of the shape {outputs.shape} for ids of the shape {ids.shape}.")
        if not np.isfinite(outputs[is_later]).all():
            raise ValueError("The model's outputs are not finite.")
        changed = is_first & ~among(ids, group.setup.placeholder_ids)
        return reaches(runner, questions.tokens, inputs, outputs, changed, is_later)


def _first_and_later_examples(group: BatchGroup, rows: list[Any], batch: Mapping[str, Any]) -> tuple[Array, Array]:
    """For each cell, whether it is in the first example of its row, and whether it is in a later one."""
    found = unpack_batch({**batch, "seq_lengths": None}, padding_id(group.setup.tokenizer, batch))
    shape, cells = np.shape(batch["input_ids"]), found.cells()
    if max(found.counts) > 1:
        row_numbers = found.row_numbers()
        is_later = cells.spread(np.append(False, row_numbers[1:] == row_numbers[:-1]))
    else:  # The batch does not show the boundaries, so they come from the rows.
        first = columns_of(rows[0])
        is_later = cells.positions() >= (example_lengths(first)[0] if is_packed(first) else len(first["input_ids"]))
        if len(rows) == len(cells):
            is_later &= cells.spread(np.arange(len(cells)) == 0)
    marks = np.zeros((2, *shape), bool)
    marks.reshape(2, -1)[is_later.astype(int), cells.values] = True
    return marks[0], marks[1]


@check(
    "unsuitable_packing",
    "The way in which the collator packs these rows does not suit the trainer's model or its arguments.",
    "Follow the advice in the message.",
    unless=["leak", "packed_classification"],
)
def unsuitable_packing(group: BatchGroup) -> Found:
    if group.loader.packing_problem is not None:
        yield Detail(rows_with_several_examples(group), group.loader.packing_problem)


@check(
    "wrong_objective",
    "The labels of these rows do not suit the model. A causal model needs labels for the next token, and a model that "
    "sees the whole row needs masked tokens.",
    "Use DataCollatorForCausalLM for a causal model, DataCollatorForLanguageModeling for a masked one, and "
    "DataCollatorForSeq2Seq for an encoder-decoder. A mask of your own for a causal model must hide later tokens.",
    objectives=["causal", "masked", "seq2seq"],
)
def wrong_objective(group: BatchGroup) -> Found:
    setup = group.setup
    if group.objective == "seq2seq":
        if predicts_next(group.loader.collator) and setup.is_encoder_decoder:
            yield Detail(group.places, "The encoder sees the tokens that the decoder has to predict")
        return
    # With these inputs, a model attends in both directions only within its prompt, or as its mask says.
    is_prefix_model = "token_type_ids" in group.keys and text_config(setup.config) is not setup.config
    has_own_loss = setup.trainer is not None and setup.trainer.has_own_loss
    if is_prefix_model or "perm_mask" in group.keys or (has_own_loss and group.objective == "masked"):
        return
    if group.questions.is_causal() != (group.objective == "causal"):
        sees = (
            "cannot see the tokens after a mask" if group.objective == "masked" else "sees the tokens that it predicts"
        )
        yield Detail(group.places, f"{group.questions.runner.name} {sees}")
        return
    has_own_mask = group.objective == "causal" and group.batches[0].has_square_mask
    if has_own_mask and group.questions.once("sees its targets", lambda: _sees_its_targets(group)):
        yield Detail(group.places, "The batch's attention mask lets a token see the token that it predicts")


def _sees_its_targets(group: BatchGroup) -> bool:
    """Whether the last target of a batch affects the outputs that predict it."""
    questions = group.questions
    small = questions.small_batch(group.usual_step().rows, always_shorten=True)
    if small is None:
        return False
    with questions.running() as runner:
        inputs = questions.model_inputs(small[1])
        ids = inputs["input_ids"] = to_numpy(inputs["input_ids"])
        targets = np.flatnonzero(to_numpy(small[1]["labels"]).ravel() != IGNORED_LABEL)[-1:]
        cells = np.arange(ids.size).reshape(ids.shape)
        is_target, is_before = np.isin(cells, targets), np.isin(cells, targets - 1)
        return reaches(runner, questions.tokens, inputs, runner.outputs(inputs), is_target, is_before)


@check(
    "failed_step",
    "The model or the loss raises an error on these rows, or the loss is not finite. Only some rows are tried.",
    "Follow the error. Remove columns that the model should not get, and filter out rows that it cannot take.",
    unless=[
        "bad_id",
        "bad_label",
        "no_labels",
        "no_targets",
        "misaligned_labels",
        "packed_classification",
        "wrong_pad_token",
        "missing_media",
    ],
)
def failed_step(group: BatchGroup) -> Found:
    questions = group.questions
    if not group.loader.is_training and group.objective == "none":  # Without labels, evaluation computes no loss.
        return
    if group.setup.trainer is None and not any(questions.runner.takes(name, by_name=True) for name in _inputs(group)):
        raise CannotCheck(
            "The model does not take these batches as they are. Call audit(trainer), which runs its loss."
        )
    usual = group.usual_step()
    if usual.error is not None:
        yield Detail(group.places, usual.error)
        return
    # A model fails on what is too long, too large or too small, so each group's new extremes are tried.
    passed: dict[object, float] = questions.once("extremes that passed", dict)
    errors: dict[int, str | None] = questions.once("errors of steps", dict)
    unsafe = set(group.out_of_range.tolist())
    for measure, values in _measures(group):
        for place in sorted(values.keys() - unsafe, key=values.__getitem__, reverse=True):
            if values[place] <= passed.get(measure, -np.inf):
                break
            number = int(group.numbers[place])
            if number not in errors:
                if sum(map(bool, errors.values())) >= _MOST_FAILED_STEPS:
                    return
                attempt = questions.attempt([group.passed[place], *usual.rows[1:]])
                errors[number] = attempt and attempt.error
            if (error := errors[number]) is None:
                passed[measure] = values[place]
                break
            yield Detail([place], error)


def _inputs(group: BatchGroup) -> list[str]:
    return [str(name) for name in group.keys if "label" not in str(name) and "mask" not in str(name)]


def _measures(group: BatchGroup) -> Iterator[tuple[object, dict[int, float]]]:
    """Numbers that describe the rows, by their places. Each comes twice, so that its smallest value is tried too."""
    measures: dict[object, dict[int, float]] = collections.defaultdict(dict)
    measures["tokens"] = dict(enumerate(group.for_rows(group.ids.lengths).tolist()))
    measures["targets"] = dict(
        zip(group.own_labels.owners.tolist(), group.decoder_targets.lengths.tolist(), strict=True)
    )
    placeholders = group.for_rows(group.ids.rows.sum(among(group.ids.values, group.setup.placeholder_ids)))
    # The ids, their mask and labels for tokens are compared with the model's sizes by other checks.
    known = {
        "input_ids",
        "attention_mask",
        "position_ids",
        "seq_lengths",
        *(["labels"] * (group.objective != "classes")),
    }
    names = [name for name in {*group.keys, "label"} - known if "mask" not in str(name)]
    for place, row in enumerate(group.rows):
        media_size = 0
        for name in names:
            if (values := _numbers(row.get(name))) is not None and values.size:
                largest, smallest = float(values.max()), float(values.min())
                if values.dtype.kind == "f":
                    measures[name, "is not finite"][place] = float(not np.isfinite(largest - smallest))
                    media_size += values.size if values.ndim > 1 else 0
                else:
                    measures[name, "largest"][place], measures[name, "smallest"][place] = largest, smallest
                for axis, size in enumerate(values.shape):
                    measures[name, axis][place] = size
        if media_size:  # Correct rows have about the same number of placeholders for each pixel.
            measures["placeholders"][place] = placeholders[place] / media_size
    for measure, values_by_place in measures.items():
        yield (measure, "up"), values_by_place
        yield (measure, "down"), {place: -value for place, value in values_by_place.items()}


def _numbers(value: object) -> Array | None:
    if (
        value is None
        or isinstance(value, Mapping)
        or (is_sequence(value) and isinstance(first_leaf(value), (str, dict)))
    ):
        return None
    try:
        array = to_numpy(value)
    except ValueError:  # lists of different lengths
        return None
    return array if array.dtype.kind in "biuf" else None
