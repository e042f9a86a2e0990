"""What went in, and what came out: the rows and the tokens that never reach the model."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np

from ...backends import Array, to_numpy
from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..by_example import token_at
from ..dataset_rows import StoredText, columns_of, length_of, letters, stored_texts, targets_of, texts_in
from ..faults import FEWEST_ROWS, NO_ROW, CannotCheck, Crash, Fault, Text, running_users_code
from ..sample import EDGE, END, START, Part, cut_part, record_of, sample_of
from ..word_statistics import tells_far_more
from .packing import continues_elsewhere, pieces_of_long_examples
from .registry import UNSEEN_TEXTS, Found, check, rows, targets, tokens

_FILTERED = 0.4  # of the distinct rows, which a filter may remove on purpose
_SHORT_INPUT = 32  # tokens. Longer limits are a usual way to save time.
_USUAL_INPUT = 512
_KEPT = "The row keeps {:.0%} of a text that the dataset has"


class Size(NamedTuple):
    examples: int
    targets: int
    distinct: int  # examples
    long: int  # rows that reach the trainer's limit


def _size(dataset: Iterable[Any], limit: int | None) -> Size:
    examples, targets, long, hashes = 0, 0, 0, set()
    count = len(dataset) if isinstance(dataset, Sized) else None  # A loader stops there, even if more rows follow.
    for row in map(columns_of, itertools.islice(dataset, count)):
        examples += length_of(row, "seq_lengths") or 1
        targets += int((to_numpy(row["labels"]) != IGNORED_LABEL).sum()) if length_of(row, "labels") else 0
        long += any((length_of(row, name) or 0) >= (limit or np.inf) for name in row if str(name).endswith("_ids"))
        hashes.add(hash(tuple(text for _, text in texts_in(row) if text.strip()) or examples))
    return Size(examples, targets, len(hashes), long)


def _before_and_after(group: BatchGroup) -> tuple[Size, Size] | None:
    """The sizes of the training set, or of its long rows, around its preparation. `None` if nothing kept the first."""
    trainer, original, dataset = group.setup.trainer, group.questions.original, group.loader.dataset
    preparer = trainer if trainer is not None and trainer.prepares_rows else None
    limit = preparer.max_length if preparer else None

    def answer() -> tuple[Size, Size] | None:
        is_given = original is not None and group.loader.count(None) is not None
        if (both := (original, dataset) if is_given else preparer.long_rows(dataset) if preparer else None) is None:
            return None
        with contextlib.suppress(Crash), running_users_code():  # The rows may lack their text, or a formatting_func.
            uncut = preparer.uncut(both[0], is_prepared=not is_given) if preparer else both[0]
            return _size(uncut, limit), _size(both[1], limit)
        with running_users_code():
            before = _size(both[0], limit)
            return before._replace(targets=0, long=before.long if is_given else before.examples), _size(both[1], limit)

    return group.questions.once("before and after", answer) if group.loader.is_training else None


def _prepared_rows(group: BatchGroup) -> Array | None:
    trainer = group.setup.trainer
    if group.questions.original is not None and group.loader.count(None) is None:
        raise CannotCheck("A stream has no length to compare with the original. Audit a list of its first rows.")
    filters = trainer and trainer.prepares_rows and trainer.max_length and not trainer.packing_strategy()
    return rows(group) if filters or group.questions.original is not None else None


@check(_prepared_rows, training_only=True)
def dropped_rows(group: BatchGroup) -> Found:
    """Rows of the original dataset are not in the one that the trainer reads.
    Fix: Raise max_length, or set it to None. If you mean to leave the rows out, filter them yourself first."""
    if (sizes := _before_and_after(group)) is None:
        raise CannotCheck("The trainer has not kept the rows that it dropped. Pass original=dataset to audit.")
    if not group.is_first:  # The last group may be too small to stand for the dataset.
        return
    (before, after), trainer = sizes, group.setup.trainer
    # Records that were joined on purpose keep their end tokens.
    has_ends = group.is_end.sum() > len(group.ids) or group.objective != "causal"
    is_joined = has_ends and np.mean([bool(row.foreign) for row in sample_of(group)] or 0) > 0.5
    lost = 0 if is_joined or group.is_cut_into_blocks else before.examples - after.examples
    cause = f"The preparation dropped {lost:,} rows, and left {group.loader.count(None):,}"
    # Nobody misses duplicates, or the rows that went into an evaluation set.
    missed = before.distinct - after.examples - (trainer.evaluation_rows if trainer else 0)
    filtered = _filtered_by_a_column(group) if lost > 0 else 0  # That is a user's choice.
    is_plain_text = group.objective in ("causal", "masked") and not group.has_prompt.any()
    if lost > 0 and before.long:
        yield Fault([NO_ROW], cause)
    elif lost > 0 and missed - filtered * before.examples > _FILTERED * before.distinct:
        yield Fault([NO_ROW], cause, "Check your filters. If they are right, pass their result as original.")
    elif is_plain_text and (share := _kept_text(group)) < (0.5 * (1 - filtered) if lost > 0 else 0.7):
        fix = "Join many texts, and cut all of the result into blocks. Or split long texts with PackedDataset."
        yield Fault([NO_ROW], f"The rows have about {share:.0%} of the original's text", fix)
    elif lost > 0:
        group.questions.notes.append(f"{cause}.")


def _filtered_by_a_column(group: BatchGroup) -> float:
    """The share of the records that have, in one column with few values, a value that the sampled rows lack."""
    kept = [row.original for row in sample_of(group) if row.original]
    records, shares = group.questions.some_records(256 if kept else 0), [0.0]
    for name in records[0] if records else ():
        values, left = (collections.Counter(repr(one.get(name))[:64] for one in some) for some in (records, kept))
        # A few rows may have been taken for a similar record that the filter dropped.
        gone = [count for value, count in values.items() if left[value] / len(kept) < 0.1 * count / len(records)]
        shares += [sum(gone) / len(records)] if len(values) <= len(kept) / 4 else []
    return max(shares)


def _kept_text(group: BatchGroup) -> float:
    """The share of the original's column 'text' that the rows have. It is estimated from some of each."""
    questions, total, count = group.questions, group.questions.record_count, group.loader.count(None) or 0
    # With one row for each record, a cleaner has removed the rest, or `truncated_targets` reports it.
    if (questions.has_one_row_a_record and not group.is_cut_into_blocks) or not sample_of(group):
        return 1
    texts = [record.get("text") for record in questions.some_records(2048)]
    before = "".join(letters(one) for one in dict.fromkeys(texts) if isinstance(one, str))
    after = group.setup.letters(group.original_ids.values)
    share = len(after) * count / len(group.rows) / (len(before) * total / len(texts)) if before else 1
    if len(group.rows) == count and before:  # Rows that overlap have less of the text than their lengths say.
        starts = range(0, len(before), len(before) // 256 + 1)
        share = min(share, sum(before[at : at + EDGE] in after for at in starts) / len(starts))
    return share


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
                end = ids[-np.clip(wanted.sum(), 1, EDGE) :]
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
    before, after = _before_and_after(group) or (Size(0, 0, 0, 0),) * 2
    may_be_cut = lengths == (limit or lengths.max(initial=0))
    if before.targets > after.targets and ((limit and before.long) or before.examples == after.examples):
        yield text.at_ends(may_be_cut, f"The preparation cut {before.targets:,} targets to {after.targets:,}")
    may_be_cut &= ~continues_elsewhere(group) & (text is not group.inputs or not group.is_in_windows)
    parts = _cut_texts(group, text, may_be_cut)
    if len(parts) > 0 and group.questions.once("wholes", lambda: _shorter_rows_are_whole(group, text)):
        yield from (text.at_ends([at], _KEPT.format(part.share)) for at, part in parts.items())
    if group.objective != "tokens":
        is_ended = np.any([np.isin(token_at(text.ids, at), group.setup.end_ids) for at in (-1, -2)], 0)
        if limit and text is group.inputs:  # A row that was cut at its start begins with a target, and others do not.
            is_ended &= group.has_prompt | ~group.has_prompt.any()
        # Without a known limit, it shows in that all shorter rows have their end.
        if limit or (is_ended[~may_be_cut].mean() > 0.9 and (may_be_cut & ~is_ended).sum() > 1):
            cause = f"The row ends at the limit of {lengths.max():,} tokens. With original=, audit counts the loss"
            yield text.at_ends(may_be_cut & ~is_ended, cause)


def _shorter_rows_are_whole(group: BatchGroup, text: Text) -> bool:
    """Where shorter rows have parts of texts too, no limit is the cause."""
    shorter = (text.ids.lengths < text.ids.lengths.max()) & (np.arange(len(text.ids)) < 4 * FEWEST_ROWS)
    return bool(len(_cut_texts(group, text, shorter)) <= 0.2 * shorter.sum())


def _cut_texts(group: BatchGroup, text: Text, may_be_cut: Array, sides: Iterable[int] = (END,)) -> dict[int, Part]:
    """The examples that end, or begin, in the middle of a text which their record still has."""
    found = dict[int, Part]()
    for index in np.flatnonzero(may_be_cut).tolist():
        ids, texts = text.example(index), [one for _, one in texts_in(record_of(group, text.owners[index]))]
        pieces = map(group.setup.letters, np.split(ids, np.flatnonzero(ids == group.setup.token("sep"))))
        if texts and (parts := [part for one in pieces for side in sides if (part := cut_part(texts, one, side))]):
            found |= {index: max(parts)} if max(parts).size >= EDGE else {}
    return found


@check(tokens, "rows", "classes", "masked", "seq2seq", "pairs", unless="truncated_targets", sampled=True)
def truncated_inputs(group: BatchGroup) -> Found:
    """Truncation removes most of the text of these rows, or the part that decides their target.
    Fix: Raise the max_length of the tokenizer, of the collator or of a CrossEncoder, or the model's max_seq_length."""
    rows, limit = {row.place: row for row in sample_of(group)}, group.ids.lengths.max(initial=0)
    may_be_cut = (group.ids.lengths == limit) & (not group.is_in_windows)
    parts = _cut_texts(group, group.inputs, may_be_cut & np.isin(group.owners, list(rows)), (END, START))
    cuts = {group.owners[index]: part for index, part in parts.items()}
    is_short = limit <= _SHORT_INPUT or 4 * limit < min(group.setup.limit("max_position_embeddings"), _USUAL_INPUT)
    is_most_lost = is_short and 2 * sum(cut.share < 0.5 for cut in cuts.values()) >= len(rows)
    # Only a beginning that the texts share may be left.
    is_all_lost = 2 * len(cuts) >= len(rows) and 2 * len({rows[place].seen for place in cuts}) < len(cuts)
    if is_most_lost or is_all_lost or tells_far_more([cut.whole for cut in cuts.values()], [rows[at] for at in cuts]):
        yield from (group.inputs.at_ends([at], _KEPT.format(part.share)) for at, part in parts.items())
    elif may_be_cut.sum() > max(0.25 * len(may_be_cut), FEWEST_ROWS):
        count = f"{may_be_cut.sum():,} of the first {len(may_be_cut):,} texts"
        group.questions.notes.append(f"{count} end at {limit:,} tokens, so they may have been cut.")
    if group.batches[0].has_unseen_texts:
        raise CannotCheck(UNSEEN_TEXTS)


@check(tokens, "causal", "pairs", unless="dropped_column different_prompts truncated_targets malformed_chat")
def lost_prompt(group: BatchGroup) -> Found:
    """These rows have a prompt that does not reach the model.
    Fix: Store the prompt's tokens as 'prompt_ids', use a collator that reads them, and leave room in max_length."""
    if any("prompt" in text.name for text in group.batches[0].texts):
        return  # The trainer joins the prompt and the answers itself.
    cuts = [cut for cut in _cuts(group) if "input_ids" not in group.stored[group.owners[cut.example]]]
    yield Fault(group.owners[[cut.example for cut in cuts if 0 < cut.prompt <= cut.from_left]], "The collator drops it")
    for index, place in enumerate(group.owners.tolist()):
        texts = texts_in(group.stored[place], "messages", "prompt")
        asked = [
            one for one in texts if one[0][-1] in ("content", "prompt") and {"assistant", "tool"}.isdisjoint(one[0])
        ]
        if not asked or len(group.stored_examples.get(place, ())) > 1 or not group.is_traced[place]:
            continue
        # Truncation from the left may take the first messages, so only the last one counts.
        last, seen = letters(asked[-1][1]), group.setup.letters(group.inputs.example(index))
        if last[-32:] not in seen:
            if (role := "".join(asked[-1][0][1:-1])) not in ("", "user", "system"):
                yield Fault([place], f"The template leaves out the role {role!r}", "Name the roles user and assistant.")
            fix = "Join the prompt and the answer when you tokenize." * (group.objective == "causal")
            yield Fault([place], "Its text is not among the tokens", fix)
        elif last[:32] not in seen and (turns := group.chats.get(index)) and turns[0].role == "assistant":
            yield Fault([place], "Truncation removed the beginning of the question", "Raise max_length.")


@check(tokens, "pairs")
def different_prompts(group: BatchGroup) -> Found:
    """The chosen and the rejected answer of these rows have different prompts, as after truncation from the left.
    Fix: Raise max_length, filter the rows out, or shorten the prompt itself before you collate."""
    lost = {cut.example: min(cut.from_left, cut.prompt) for cut in _cuts(group)}
    sides = group.by_row(group.owners)
    yield Fault([place for place, both in enumerate(sides) if len({lost.get(example, 0) for example in both}) > 1])
    questions = collections.defaultdict[int, set[bytes]](set)
    for index, turns in group.chats.items() if group.is_traced.all() else ():
        asked = [group.inputs.example(index)[turn.first : turn.end] for turn in turns if turn.role == "user"]
        questions[group.owners[index]].update(one.tobytes() for one in asked[:1])
    cause, fix = "The two sides answer different questions", "Pair answers to the same question, or use KTO."
    yield Fault([place for place, own in questions.items() if len(own) > 1], cause, fix).among(questions, 0.25)
