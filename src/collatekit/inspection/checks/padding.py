"""Faults in the padding and the positions."""

import numpy as np

from ...backends import Array
from ...models.probe import ModelProbe
from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..by_example import any_of, runs_at_ends, token_at
from ..failures import CannotCheck
from .registry import Detail, Found, check

# Where the pad token is also EOS, only a run of it is padding. Blocks of joined documents have runs of empty ones.
_SHORTEST_RUN, _SHORTEST_RUN_IN_BLOCKS = 3, 8


def _is_padding(group: BatchGroup, runs: Array) -> Array:
    """For runs of the pad token at one end of the examples, which of them are padding."""
    if not group.setup.pad_is_also_a_token:
        return runs > 0
    if group.is_cut_into_blocks:
        return runs >= _SHORTEST_RUN_IN_BLOCKS
    return runs > 1 if runs.max(initial=0) >= _SHORTEST_RUN else runs < 0


@check(
    "scored_padding",
    "Padding is scored in these rows.",
    "Tokenize without padding and let DataCollatorForCausalLM or DataCollatorForSeq2Seq pad, or set the labels to -100 "
    "wherever there is padding.",
    objectives=["tokens", "masked", "causal", "seq2seq", "pairs"],
)
def scored_padding(group: BatchGroup) -> Found:
    setup, pad_id = group.setup, group.setup.token("pad")
    for part, padded_labels in zip(group.parts, group.label_arrays, strict=True):
        found = part.text.found
        if padded_labels is not None and found.present is not None:
            is_scored = (padded_labels.ravel() != IGNORED_LABEL) > found.present
            if is_scored.any():
                yield part.owners[is_scored.reshape(len(found.counts), -1).any(1)[found.row_numbers()]]
    if pad_id is None or group.objective == "tokens":
        return
    if group.objective == "seq2seq":
        labels, owners = group.decoder_targets, group.own_labels.owners
    else:
        labels, owners = group.given_labels, group.owners
    is_pad = labels.values == pad_id
    if not setup.pad_is_also_a_token:
        yield owners[any_of(labels, is_pad)]
    elif is_pad.any():
        for runs in runs_at_ends(labels, is_pad):
            yield owners[_is_padding(group, runs)]


@check(
    "attended_padding",
    "The tokens of these rows attend to padding.",
    "Give the model an attention_mask that is 0 on the padding. Store rows as dicts without padding, and let the "
    "collator pad them.",
    unless=["scored_padding", "wrong_pad_token"],
)
def attended_padding(group: BatchGroup) -> Found:
    left, right = group.pad_runs
    if not all(part.text.hides_padding for part in group.parts):
        is_open = group.for_examples([not part.text.hides_padding for part in group.parts])
        left, right = left + is_open * group.left_padding, right + is_open * group.right_padding
    yield group.owners[_is_padding(group, left)]
    # No token of a causal model sees the padding on its right.
    if (on_the_right := _is_padding(group, right)).any() and not _is_causal(group):
        yield group.owners[on_the_right]


@check(
    "hidden_end_token",
    "The attention mask hides an end token in the middle of these rows, because it is also the pad token. The model "
    "will see that token at inference.",
    "Make the attention_mask from the rows' lengths, as DataCollatorForCausalLM does, and not by comparing the ids "
    "with the pad id.",
    objectives=["causal", "pairs"],
)
def hidden_end_token(group: BatchGroup) -> Found:
    if any(part.text.hidden_ends is not None for part in group.parts):
        hidden = group.tokens((part.text.hidden_ends for part in group.parts), 0)
        # An example's last token predicts nothing, so it does not matter what it sees.
        yield group.owners[hidden.rows.sum(hidden.values) > token_at(hidden, -1)]


def _is_causal(group: BatchGroup) -> bool:
    if group.setup.runner is not None and group.objective != "causal":
        return group.questions.is_causal()
    if group.objective in ("none", "pairs") or (group.objective == "classes" and group.setup.token("cls") is None):
        return group.questions.is_causal()  # Such rows go to both kinds of model, so this asks for one.
    return group.objective == "causal"


@check(
    "wrong_pad_token",
    "The model looks for the last token of a row by its own pad_token_id, but these rows are padded with another id.",
    "Set model.config.pad_token_id = tokenizer.pad_token_id.",
    objectives=["classes", "pairs", "none"],
)
def wrong_pad_token(group: BatchGroup) -> Found:
    setup = group.setup
    if setup.runner is None and group.objective == "pairs" and not group.has_labels.any():
        raise CannotCheck("There is no reward model. Pass model=model to audit, or call audit(trainer).")
    if setup.head != "sequence" or not (group.right_padding > 0).any():
        return
    pads = np.concatenate([part.text.ids[..., -1].ravel()[part.text.found.row_numbers()] for part in group.parts])
    is_wrong = (group.right_padding > 0) & (pads != setup.model_pad_id)
    if is_wrong.any() and group.questions.is_causal():
        yield Detail(group.owners[is_wrong], f"The model has {setup.model_pad_id}, and the batch {pads[is_wrong][0]}")


@check(
    "wrong_positions",
    "The examples in these rows get other positions than they would get alone, and that changes the model's outputs.",
    'Set tokenizer.padding_side = "right", or pass model=model to the collator, so that it gives the right positions.',
    unless=["attended_padding", "leak", "bad_id"],
)
def wrong_positions(group: BatchGroup) -> Found:
    questions, has_positions, pad_id = group.questions, "position_ids" in group.keys, group.setup.token("pad") or 0
    if not has_positions and group.left_padding.any() and questions.ask(ModelProbe.left_padding_matters, pad_id):
        yield Detail(group.owners[group.left_padding > 0], "The row is padded on the left, and has no position_ids")
    is_joined = group.shares_its_row | np.isin(group.owners, joined_rows(group))
    if not (has_positions or is_joined.any()) or not questions.runner.takes("position_ids", by_name=True):
        return
    own_start = questions.runner.reserved_positions
    later = own_start + 3  # It stands for all later starts, so that the model runs only a few times.
    if has_positions:
        starts = token_at(group.column("position_ids", own_start), 0)
        starts[np.isin(group.owners, joined_rows(group))] = later
    else:
        starts = np.where(is_joined, later, own_start)
    starts = np.where(group.ids.lengths > 0, starts.clip(0, later), own_start)
    for start in np.unique(starts[starts != own_start]).tolist():
        if questions.ask(ModelProbe.start_matters, start):
            yield Detail(group.owners[starts == start], f"The model's positions start at {own_start}")


def joined_rows(group: BatchGroup) -> list[int]:
    """The rows whose stored examples became one example in the batch."""
    places = [place for place, lengths in group.stored_examples.items() if len(lengths) > 1]
    if places:
        counts, kept = group.for_rows(np.ones(len(group.ids))), group.for_rows(group.ids.lengths)
        places = [at for at in places if counts[at] == 1 and kept[at] > group.stored_examples[at][0]]
    return places
