"""Faults in the token ids."""

import numpy as np

from ...backends import Array
from ...rows.conventions import LOSS_MASKS
from ...rows.ragged import Ragged
from ..batch_group import BatchGroup
from ..by_example import among, any_of, token_at
from ..printing import decoded
from .registry import Found, check

_TEXT_COLUMNS = {"input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids", *LOSS_MASKS}


@check(
    "bad_id",
    "These rows have an id or a label that is out of range, or more tokens than the model has positions.",
    "Use the model's own tokenizer, call model.resize_token_embeddings(len(tokenizer)), set num_labels, or truncate.",
)
def bad_id(group: BatchGroup) -> Found:
    yield group.out_of_range


@check(
    "doubled_start",
    "These rows have a second start token.",
    "Tokenize answers, and text from a chat template, with add_special_tokens=False. A decoder's labels must not begin "
    "with the token that the model adds: see decoder_start_token_id of DataCollatorWithPadding.",
    unless=["scored_padding", "attended_padding"],
)
def doubled_start(group: BatchGroup) -> Found:
    setup = group.setup
    if not group.is_cut_into_blocks:  # There, an empty document gives two in a row.
        yield group.owners[_starts_twice(group.original_ids, setup.start_ids)]
    if group.objective == "seq2seq":
        labels, first = group.decoder_targets, token_at(group.decoder_targets, 0)
        repeats_the_model = (first == _decoder_start(group)) & (labels.lengths > 1)
        is_doubled = (_starts_twice(labels, setup.start_ids) | repeats_the_model) & (first != setup.token("pad"))
        yield group.own_labels.owners[is_doubled]
    elif group.objective in ("causal", "pairs") and group.has_prompt.any():
        yield group.owners[_answer_starts_with_bos(group)]


def _starts_twice(ids: Ragged, start_ids: list[int]) -> Array:
    first = token_at(ids, 0)
    return np.asarray(among(first, start_ids) & (first == token_at(ids, 1)))


def _decoder_start(group: BatchGroup) -> int | None:
    given = group.batches[0].arrays.get("decoder_input_ids")
    return group.setup.decoder_start if given is None or not given.size else int(given.flat[0])


def _answer_starts_with_bos(group: BatchGroup) -> Array:
    is_bos = among(group.ids.values, group.setup.start_ids) & group.scored
    is_bos[1:] &= ~group.scored[:-1]
    # Where BOS is also EOS, it starts an answer only if more of that answer follows.
    is_bos &= ~group.is_end | np.append(group.scored[1:] & ~group.is_end[1:], False)
    # Some chat templates start each turn with BOS, and a mask may include the turn's header.
    is_bos &= ~group.ids.spread(np.isin(np.arange(len(group.ids)), list(group.chats))) | _is_in_an_answer(group)
    return np.asarray(any_of(group.ids, is_bos) & group.has_prompt)


def _is_in_an_answer(group: BatchGroup) -> Array:
    marks = np.zeros(len(group.scored), bool)
    for index, turn, _, _ in group.answers():
        start = group.ids.rows.starts[index]
        marks[start + turn.first : start + turn.end] = True
    return marks


@check(
    "doubled_end",
    "These rows end with the same end token twice.",
    "Add EOS in one place only. A chat template and some tokenizers add it by themselves.",
    objectives=["causal", "pairs", "seq2seq"],
    unless=["scored_padding"],
)
def doubled_end(group: BatchGroup) -> Found:
    if group.objective == "seq2seq":
        tokens, owners = group.decoder_targets, group.own_labels.owners
    else:
        tokens, owners = group.ids if group.objective == "pairs" else group.labels, group.owners
    last = token_at(tokens, -1)
    is_end, before = among(last, group.setup.end_ids), token_at(tokens, -2)
    is_doubled = is_end & (last == before)
    # A chat template may print a line break after its end token.
    for index in np.flatnonzero(is_end & (last == token_at(tokens, -3))) if group.objective == "pairs" else ():
        is_doubled[index] |= decoded(group.setup.tokenizer, before[index : index + 1]).isspace()
    if is_doubled.any() and not group.is_cut_into_blocks:
        yield owners[is_doubled]


@check(
    "scored_placeholders",
    "The placeholders of images, videos or sounds are scored in these rows.",
    "Pass their ids as ignore_token_ids to DataCollatorForCausalLM, or set their labels to -100.",
    objectives=["causal"],
)
def scored_placeholders(group: BatchGroup) -> Found:
    if ids := group.setup.placeholder_ids:
        yield group.owners[any_of(group.ids, group.scored & among(group.labels.values, ids))]


@check(
    "missing_media",
    "These rows have placeholders, but no image, video or sound for them.",
    "Store pixel_values or the like in the row, and name the column in concat_columns. Or remove the placeholders.",
    objectives=["causal"],
)
def missing_media(group: BatchGroup) -> Found:
    has_placeholders = any_of(group.ids, among(group.ids.values, group.setup.placeholder_ids))
    for place in group.owners[has_placeholders].tolist():
        columns = {name for name, value in group.rows[place].items() if value is not None}
        if columns and _TEXT_COLUMNS.issuperset(columns):
            yield [place]
