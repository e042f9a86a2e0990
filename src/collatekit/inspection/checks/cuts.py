"""What truncation and packing did to the examples."""

import functools
from collections.abc import Iterator

import numpy as np

from ...backends import Array, to_numpy
from ...packing.dataset import PackedDataset, PieceOfExample
from ...packing.wrappers import SPLIT_BEFORE_PACKING, find_datasets
from ...rows.conventions import IGNORED_LABEL
from ...rows.ragged import Rows
from ..batch_group import BatchGroup
from ..by_example import any_of, token_at
from ..dataset_rows import length_of, targets_of, without_padding
from .pairs import cuts_of_pairs
from .registry import Detail, Found, check

_COMPARED_TOKENS = 8  # enough to tell on which side a row was cut


@check(
    "truncated_targets",
    "Truncation removed targets from these rows.",
    'Raise max_length, or filter the rows out. tokenizer.truncation_side = "left" keeps the answer of a single text.',
    objectives=["tokens", "causal", "seq2seq", "pairs"],
    unless=["misaligned_labels"],
)
def truncated_targets(group: BatchGroup) -> Found:
    if group.objective == "seq2seq":
        yield _truncated_decoder_labels(group)
    elif group.objective == "pairs":
        yield [place for place, cut in cuts_of_pairs(group).items() if cut.loses_answer]
    else:
        yield _truncated_by_the_collator(group)
        cut = _pieces_of_long_examples(group, "truncate")
        places = [at for at, data, piece in cut if targets_of(data._example(piece.example))[piece.stop :].any()]
        yield Detail(places, 'PackedDataset cut an example, because of overflow="truncate"')


def _truncated_by_the_collator(group: BatchGroup) -> list[int]:
    """The rows that came out shorter than they went in, by tokens that were targets."""
    kept, examples = group.for_rows(group.ids.lengths), group.for_rows(group.has_labels)
    given = np.array([length_of(row, "input_ids") or 0 for row in group.rows])
    scored, places = group.for_rows(group.target_counts), []
    for place in np.flatnonzero((kept < given) & (examples > 0) & group.is_traced).tolist():
        row, count = group.rows[place], kept[place]
        mask = row.get("attention_mask")
        if type(mask) is list and len(mask) - mask.count(0) <= count:
            continue
        ids, targets = without_padding(row, "input_ids", to_numpy(row["input_ids"])), targets_of(row)
        # A piece that is only an EOS looks like padding in the batch, so the stored examples count too.
        if (packed := max(examples[place], len(group.stored_examples.get(place, ())))) > 1:
            # Each example of a packed row loses its first label anyway.
            is_lost = count < len(targets) and targets.sum() > scored[place] + packed
        else:
            start = group.example(group.ids, int((group.owners == place).argmax()))[:_COMPARED_TOKENS]
            kept_its_start = np.array_equal(start, ids[: len(start)])
            is_lost = (targets[count:] if kept_its_start else targets[: len(targets) - count]).any()
        places += [place] if is_lost else []
    return places


def _truncated_decoder_labels(group: BatchGroup) -> list[int]:
    targets, owners = group.decoder_targets, group.own_labels.owners
    kept, pad_id = np.bincount(owners, targets.lengths, len(group.rows)), group.setup.token("pad")
    first_tokens, places = dict(zip(owners.tolist(), token_at(targets, 0).tolist(), strict=True)), []
    for place, row in enumerate(group.rows):
        if (length_of(row, "labels") or 0) > kept[place] and "seq_lengths" not in row:
            stored = to_numpy(row["labels"])
            stored = stored[stored != IGNORED_LABEL]
            # A collator may turn stored padding into -100, and take off the start token that the model adds.
            lost = np.count_nonzero(stored != pad_id) - kept[place]
            places += [place] if lost > 1 or (lost == 1 and first_tokens.get(place) == stored[0]) else []
    return places


def _pieces_of_long_examples(group: BatchGroup, overflow: str) -> Iterator[tuple[int, PackedDataset, PieceOfExample]]:
    """The pieces that a `PackedDataset` with this `overflow` cut from longer examples, each with its row's place."""

    def cutting_datasets() -> list[PackedDataset]:
        found = [(one.dataset, one.dataset._too_long()) for one in find_datasets(group.loader.dataset, PackedDataset)]
        return [dataset for dataset, cut in found if cut is not None and cut.overflow == overflow]

    if datasets := group.questions.once(("overflow", overflow), cutting_datasets):
        for place, number in enumerate(group.numbers.tolist()):
            if (source := group.loader.packed_row(number)) is not None and source[0] in datasets:
                pieces = source[0]._row_contents(source[1])
                yield from ((place, source[0], piece) for piece in pieces if piece.stop - piece.start < piece.total)


def continues_elsewhere(group: BatchGroup) -> Array:
    """For each example, whether it is a piece of a longer text that goes on in another row."""
    if group.is_cut_into_blocks:
        return ~group.has_prompt
    strategy = group.setup.trainer and group.setup.trainer.packing_strategy()
    if find_datasets(group.loader.dataset, PackedDataset):
        places = [at for at, _, piece in _pieces_of_long_examples(group, "split") if piece.stop < piece.total]
        return np.isin(group.owners, places)
    # Other packed rows do not tell whether a text was split or truncated. trl's "bfd" is known to truncate.
    stored = group.stored_examples
    is_packed_data = "seq_lengths" in group.rows[0] or any(len(lengths) > 1 for lengths in stored.values())
    fills_a_row = group.ids.lengths == max(map(sum, stored.values()), default=-1)
    return np.asarray(fills_a_row & ~group.has_prompt & (is_packed_data and strategy != "bfd"))


@check(
    "split_answer",
    "Packing split an example that has a prompt, so an answer in these rows is trained without its whole prompt.",
    'Raise max_length of the PackedDataset, or pass overflow="drop".',
    objectives=["causal", "masked"],
)
def split_answer(group: BatchGroup) -> Found:
    for place, dataset, piece in _pieces_of_long_examples(group, "split"):
        question = "has a prompt", id(dataset), piece.example  # A long example has many pieces, and is read once.
        if group.questions.once(question, functools.partial(_has_prompt, dataset, piece.example)):
            yield [place]


def _has_prompt(dataset: PackedDataset, example: int) -> bool:
    return not targets_of(dataset._example(example))[1:].all()


@check(
    "joined_examples",
    "These rows are cut from examples that were joined without boundaries. The examples attend to each other, and "
    "answers are parted from their prompts.",
    'Pack whole examples: use PackedDataset, or packing_strategy="bfd" in trl.',
    objectives=["causal"],
)
def joined_examples(group: BatchGroup) -> Found:
    trainer = group.setup.trainer
    if trainer is not None and trainer.packing_strategy(group.loader.is_training) == "wrapped":
        yield Detail(group.places, 'The trainer has packing_strategy="wrapped"')
    # Blocks of plain text are how models are pretrained. With prompts, some blocks begin in the middle of an answer.
    elif group.is_cut_into_blocks and group.has_prompt.any():
        starts_scored = token_at(group.labels, 1) != IGNORED_LABEL
        if (starts_scored & group.has_prompt & any_of(group.ids, group.is_end)).any():
            yield group.places


@check(
    "scored_boundary",
    "The first token of an example is scored in these packed rows, so it is predicted from the example before it.",
    "Set the first label of each example to -100, as the collators of collatekit do.",
    objectives=["causal"],
    unless=["misaligned_labels", "scored_padding", "wrong_objective"],
)
def scored_boundary(group: BatchGroup) -> Found:
    if group.shares_its_row.any() and group.loss_shift:
        follows = np.concatenate([Rows(part.text.found.counts).positions() > 0 for part in group.parts])
        yield group.owners[follows & (group.ids.lengths > 0) & (token_at(group.labels, 0) != IGNORED_LABEL)]


@check(
    "split_after_packing",
    "These rows are a subset of a PackedDataset, as after random_split.",
    "Each epoch puts other examples in a row, so rows that are held out do not hold out their examples. "
    + SPLIT_BEFORE_PACKING,
    training_only=True,
)
def split_after_packing(group: BatchGroup) -> Found:
    subsets = [found.dataset for found in find_datasets(group.loader.dataset, PackedDataset) if found.in_subset]
    if subsets:
        sources = map(group.loader.packed_row, group.numbers.tolist())
        yield [place for place, source in enumerate(sources) if source is None or source[0] in subsets]
