"""Many batches as flat arrays, so that each check takes a few calls however small the batches are.

A "place" is a row's index in the group. `BatchGroup.numbers` has its number in the dataset.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..backends import Array
from ..chat.turns import Turn
from ..layout.unpacking import Unpacked
from ..rows.conventions import IGNORED_LABEL
from ..rows.ragged import Ragged, Rows
from .by_example import among, any_of, any_outside, runs_at_ends
from .collated_batch import CollatedBatch, IdColumn
from .dataset_rows import Pair, columns_of, example_lengths, is_packed, length_of, pair_of
from .failures import CannotCheck, Crash
from .model_questions import Attempt, ModelQuestions
from .objective import Objective

_ALIGNED = ("tokens", "masked", "causal", "pairs")
_SHORTEST_BLOCK = 16  # tokens
_TRIES = 8  # small batches that have to fail before all rows are blamed


class PlacedIds(NamedTuple):
    """One column of ids in one batch."""

    batch: CollatedBatch
    text: IdColumn
    places: Array  # of the batch's rows
    owners: Array  # the place of each example's row
    is_traced: bool  # whether the owners are certain


class BatchGroup:
    """The examples of some batches, without padding. Unless it says otherwise, an array has one entry an example."""

    def __init__(self, batches: list[CollatedBatch], objective: Objective, questions: ModelQuestions) -> None:
        self.batches, self.objective, self.questions = batches, objective, questions
        self.setup, self.loader, self.keys = questions.setup, questions.loader, batches[0].keys
        self.numbers = np.array([number for one in batches for number in one.numbers])
        self.passed = [row for one in batches for row in one.rows]  # as the collator got them
        self.rows = list(map(columns_of, self.passed))
        is_whole = all(one.stored is one.rows for one in batches)
        self.stored = self.rows if is_whole else [columns_of(row) for one in batches for row in one.stored]
        self.places = np.arange(len(self.rows))
        self.batch_places = np.split(self.places, np.cumsum([len(one.rows) for one in batches])[:-1])

        self.parts = [
            PlacedIds(one, text, places, *self._trace(text.found, text.ids, places))
            for one, places in zip(batches, self.batch_places, strict=True)
            for text in one.texts
        ]
        self.owners = _joined(part.owners for part in self.parts)
        self._examples = Rows(_joined(part.text.found.examples.lengths for part in self.parts))
        self.ids = self.tokens((part.text.ids for part in self.parts), 0)
        self.cells = sum(part.text.ids.size for part in self.parts)

    def tokens(self, columns: Iterable[Array | None], default: int) -> Ragged:
        """Each example's entries in a column of each part, or `default` if that does not line up with the ids."""
        values = []
        for part, column in zip(self.parts, columns, strict=True):
            found = part.text.found
            if column is None or column.shape != part.text.ids.shape:
                values.append(np.full(found.examples.total, default))
            else:
                values.append(column.ravel() if found.present is None else column.ravel()[found.present])
        return Ragged(_joined(values), self._examples)

    def column(self, name: str, default: int) -> Ragged:
        return self.tokens((part.batch.arrays.get(name) for part in self.parts), default)

    def for_examples(self, per_part: Sequence[object]) -> Array:
        return np.array(per_part, bool).repeat([len(part.owners) for part in self.parts])

    def for_rows(self, per_example: Array) -> Array:
        """The sum over each row's examples."""
        return np.bincount(self.owners, per_example, len(self.rows)).astype(np.int64)

    def example(self, column: Ragged, index: int) -> Array:
        return column.values[column.rows.starts[index] : column.rows.ends[index]]

    # Which row an example came from.

    @functools.cached_property
    def stored_examples(self) -> dict[int, list[int]]:
        """The lengths of the examples in each row that is stored packed."""
        return {place: example_lengths(row) for place, row in enumerate(self.rows) if is_packed(row)}

    def _trace(self, found: Unpacked, ids: Array, places: Array) -> tuple[Array, bool]:
        """The place of each example's row, and whether that is certain."""
        count, batch_rows = len(found.examples), len(found.counts)
        if batch_rows == len(places):
            return places if count == batch_rows and min(found.counts) else places.repeat(found.counts), True
        if ids.ndim > 2 and not batch_rows % len(places):  # The choices of a row stand together.
            return places.repeat(batch_rows // len(places))[found.row_numbers()], True
        if self.objective == "pairs" and count == 2 * len(places):
            return places.repeat(2) if self._is_interleaved(found.tokens(ids.ravel()), places) else np.tile(
                places, 2
            ), True
        sizes = [len(self.stored_examples.get(at, [1] * (length_of(self.rows[at], "input_ids") != 0))) for at in places]
        if sum(sizes) == count:
            return places.repeat(sizes), batch_rows == 1
        return np.resize(places, count), batch_rows == 1 and count == len(places)

    def _is_interleaved(self, ids: Ragged, places: Array) -> bool:
        """Whether each rejected answer follows its chosen one. Usually all chosen answers come first."""
        pairs = [pair for place in places if (pair := self.pairs[place]) is not None]
        lengths = [len(pair.prompt) + len(pair[side]) for side in (1, 2) for pair in pairs]
        if len(pairs) < len(places) or lengths == ids.rows.sizes:
            return False

        def matches(order: list[tuple[Pair, Array]]) -> int:
            """Truncation keeps the start or the end, so count the examples that have one of them."""
            count = 0
            for index, (pair, answer) in enumerate(order):
                whole, own = np.concatenate([pair.prompt, answer]), self.example(ids, index)
                count += np.array_equal(own, whole[: len(own)]) or np.array_equal(own, whole[len(whole) - len(own) :])
            return count

        stacked = [(pair, pair[side]) for side in (1, 2) for pair in pairs]
        return matches([(pair, answer) for pair in pairs for answer in pair[1:]]) > matches(stacked)

    @functools.cached_property
    def is_traced(self) -> Array:
        """For each row, whether it is certain which examples it became."""
        traced = np.ones(len(self.rows), bool)
        traced[_joined(part.places for part in self.parts if not part.is_traced)] = False
        return traced

    @functools.cached_property
    def shares_its_row(self) -> Array:
        """Whether the example stands beside another one in a row of the batch."""
        counts = np.array([count for part in self.parts for count in part.text.found.counts], np.int64)
        return (counts > 1).repeat(counts)

    @functools.cached_property
    def pairs(self) -> list[Pair | None]:
        return list(map(pair_of, self.stored))

    @functools.cached_property
    def sides(self) -> dict[int, tuple[int, int]]:
        """The chosen and the rejected example of each row that became exactly those two."""
        order, counts = self.owners.argsort(kind="stable"), np.bincount(self.owners, minlength=len(self.rows))
        firsts = counts.cumsum() - counts
        places = np.flatnonzero((counts == 2) & self.is_traced).tolist()
        return {place: (int(order[firsts[place]]), int(order[firsts[place] + 1])) for place in places}

    # Labels that line up with the ids.

    def _labels_of(self, part: PlacedIds) -> Array | None:
        labels, mask = part.batch.labels, part.batch.arrays.get("completion_mask")
        if self.objective == "pairs" and mask is not None and mask.shape == part.text.ids.shape:
            labels = np.where(mask != 0, part.text.ids, IGNORED_LABEL)
        is_aligned = self.objective in _ALIGNED and labels is not None and labels.shape == part.text.ids.shape
        return labels if is_aligned else None

    @functools.cached_property
    def label_arrays(self) -> list[Array | None]:
        """For each part, its labels with their padding, if they line up with its ids."""
        return list(map(self._labels_of, self.parts))

    @functools.cached_property
    def has_labels(self) -> Array:
        return self.for_examples([labels is not None for labels in self.label_arrays])

    @functools.cached_property
    def given_labels(self) -> Ragged:
        return self.tokens(self.label_arrays, IGNORED_LABEL)

    @functools.cached_property
    def loss_shift(self) -> int:
        """How many cells the loss shifts the labels. A causal model's own loss shifts them by one."""
        if self.objective != "causal":
            return 1
        try:
            return 0 if "shift_labels" in self.keys else self.usual_step().loss_shift()
        except (CannotCheck, Crash):  # The check of the step reports this.
            return 1

    @functools.cached_property
    def labels(self) -> Ragged:
        """What each token is trained to be. If the loss does not shift the labels, they are moved to their tokens."""
        if self.loss_shift:
            return self.given_labels
        moved = np.roll(self.given_labels.values, 1)
        moved[self._examples.firsts()] = IGNORED_LABEL
        return self.ids.like(moved)

    @functools.cached_property
    def scored(self) -> Array:
        """For each token, whether it is a target. Nothing predicts an example's first token."""
        scored: Array = self.labels.values != IGNORED_LABEL
        if self.objective in ("causal", "pairs"):
            scored[self._examples.firsts()] = False
        return scored

    @functools.cached_property
    def target_counts(self) -> Array:
        return self._examples.sum(self.scored)

    @functools.cached_property
    def original_ids(self) -> Ragged:
        """The ids as they were before any masking."""
        if self.objective != "masked":
            return self.ids
        return self.ids.like(np.where(self.scored, self.labels.values, self.ids.values))

    @functools.cached_property
    def is_end(self) -> Array:
        """For each token, whether it ends a text or a turn."""
        return among(self.ids.values, self.setup.end_ids)

    @functools.cached_property
    def has_prompt(self) -> Array:
        """Whether the labels spare some of the example's text."""
        spared = ~self.scored
        spared[self._examples.firsts()] = False
        if spared.any():
            spared &= ~self.is_end & ~among(self.ids.values, self.setup.placeholder_ids)
        return any_of(self.ids, spared)

    # Labels that stand by themselves: a decoder's, or classes.

    @functools.cached_property
    def own_labels(self) -> "OwnLabels":
        values, lengths, owners = [], [], []
        for one, places in zip(self.batches, self.batch_places, strict=True):
            if self.objective in ("classes", "seq2seq") and (own := one.own_labels()) is not None:
                labels, found = own
                values.append(found.tokens(labels).values)
                lengths.append(found.examples.lengths)
                owners.append(self._trace(found, labels, places)[0])
        return OwnLabels(Ragged(_joined(values), _joined(lengths)), _joined(owners))

    @functools.cached_property
    def decoder_targets(self) -> Ragged:
        labels = self.own_labels.labels
        return labels.keep(labels.values != IGNORED_LABEL)

    # What the model can be run on.

    @functools.cached_property
    def out_of_range(self) -> Array:
        """The places of the rows with a value that the model has no embedding, class or position for."""
        setup, ids, own = self.setup, self.ids, self.own_labels
        is_bad = (ids.lengths > setup.position_limit) | any_outside(ids, setup.id_limit, *setup.placeholder_ids)
        limit = setup.class_limit if self.objective in ("tokens", "classes") else setup.label_limit
        if self.has_labels.any():
            is_bad |= any_outside(self.given_labels, limit, IGNORED_LABEL, *setup.placeholder_ids)
        if "token_type_ids" in self.keys:
            is_bad |= any_outside(self.column("token_type_ids", 0), setup.limit("type_vocab_size"))
        if "position_ids" in self.keys:
            is_bad |= any_outside(self.column("position_ids", 0), setup.limit("max_position_embeddings"))
        own_is_bad = any_outside(own.labels, limit, IGNORED_LABEL)
        if self.objective == "seq2seq":
            own_is_bad |= self.decoder_targets.lengths > setup.limit("max_target_positions", "max_position_embeddings")
        return np.concatenate([self.owners[is_bad], own.owners[own_is_bad]])

    def usual_step(self) -> Attempt:
        """A step on ordinary rows of the first group. It has an error only if other rows fail too."""

        def candidates() -> Iterator[list[object]]:
            size = min(len(self.batches[0].rows), 2)
            is_safe = ~np.isin(self.places, self.out_of_range)  # On a GPU, a bad id ends the process.
            by_length = [at for at in self.for_rows(self.ids.lengths).argsort(kind="stable") if is_safe[at]]
            shortest = [by_length[start : start + size] for start in range(0, _TRIES * size, size)]
            for places in filter(None, [*shortest, [at for at in self.batch_places[0] if is_safe[at]]]):
                yield [self.passed[at] for at in places]

        step = functools.partial(self.questions.first_step_that_works, candidates(), self.objective == "causal")
        return self.questions.once("usual step", step)

    # Padding.

    @functools.cached_property
    def pad_runs(self) -> tuple[Array, Array]:
        """How many pad tokens stand at the start and at the end of each example, where no mask hides them."""
        return runs_at_ends(self.ids, self.original_ids.values == self.setup.token("pad"))

    @functools.cached_property
    def left_padding(self) -> Array:
        """How many cells of padding come before the example in its row."""
        counts = []
        for part in self.parts:
            found = part.text.found
            if found.present is None or len(found.examples) != len(found.counts):
                counts.append(np.zeros(len(found.examples), np.int64))
            else:
                counts.append(found.present.reshape(len(found.counts), -1).argmax(1))
        return _joined(counts)

    @functools.cached_property
    def right_padding(self) -> Array:
        widths = np.repeat([part.text.ids.shape[-1] for part in self.parts], [len(part.owners) for part in self.parts])
        return np.where(self.shares_its_row, 0, widths - self.ids.lengths - self.left_padding)

    # What kind of text it is.

    @functools.cached_property
    def is_cut_into_blocks(self) -> bool:
        """Whether the rows are equal cuts of joined documents, as `run_clm` makes them. The first group decides."""
        return self.questions.once("blocks", self._looks_like_blocks)

    def _looks_like_blocks(self) -> bool:
        lengths = self.ids.lengths
        if self.objective != "causal" or self.stored_examples or lengths.max(initial=0) < _SHORTEST_BLOCK:
            return False
        full = np.flatnonzero((lengths == lengths.max()) & (self.pad_runs[1] < 3))
        # Texts that were truncated to one length often begin alike, as all chats do.
        _, counts = np.unique(
            self.ids.values[self.ids.rows.starts[full, None] + np.arange(3)], axis=0, return_counts=True
        )
        return len(full) >= max(0.9 * len(lengths) - 1, 2) and 2 * counts.max(initial=0) <= len(full)

    @functools.cached_property
    def chats(self) -> dict[int, list[Turn]]:
        """The turns of each example that is a conversation with labels."""
        reader = self.setup.turn_reader
        if reader is None or self.objective not in ("causal", "pairs"):
            return {}
        examples = np.flatnonzero(self.has_labels).tolist()
        return {index: turns for index in examples if (turns := reader.turns(self.example(self.ids, index)))}

    def answers(self) -> Iterator[tuple[int, Turn, Array, Array]]:
        """Each assistant's turn with a target: its example, the turn, the example's ids, and which are scored."""
        scored = self.ids.like(self.scored)
        for index, turns in self.chats.items():
            ids, own = self.example(self.ids, index), self.example(scored, index)
            for turn in turns:
                if turn.role == "assistant" and own[turn.words : turn.end].any():
                    yield index, turn, ids, own


class OwnLabels(NamedTuple):
    labels: Ragged
    owners: Array


def _joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate(list(arrays) or [np.zeros(0, np.int64)])
