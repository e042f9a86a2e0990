"""Faults in the token ids."""

import numpy as np

from ...backends import Array
from ...rows.conventions import LOSS_MASKS
from ...rows.ragged import Ragged
from ..block import Block, among, any_of, token_at
from ..ranges import out_of_range
from ..text import decoded
from .base import Found, check

_TEXT_COLUMNS = {"input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids", *LOSS_MASKS}


@check(
    "bad_id",
    "These rows have an id or a label that is out of range, or more tokens than the model has positions.",
    "Use the model's own tokenizer, call model.resize_token_embeddings(len(tokenizer)), set num_labels, or truncate.",
)
def bad_id(block: Block) -> Found:
    yield out_of_range(block)


@check(
    "doubled_start",
    "These rows have a second start token.",
    "Tokenize answers, and text from a chat template, with add_special_tokens=False. A decoder's labels must not begin "
    "with the token that the model adds: see decoder_start_token_id of DataCollatorWithPadding.",
    unless=["scored_padding", "attended_padding"],
)
def doubled_start(block: Block) -> Found:
    subject = block.subject
    if not block.is_cut_into_blocks:  # There, an empty document gives two in a row.
        yield block.owners[_starts_twice(block.original_ids, subject.start_ids)]
    if block.objective == "seq2seq":
        labels, first = block.decoder_targets, token_at(block.decoder_targets, 0)
        repeats_the_model = (first == _decoder_start(block)) & (labels.lengths > 1)
        is_doubled = (_starts_twice(labels, subject.start_ids) | repeats_the_model) & (first != subject.token("pad"))
        yield block.own_labels.owners[is_doubled]
    elif block.objective in ("causal", "pairs") and block.has_prompt.any():
        yield block.owners[_answer_starts_with_bos(block)]


def _starts_twice(ids: Ragged, start_ids: list[int]) -> Array:
    first = token_at(ids, 0)
    return np.asarray(among(first, start_ids) & (first == token_at(ids, 1)))


def _decoder_start(block: Block) -> int | None:
    given = block.batches[0].arrays.get("decoder_input_ids")
    return block.subject.decoder_start if given is None or not given.size else int(given.flat[0])


def _answer_starts_with_bos(block: Block) -> Array:
    is_bos = among(block.ids.values, block.subject.start_ids) & block.scored
    is_bos[1:] &= ~block.scored[:-1]
    # Where BOS is also EOS, it starts an answer only if more of that answer follows.
    is_bos &= ~block.is_end | np.append(block.scored[1:] & ~block.is_end[1:], False)
    # Some chat templates start each turn with BOS, and a mask may include the turn's header.
    is_bos &= ~block.ids.spread(np.isin(np.arange(len(block.ids)), list(block.chats))) | _is_in_an_answer(block)
    return np.asarray(any_of(block.ids, is_bos) & block.has_prompt)


def _is_in_an_answer(block: Block) -> Array:
    marks = np.zeros(len(block.scored), bool)
    for index, turn, _, _ in block.answers():
        start = block.ids.rows.starts[index]
        marks[start + turn.first : start + turn.end] = True
    return marks


@check(
    "doubled_end",
    "These rows end with the same end token twice.",
    "Add EOS in one place only. A chat template and some tokenizers add it by themselves.",
    objectives=["causal", "pairs", "seq2seq"],
    unless=["scored_padding"],
)
def doubled_end(block: Block) -> Found:
    if block.objective == "seq2seq":
        tokens, owners = block.decoder_targets, block.own_labels.owners
    else:
        tokens, owners = block.ids if block.objective == "pairs" else block.labels, block.owners
    last = token_at(tokens, -1)
    is_end, before = among(last, block.subject.end_ids), token_at(tokens, -2)
    is_doubled = is_end & (last == before)
    # A chat template may print a line break after its end token.
    for index in np.flatnonzero(is_end & (last == token_at(tokens, -3))) if block.objective == "pairs" else ():
        is_doubled[index] |= decoded(block.subject.tokenizer, before[index : index + 1]).isspace()
    if is_doubled.any() and not block.is_cut_into_blocks:
        yield owners[is_doubled]


@check(
    "scored_placeholders",
    "The placeholders of images, videos or sounds are scored in these rows.",
    "Pass their ids as ignore_token_ids to DataCollatorForCausalLM, or set their labels to -100.",
    objectives=["causal"],
)
def scored_placeholders(block: Block) -> Found:
    if ids := block.subject.placeholder_ids:
        yield block.owners[any_of(block.ids, block.scored & among(block.labels.values, ids))]


@check(
    "missing_media",
    "These rows have placeholders, but no image, video or sound for them.",
    "Store pixel_values or the like in the row, and name the column in concat_columns. Or remove the placeholders.",
    objectives=["causal"],
)
def missing_media(block: Block) -> Found:
    has_placeholders = any_of(block.ids, among(block.ids.values, block.subject.placeholder_ids))
    for place in block.owners[has_placeholders].tolist():
        columns = {name for name, value in block.rows[place].items() if value is not None}
        if columns and _TEXT_COLUMNS.issuperset(columns):
            yield [place]
