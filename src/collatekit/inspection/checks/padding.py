"""Faults in the padding and the positions."""

import numpy as np

from ...backends import Array
from ...models.probe import ModelProbe
from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..by_example import runs_at_ends, token_at
from ..faults import CannotCheck, Fault
from .registry import Found, check, targets, tokens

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
    targets, "tokens", "masked", "causal", "seq2seq", "pairs", unless="wrong_tokenizer misaligned_labels changed_labels"
)
def scored_padding(group: BatchGroup) -> Found:
    """Padding is scored in these rows.
    Fix: Tokenize without padding and let DataCollatorForCausalLM or DataCollatorForSeq2Seq pad, or set the labels to
    -100 wherever there is padding."""
    for part in group.parts:
        found, cells = part.text.found, np.array([IGNORED_LABEL]) if part.labels is None else part.labels.ravel()
        if found.present is not None and (is_scored := (cells != IGNORED_LABEL) > found.present).any():
            places = part.owners[is_scored.reshape(len(found.counts), -1).any(1)[found.row_numbers()]]
            fix = "Make the loss leave out the padding." * (group.scoring.source == "input_ids")
            yield group.inputs.at_ends(np.isin(group.owners, places), "The padding around this text is scored", fix)
    text, labels = group.outputs, group.decoder_text.ids if group.objective == "seq2seq" else group.given_labels
    is_pad = (labels.values == group.setup.pad_id) & (not text.has_classes)
    if not group.setup.pad_is_also_a_token:
        yield text.at(is_pad)
    elif is_pad.any():
        left, right = (_is_padding(group, runs) for runs in runs_at_ends(labels, is_pad))
        yield text.at_ends(right)
        yield text.at(labels.rows.starts[left])


@check(tokens, unless="scored_padding wrong_pad_token")
def attended_padding(group: BatchGroup) -> Found:
    """The tokens of these rows attend to padding.
    Fix: Give the model an attention_mask that is 0 on the padding. Store rows as dicts without padding, and let the
    collator pad them."""
    is_open = group.for_examples([not part.text.hides_padding for part in group.parts])
    left, right = (_is_padding(group, group.pad_runs[side] + is_open * group.padding[side]) for side in (0, 1))
    yield group.inputs.at(group.ids.rows.starts[left & (group.ids.lengths > 0)], "It is on the left")
    # No token of a causal model sees the padding on its right. Only the model tells that for whole rows.
    is_for_any_model = group.objective in ("rows", "pairs", "classes") and group.setup.token("cls") is None
    if right.any() and group.objective != "causal":
        is_causal = (group.setup.runner is not None or is_for_any_model) and group.questions.is_causal()
        yield group.inputs.at_ends(right & (not is_causal), "It is on the right")


@check(tokens, "causal", "pairs")
def hidden_end_token(group: BatchGroup) -> Found:
    """The attention mask hides an end token inside these rows, because it is also the pad token.
    Fix: Make the attention_mask from the rows' lengths, as DataCollatorForCausalLM does, and not from the pad id."""
    if any(part.text.hidden_ends is not None for part in group.parts):
        hidden = group.tokens((part.text.hidden_ends for part in group.parts), 0)
        # An example's last token predicts nothing, so it does not matter what it sees.
        yield group.inputs.at((hidden.values > 0) & (hidden.positions() < hidden.spread(hidden.lengths - 1)))


@check(tokens, unless="attended_padding")
def hidden_tokens(group: BatchGroup) -> Found:
    """The attention mask hides tokens of these rows that are no padding, so the model cannot read them.
    Fix: Set the attention_mask to 1 on all tokens. To leave a token out of the loss, set its label to -100."""
    fillers = [*group.setup.end_ids, group.setup.pad_id or 0]
    for part in group.parts:
        ids, found = part.text.ids.ravel(), part.text.found
        is_hidden = np.zeros(len(ids), bool) if found.present is None else ~found.present & ~np.isin(ids, fillers)
        if len(np.unique(ids[is_hidden])) > 2:  # Padding may have any id, but not many.
            yield Fault(part.owners[np.isin(found.row_numbers(), np.flatnonzero(is_hidden) // part.text.ids.shape[-1])])


@check(tokens, "classes", "pairs", "rows")
def wrong_pad_token(group: BatchGroup) -> Found:
    """The model looks for the last token of a row by its own pad_token_id, but these rows are padded with another id.
    Fix: Set model.config.pad_token_id = tokenizer.pad_token_id."""
    setup = group.setup
    if setup.runner is None and group.objective == "pairs" and not group.has_labels.any():
        raise CannotCheck("There is no reward model. Pass model=model to audit, or call audit(trainer).")
    if setup.head != "sequence" or not group.parts:
        return
    pads = np.concatenate([part.text.ids[..., -1].ravel()[part.text.found.row_numbers()] for part in group.parts])
    is_wrong = (group.padding[1] > 0) & (pads != setup.model_pad_id)
    if is_wrong.any() and group.questions.is_causal():
        yield Fault(group.owners[is_wrong], f"The model has {setup.model_pad_id}, and the batch {pads[is_wrong][0]}")


@check(tokens, unless="attended_padding leak bad_id")
def wrong_positions(group: BatchGroup) -> Found:
    """The examples in these rows get other positions than they would get alone, and that changes the model's outputs.
    Fix: Set tokenizer.padding_side = "right", or pass model=model to the collator, so that it gives the right
    positions."""
    questions, has_positions, pad_id = group.questions, "position_ids" in group.keys, group.setup.pad_id or 0
    if not has_positions and group.padding[0].any() and questions.ask(ModelProbe.left_padding_matters, pad_id):
        yield Fault(group.owners[group.padding[0] > 0], "The row is padded on the left, and has no position_ids")
    is_joined = (group.shares_its_row & (not has_positions)) | np.isin(group.owners, joined_rows(group))
    if not (has_positions or is_joined.any()) or not questions.runner.takes("position_ids", by_name=True):
        return
    own_start = questions.runner.reserved_positions
    later = own_start + 3  # It stands for all later starts, so that the model runs only a few times.
    starts = np.where(is_joined, later, token_at(group.column("position_ids", own_start), 0))
    starts = np.where(group.ids.lengths > 0, starts.clip(0, later), own_start)
    for start in np.unique(starts[starts != own_start]).tolist():
        if questions.ask(ModelProbe.start_matters, start):
            yield Fault(group.owners[starts == start], f"The model's positions start at {own_start}")


def joined_rows(group: BatchGroup) -> list[int]:
    """The rows whose stored examples became one example in the batch."""
    counts, kept = group.for_rows(np.ones(len(group.ids))), group.for_rows(group.ids.lengths)
    return [at for at, sizes in group.stored_examples.items() if counts[at] == 1 < len(sizes) and kept[at] > sizes[0]]
