"""What packing did to the examples."""

from collections.abc import Iterator

import numpy as np

from ...backends import Array
from ...packing.dataset import PackedDataset, PieceOfExample
from ...packing.wrappers import find_datasets
from ...rows.conventions import IGNORED_LABEL
from ...rows.ragged import Rows
from ..batch_group import BatchGroup
from ..by_example import any_of, token_at
from ..dataset_rows import targets_of
from ..faults import Fault
from .registry import Found, check, rows, targets


def pieces_of_long_examples(group: BatchGroup, overflow: str) -> Iterator[tuple[int, PackedDataset, PieceOfExample]]:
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
    """For each text with targets, whether it is a piece of a longer one that goes on in another row."""
    if group.objective != "causal":
        return np.zeros(len(group.outputs.ids), bool)
    if group.is_cut_into_blocks:
        return ~group.has_prompt
    if group.is_in_windows and group.is_end.any():  # The last window of a text has its end.
        return np.asarray(group.ids.lengths == group.ids.lengths.max())
    strategy = group.setup.trainer and group.setup.trainer.packing_strategy()
    if find_datasets(group.loader.dataset, PackedDataset):
        places = [at for at, _, piece in pieces_of_long_examples(group, "split") if piece.stop < piece.total]
        return np.isin(group.owners, places)
    # Other packed rows do not tell whether a text was split or truncated. trl's "bfd" is known to truncate.
    stored = group.stored_examples
    is_packed_data = "seq_lengths" in group.rows[0] or any(len(lengths) > 1 for lengths in stored.values())
    fills_a_row = group.ids.lengths == max(map(sum, stored.values()), default=-1)
    return np.asarray(fills_a_row & ~group.has_prompt & (is_packed_data and strategy != "bfd"))


@check(targets, "causal", "masked")
def split_answer(group: BatchGroup) -> Found:
    """Packing split an example that has a prompt, so an answer in these rows is trained without its whole prompt.
    Fix: Raise max_length of the PackedDataset, or pass overflow="drop"."""
    has_prompt: dict[tuple[int, int], bool] = group.questions.once("has a prompt", dict)  # Each example is read once.
    for place, dataset, piece in pieces_of_long_examples(group, "split"):
        if (key := (id(dataset), piece.example)) not in has_prompt:
            has_prompt[key] = not targets_of(dataset._example(piece.example))[1:].all()
        yield Fault([place] * has_prompt[key])


@check(targets, "causal")
def joined_examples(group: BatchGroup) -> Found:
    """These rows are cut from examples that were joined without boundaries, so answers lose their prompts.
    Fix: Pack whole examples: use PackedDataset, or packing_strategy="bfd" in trl."""
    trainer = group.setup.trainer
    if trainer is not None and trainer.packing_strategy(group.loader.is_training) == "wrapped":
        yield Fault(group.places, 'The trainer has packing_strategy="wrapped"')
    # Blocks of plain text are how models are pretrained. With prompts, some blocks begin in the middle of an answer.
    elif group.is_cut_into_blocks and group.has_prompt.any():
        starts_scored = token_at(group.labels, 1) != IGNORED_LABEL
        if (starts_scored & group.has_prompt & any_of(group.ids, group.is_end)).any():
            yield Fault(group.places)


@check(targets, "causal", unless="misaligned_labels scored_padding wrong_objective")
def scored_boundary(group: BatchGroup) -> Found:
    """The first token of an example is scored in these packed rows, so it is predicted from the example before it.
    Fix: Set the first label of each example to -100, as the collators of collatekit do."""
    if group.shares_its_row.any() and group.scoring.shift:
        follows = np.concatenate([Rows(part.text.found.counts).positions() > 0 for part in group.parts])
        is_scored = follows & (group.ids.lengths > 0) & (token_at(group.labels, 0) != IGNORED_LABEL)
        yield group.inputs._replace(labels=group.labels.values).at(group.ids.rows.starts[is_scored])


@check(rows, training_only=True)
def split_after_packing(group: BatchGroup) -> Found:
    """These rows are a subset of a PackedDataset, as after random_split.
    Fix: Split the examples first, and make one PackedDataset from each part. Each epoch puts other examples in a row,
    so rows that are held out do not hold out their examples."""
    subsets = [found.dataset for found in find_datasets(group.loader.dataset, PackedDataset) if found.in_subset]
    if subsets:
        sources = map(group.loader.packed_row, group.numbers.tolist())
        yield Fault([place for place, source in enumerate(sources) if source is None or source[0] in subsets])
