"""Faults in the token ids."""

import numpy as np

from ...rows.conventions import LOSS_MASKS
from ..batch_group import BatchGroup
from ..by_example import any_of, token_at
from ..faults import Fault
from ..printing import decoded
from .registry import Found, check, rows, targets, tokens

_TEXT_COLUMNS = {"input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids", *LOSS_MASKS}


@check(lambda group: rows(group) if group.objective == "classes" else tokens(group))
def bad_id(group: BatchGroup) -> Found:
    """These rows have an id or a label that is out of range, or more tokens than the model has positions.
    Fix: Use the model's own tokenizer, resize its embeddings, set num_labels, or truncate."""
    yield from group.range_faults


@check(tokens, unless="scored_padding attended_padding misaligned_labels")
def doubled_start(group: BatchGroup) -> Found:
    """These rows have a second start token. Fix: Tokenize answers, and text from a chat template, with
    add_special_tokens=False. Do not write the start token into a text that the tokenizer adds it to."""
    setup, labels = group.setup, group.outputs
    # In blocks, an empty document gives two in a row.
    for text, ids in () if group.is_cut_into_blocks else [(group.inputs, group.original_ids), (labels, labels.ids)]:
        first = token_at(ids, 0)
        yield text.at(ids.rows.starts[np.isin(first, setup.start_ids) & (first == token_at(ids, 1))])
    if group.objective == "seq2seq":
        start = getattr(setup.config, "decoder_start_token_id", setup.added_tokens.get("<|startoftranscript|>"))
        start = next(iter(group.batches[0].arrays.get("decoder_input_ids", np.zeros(0)).flat), start)
        repeats = (token_at(labels.ids, 0) == start) & (labels.ids.lengths > 1) & (start != setup.pad_id)
        fix = "Take that token off the labels, as DataCollatorWithPadding does with decoder_start_token_id."
        yield labels.at(labels.ids.rows.starts[repeats], "The labels begin with the token that the model adds", fix)
    elif group.objective in ("causal", "pairs") and group.has_prompt.any():
        is_bos = np.isin(group.ids.values, setup.start_ids) & group.scored & ~np.roll(group.scored, 1)
        # Where BOS is also EOS, it starts an answer only if more of that answer follows.
        is_bos &= ~group.is_end | np.roll(group.scored & ~group.is_end, -1)
        for index, turns in group.chats.items():  # Some templates start each turn with BOS.
            is_bos[[group.ids.rows.starts[index] + turn.start for turn in turns]] = False
        yield group.inputs.at(is_bos & group.ids.spread(group.has_prompt), "The answer begins with one")


@check(tokens, "causal", "pairs", "seq2seq", unless="scored_padding")
def doubled_end(group: BatchGroup) -> Found:
    """A text or an answer in these rows ends with the same end token twice.
    Fix: Add EOS in one place only. A chat template, some tokenizers and trl's trainers add it by themselves."""
    ids = group.labels if group.objective == "causal" else group.outputs.ids
    last, before, earlier = (token_at(ids, at) for at in (-1, -2, -3))
    is_end = np.isin(last, group.setup.end_ids) & (not group.is_cut_into_blocks)
    yield group.outputs.at_ends(is_end & (last == before))
    # A chat template may print a line break after its end token. In a whole text, a second one then does no harm.
    apart = np.flatnonzero(is_end & (last == earlier) & (group.objective != "seq2seq" and group.has_prompt)).tolist()
    apart = [index for index in apart if decoded(group.setup.tokenizer, before[index : index + 1]).isspace()]
    fix = "Give the answers as text that ends with their end token. trl adds EOS if a line break follows it."
    yield group.outputs.at_ends(apart, "A line break stands between the two", fix)
    ends = [start + turn.end for start, turn, own, _ in group.answers() if turn.stopped and turn.end < len(own)]
    yield group.inputs.at([at for at in ends if group.ids.values[at] == group.ids.values[at - 1]], "It ends an answer")


@check(targets, "causal")
def scored_placeholders(group: BatchGroup) -> Found:
    """The placeholders of images, videos or sounds are scored in these rows.
    Fix: Give DataCollatorForCausalLM the processor, give trl a prompt and a completion, or set the labels to -100."""
    yield group.inputs.at(np.isin(group.inputs.labels, group.setup.placeholder_ids))


@check(tokens, "causal")
def missing_media(group: BatchGroup) -> Found:
    """These rows have placeholders, but no image, video or sound for them.
    Fix: Keep the images or pixel_values in the row, and give the collator the processor. Or remove the placeholders."""
    for place in group.owners[any_of(group.ids, np.isin(group.ids.values, group.setup.placeholder_ids))].tolist():
        columns = {name for name, value in group.rows[place].items() if value is not None}
        yield Fault([place] if columns and _TEXT_COLUMNS.issuperset(columns) else [])
