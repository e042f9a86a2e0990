"""What went in, and what came out: the rows and the tokens that never reach the model."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...backends import Array, to_numpy
from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..by_example import token_at
from ..dataset_rows import StoredText, columns_of, length_of, letters, messages_of, stored_texts, targets_of
from ..faults import NO_ROW, CannotCheck, Crash, Fault, Text, running_users_code
from .packing import continues_elsewhere, pieces_of_long_examples
from .registry import Found, check, rows, targets, tokens

_COMPARED = 8  # tokens or letters, which are enough to tell where a text begins or ends
_SHORT_INPUT = 32  # tokens. Longer limits are a usual way to save time.


def _size(dataset: Iterable[Any]) -> Array:
    """The numbers of examples and of targets."""
    size = np.zeros(2, np.int64)
    for row in map(columns_of, dataset):
        count = (to_numpy(row["labels"]) != IGNORED_LABEL).sum() if length_of(row, "labels") else 0
        size += length_of(row, "seq_lengths") or 1, count
    return size


def _before_and_after(group: BatchGroup) -> tuple[Array, Array] | None:
    """The sizes of the training set, or of its long rows, around its preparation. `None` if nothing kept the first."""
    trainer, original, dataset = group.setup.trainer, group.questions.original, group.loader.dataset
    preparer = trainer if trainer is not None and trainer.prepares_rows else None

    def answer() -> tuple[Array, Array] | None:
        is_given = original is not None and group.loader.count(None) is not None
        if (both := (original, dataset) if is_given else preparer.long_rows(dataset) if preparer else None) is None:
            return None
        with contextlib.suppress(Crash), running_users_code():  # The rows may lack their text, or a formatting_func.
            return _size(preparer.uncut(both[0], is_prepared=not is_given) if preparer else both[0]), _size(both[1])
        with running_users_code():
            return _size(both[0]) * (1, 0), _size(both[1])

    return group.questions.once("before and after", answer) if group.loader.is_training else None


def _prepared_rows(group: BatchGroup) -> Array | None:
    trainer = group.setup.trainer
    if group.questions.original is not None and group.loader.count(None) is None:
        raise CannotCheck("A stream has no length to compare with the original. Audit a list of its first rows.")
    filters = trainer and trainer.prepares_rows and trainer.max_length and not trainer.packing_strategy()
    return rows(group) if filters or group.questions.original is not None else None


@check(_prepared_rows, training_only=True, is_last=True)
def dropped_rows(group: BatchGroup) -> Found:
    """Rows of the original dataset are not in the one that the trainer reads.
    Fix: Raise max_length, or set it to None. If you mean to leave the rows out, filter them yourself first."""
    if (sizes := _before_and_after(group)) is None:
        raise CannotCheck("The trainer has not kept the rows that it dropped. Pass original=dataset to audit.")
    if (lost := sizes[0][0] - sizes[1][0]) > 0 and not group.is_cut_into_blocks:
        yield Fault([NO_ROW], f"The preparation dropped {lost:,} rows, and left {group.loader.count(None):,}")


class Cut(NamedTuple):
    """An example that has fewer tokens in the batch than in the dataset."""

    example: int
    from_left: int  # tokens
    prompt: int  # tokens before the first target
    lost_targets: int


def _cuts(group: BatchGroup) -> Iterator[Cut]:
    text, name = group.outputs, "labels" if group.objective == "seq2seq" else "input_ids"
    kept = np.bincount(text.owners, text.ids.lengths, len(group.rows))
    for place, (row, examples) in enumerate(zip(group.stored, group.by_row(text.owners), strict=True)):
        if not len(examples) or not group.is_traced[place] or (length_of(row, name) or np.inf) <= kept[place]:
            continue
        own, given = list(map(text.example, examples)), stored_texts(row) if name == "input_ids" else []
        if name == "labels" and length_of(row, name):  # A collator may take off the start token that the model adds.
            given = [StoredText(ids := to_numpy(row[name]), (ids != IGNORED_LABEL) & (np.arange(len(ids)) > 0))]
        if given and len(given) != len(own):
            own, given = [np.concatenate(own)], [StoredText(*map(np.concatenate, zip(*given, strict=True)))]
        for example, ids, (whole, wanted) in zip(examples, own, given, strict=False):
            if (lost := len(whole) - len(ids)) > 0:
                wanted = wanted & (whole != group.setup.pad_id)
                end = ids[-np.clip(wanted.sum(), 1, _COMPARED) :]
                is_left = np.array_equal(end, whole[len(whole) - len(end) :]) and not np.array_equal(ids, whole[:-lost])
                lost_targets = wanted[:lost].sum() if is_left else wanted[-lost:].sum()
                yield Cut(example, lost * is_left, int(wanted.argmax()), lost_targets)


@check(targets, "tokens", "causal", "seq2seq", "pairs", unless="misaligned_labels joined_examples")
def truncated_targets(group: BatchGroup) -> Found:
    """Truncation removed targets from these rows. Fix: Raise max_length, or filter the rows out."""
    text, trainer = group.outputs, group.setup.trainer
    lengths, limit = text.ids.lengths, trainer and trainer.max_length
    for cut in (cut for cut in _cuts(group) if cut.lost_targets):
        yield text.at_ends([cut.example], f"The collator cuts off {cut.lost_targets:,} of its targets")
    pieces = pieces_of_long_examples(group, "truncate")
    places = [at for at, data, piece in pieces if targets_of(data._example(piece.example))[piece.stop :].any()]
    yield text.at_ends(np.isin(text.owners, places), 'PackedDataset cuts an example, with overflow="truncate"')
    (count, before), (count_after, after) = _before_and_after(group) or np.zeros((2, 2))
    may_be_cut = lengths == (limit or lengths.max(initial=0))
    if before > after and (limit or count == count_after):
        yield text.at_ends(may_be_cut, f"The preparation cut {before:,} targets to {after:,}")
    may_be_cut &= ~continues_elsewhere(group)
    if group.objective != "tokens":
        yield from (fault for fault, _ in _cut_texts(group, text, may_be_cut))
        is_ended = np.any([np.isin(token_at(text.ids, at), group.setup.end_ids) for at in (-1, -2)], 0)
        if limit and text is group.inputs:  # A row that was cut at its start begins with a target, and others do not.
            is_ended &= group.has_prompt | ~group.has_prompt.any()
        # Without a known limit, it shows in that all shorter rows have their end.
        if limit or (is_ended[~may_be_cut].mean() > 0.9 and (may_be_cut & ~is_ended).sum() > 1):
            cause = f"The row ends at the limit of {lengths.max():,} tokens. With original=, audit counts the loss"
            yield text.at_ends(may_be_cut & ~is_ended, cause)


def _cut_texts(group: BatchGroup, text: Text, may_be_cut: Array) -> Iterator[tuple[Fault, float]]:
    """The examples that end in the middle of a text which their row still has, and the share that they keep."""
    original = group.questions.original
    has_original = hasattr(original, "__len__") and len(original) == group.loader.count(None)
    for index in np.flatnonzero(may_be_cut).tolist():
        place, shares = text.owners[index], list[float]()
        row = {**columns_of(original[int(group.numbers[place])] if has_original else {}), **group.stored[place]}
        texts = [one for one in row.values() if isinstance(one, str)] + [one["content"] for one in messages_of(row)]
        seen = group.setup.letters(text.example(index)) if texts else ""
        for whole in map(letters, texts):
            at = seen.find(whole[:_COMPARED]) if len(whole) >= _COMPARED else -1
            while at >= 0 and not whole.startswith(seen[at:]):
                at = seen.find(whole[:_COMPARED], at + 1)
            shares += [(len(seen) - at) / len(whole)] if at >= 0 else [1] * (whole == seen)
        # The labels of a decoder may begin as its source does, and a short answer may begin as a long one.
        if (kept := max(shares, default=1)) < 1:
            yield text.at_ends([index], f"The row keeps {kept:.0%} of a text that the dataset has"), kept


@check(tokens, "rows", "classes", "masked", "seq2seq", least_share=0.5)
def truncated_inputs(group: BatchGroup) -> Found:
    """Truncation leaves only a few tokens of these rows, and removes most of their text.
    Fix: Raise the max_length of the tokenizer, of the collator or of a CrossEncoder, or the model's max_seq_length."""
    lengths = group.ids.lengths
    is_cut = (lengths <= _SHORT_INPUT) & (lengths == lengths.max(initial=0))
    left = [group.inputs.example(index).tobytes() for index in np.flatnonzero(is_cut).tolist()]
    is_all_lost = 2 * len(set(left)) < len(left)  # Only a beginning that the texts share is left.
    yield from (fault for fault, kept in _cut_texts(group, group.inputs, is_cut) if kept < 0.5 or is_all_lost)
    if group.batches[0].has_unseen_texts:
        raise CannotCheck("The loss tokenizes a row's texts in several calls. All checks saw only the first call.")


@check(tokens, "causal", "pairs", unless="dropped_column different_prompts truncated_targets malformed_chat")
def lost_prompt(group: BatchGroup) -> Found:
    """These rows have a prompt that does not reach the model.
    Fix: Store the prompt's tokens as 'prompt_ids', use a collator that reads them, and leave room in max_length."""
    if any("prompt" in text.name for text in group.batches[0].texts):
        return  # The trainer joins the prompt and the answers itself.
    cuts = [cut for cut in _cuts(group) if "input_ids" not in group.stored[group.owners[cut.example]]]
    yield Fault(group.owners[[cut.example for cut in cuts if 0 < cut.prompt <= cut.from_left]], "The collator drops it")
    for index, place in enumerate(group.owners.tolist()):
        row = group.stored[place]
        asked = [one for one in messages_of(row, "messages", "prompt") if one.get("role") not in ("assistant", "tool")]
        asked += [{"content": row["prompt"]}] if isinstance(row.get("prompt"), str) else []
        if not asked or len(group.stored_examples.get(place, ())) > 1 or not group.is_traced[place]:
            continue
        # Truncation from the left may take the first messages, so only the last one counts.
        last, seen = letters(asked[-1]["content"]), group.setup.letters(group.inputs.example(index))
        if last[-32:] not in seen:
            if (role := asked[-1].get("role")) not in (None, "user", "system"):
                yield Fault([place], f"The template leaves out the role {role!r}", "Name the roles user and assistant.")
            fix = "Join the prompt and the answer when you tokenize." * (group.objective == "causal")
            yield Fault([place], "Its text is not among the tokens", fix)
        elif last[:32] not in seen and (turns := group.chats.get(index)) and turns[0].role == "assistant":
            yield Fault([place], "Truncation removed the beginning of the question", "Raise max_length.")


@check(tokens, "pairs")
def different_prompts(group: BatchGroup) -> Found:
    """Truncation from the left gave the chosen and the rejected answer of these rows different prompts.
    Fix: Raise max_length, filter the rows out, or shorten the prompt itself before you collate."""
    lost = {cut.example: min(cut.from_left, cut.prompt) for cut in _cuts(group)}
    sides = group.by_row(group.owners)
    yield Fault([place for place, both in enumerate(sides) if len({lost.get(example, 0) for example in both}) > 1])
