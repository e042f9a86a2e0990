"""Many batches as flat arrays, so that each check takes a few calls however small the batches are.

A "place" is a row's index in the group. `BatchGroup.numbers` has its number in the dataset.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import AnyStr, NamedTuple

import numpy as np

from ..backends import Array
from ..chat.turns import Turn
from ..layout.unpacking import Unpacked
from ..rows.conventions import IGNORED_LABEL
from ..rows.ragged import Ragged, Rows
from ..trainer.copied_state import with_own_state
from .by_example import any_of, runs_at_ends, token_at
from .collated_batch import TARGET_NAMES, CollatedBatch, IdColumn
from .dataset_rows import columns_of, example_lengths, length_of, letters, stored_texts, text_of
from .faults import CannotCheck, Crash, Fault, Text, running_users_code
from .model_questions import Attempt, ModelQuestions
from .scoring import Scoring
from .shown_examples import unpack_labels

_SHORTEST_BLOCK = 16  # tokens
_TRIES = 8  # small batches that have to fail before all rows are blamed


class PlacedIds(NamedTuple):
    """One column of ids in one batch."""

    batch: CollatedBatch
    text: IdColumn
    labels: Array | None  # with their padding, if they line up with the ids
    places: Array  # of the batch's rows
    owners: Array  # the place of each example's row
    is_traced: bool  # whether the owners are certain


class BatchGroup:
    """The examples of some batches, without padding. Unless it says otherwise, an array has one entry an example."""

    def __init__(self, batches: list[CollatedBatch], scoring: Scoring, questions: ModelQuestions) -> None:
        self.batches, self.scoring, self.objective, self.questions = batches, scoring, scoring.objective, questions
        self.setup, self.loader, self.keys = questions.setup, questions.loader, batches[0].keys
        self.is_first = False  # among the groups that are checked
        self.numbers = np.array([number for one in batches for number in one.numbers])
        self.passed = [row for one in batches for row in one.rows]  # as the collator got them
        self.rows = list(map(columns_of, self.passed))
        is_whole = all(one.stored is one.rows for one in batches)
        self.stored = self.rows if is_whole else [columns_of(row) for one in batches for row in one.stored]
        self.stored_examples = {at: sizes for at, sizes in enumerate(map(example_lengths, self.rows)) if sizes}
        self.places = np.arange(len(self.rows))
        self.batch_places = np.split(self.places, np.cumsum([len(one.rows) for one in batches])[:-1])
        self.parts = [
            PlacedIds(one, text, scoring.labels_of(one, text), places, *self._trace(text.found, text.ids, places))
            for one, places in zip(batches, self.batch_places, strict=True)
            for text in one.texts
        ]
        self.owners = _joined(part.owners for part in self.parts)
        self.is_traced = ~np.isin(self.places, _joined(part.places for part in self.parts if not part.is_traced))
        self._examples = Rows(_joined(part.text.found.examples.lengths for part in self.parts))
        self.ids = self.tokens((part.text.ids for part in self.parts), 0)
        self.cells = sum(part.text.ids.size for part in self.parts)
        counts = _joined(np.array(part.text.found.counts) for part in self.parts)
        self.shares_its_row = (counts > 1).repeat(counts)  # whether the example stands beside another one
        self.is_end = np.isin(self.ids.values, self.setup.end_ids)  # for each token
        self._read_labels()
        self.decoder_text = self._labels_by_themselves()
        self.outputs = self.decoder_text if self.objective == "seq2seq" else self.inputs  # the text with the targets
        self.class_columns: list[str] = [  # those with a target for each whole row
            name
            for name, values in batches[0].arrays.items()
            if TARGET_NAMES.search(name) and (values.ndim == 1 or self.objective in ("classes", "rows"))
            if all(np.shape(one.arrays.get(name, 0))[:1] == (len(one.rows),) for one in batches)
        ]
        # How many pad tokens stand at the start and at the end of each example, where no mask hides them.
        self.pad_runs = runs_at_ends(self.ids, self.original_ids.values == self.setup.pad_id)
        overlap = questions.once(("overlap", scoring), self._rows_overlap)
        if overlap:  # A window may begin with context.
            self.has_prompt &= token_at(self.labels, 1) != IGNORED_LABEL
        self.is_cut_into_blocks = questions.once(("blocks", scoring), self._looks_like_blocks)
        has_more_rows = 0 < questions.record_count < (self.loader.count(None) or 0)
        self.is_in_windows = overlap or (has_more_rows and not self.has_prompt.any())  # Long texts go on in other rows.
        self.range_faults = list(self._out_of_range())
        self.out_of_range = _joined(np.asarray(fault.places) for fault in self.range_faults)

    def _read_labels(self) -> None:
        self.has_labels = self.for_examples([part.labels is not None for part in self.parts])
        self.labels = self.given_labels = self.tokens((part.labels for part in self.parts), IGNORED_LABEL)
        if not self.scoring.shift:  # The loss does not shift the labels, so they are moved to their tokens.
            self.labels = self.ids.like(np.roll(self.labels.values, 1))
        self.scored: Array = self.labels.values != IGNORED_LABEL  # for each token
        spared, firsts = ~self.scored & ~self.is_end, self._examples.firsts()
        spared[firsts] = False
        if self.objective in ("causal", "pairs"):  # Nothing predicts an example's first token.
            self.scored[firsts] = False
        self.target_counts = self._examples.sum(self.scored)
        self.has_prompt = any_of(self.ids, spared & ~np.isin(self.ids.values, self.setup.placeholder_ids))
        labels = np.where(self.scored, self.labels.values, IGNORED_LABEL)
        self.inputs = Text(self.ids, labels, self.owners, self.objective == "tokens")
        is_masked = self.objective == "masked"
        self.original_ids = self.ids.like(np.where(self.scored, labels, self.ids.values)) if is_masked else self.ids

    def _labels_by_themselves(self) -> Text:
        """A decoder's labels or classes, without those that are ignored."""
        values, lengths, owners = [], [], []
        for one, places in zip(self.batches, self.batch_places, strict=True):
            if self.objective in ("classes", "seq2seq") and one.labels is not None and one.labels.ndim:
                found = unpack_labels(one.arrays, one.labels.reshape(len(one.labels), -1))
                values.append(found.tokens(one.labels.ravel()).values)
                lengths.append(found.examples.lengths)
                owners.append(self._trace(found, one.labels.ravel(), places)[0])
        labels = _joined(values)
        kept = Ragged(labels, _joined(lengths)).keep((labels != IGNORED_LABEL) & (labels != self.scoring.skipped_id))
        return Text(kept, kept.values, _joined(owners))

    def tokens(self, columns: Iterable[Array | None], default: int) -> Ragged:
        """Each example's entries in a column of each part, or `default` if that does not line up with the ids."""
        values = []
        for (_, text, *_), column in zip(self.parts, columns, strict=True):
            cells = column if column is not None and column.shape == text.ids.shape else np.full(text.ids.size, default)
            values.append(text.found.tokens(cells.ravel()).values)
        return Ragged(_joined(values), self._examples)

    def column(self, name: str, default: int) -> Ragged:
        return self.tokens((part.batch.arrays.get(name) for part in self.parts), default)

    def class_column(self, name: str) -> Array:
        return _joined(one.arrays[name].ravel() for one in self.batches)

    def row_labels(self) -> list[Array]:
        """Each row's class or rating. The list is empty if the rows have none."""
        return [row for one in self.batches for name in self.class_columns[:1] for row in one.arrays[name]]

    def for_examples(self, per_part: Sequence[object]) -> Array:
        return np.array(per_part, bool).repeat([len(part.owners) for part in self.parts])

    def for_rows(self, per_example: Array) -> Array:
        """The sum over each row's examples."""
        return np.bincount(self.owners, per_example, len(self.rows)).astype(np.int64)

    def by_row(self, owners: Array) -> list[Array]:
        """For each row, the indices of its examples."""
        return np.split(owners.argsort(kind="stable"), np.bincount(owners, minlength=len(self.rows)).cumsum())[:-1]

    def _trace(self, found: Unpacked, ids: Array, places: Array) -> tuple[Array, bool]:
        """The place of each example's row, and whether that is certain."""
        count, batch_rows = len(found.examples), len(found.counts)
        if batch_rows == len(places):
            return places.repeat(found.counts), True
        if ids.ndim > 2 and not batch_rows % len(places):  # The choices of a row stand together.
            return places.repeat(batch_rows // len(places))[found.row_numbers()], True
        if self.objective == "pairs" and count == 2 * len(places):
            # Usually all chosen answers come first, but each rejected answer may also follow its chosen one.
            own = np.split(found.tokens(ids.ravel()).values.astype(np.int64), found.examples.ends)[:-1]
            wholes = [text.ids.tobytes() for place in places for text in stored_texts(self.stored[place])]
            if wholes or not hasattr(self.setup.tokenizer, "decode"):
                stacked, in_turn = _fitting_in_each_order(wholes, lambda at, whole: own[at].tobytes() in whole, count)
            else:  # The collator tokenizes, so the texts tell.
                sides = [text_of(self.stored[at], side) for at in places for side in ("chosen", "rejected")]
                seen, ends = list(map(self.setup.letters, own)), [letters(side)[-64:] for side in sides]
                stacked, in_turn = _fitting_in_each_order(ends, lambda at, end: end in seen[at], count)
            return places.repeat(2) if in_turn > stacked else np.tile(places, 2), True
        sizes = [len(self.stored_examples.get(at, [1] * (length_of(self.rows[at], "input_ids") != 0))) for at in places]
        if sum(sizes) == count:
            return places.repeat(sizes), batch_rows == 1
        return np.resize(places, count), batch_rows == 1 and count == len(places)

    def _out_of_range(self) -> Iterator[Fault]:
        """The values that the model has no embedding, class or position for."""

        def outside(values: Array, limit: float, *allowed: int) -> Array:
            is_outside: Array = ((values < 0) | (values >= limit)) & ~np.isin(values, allowed)
            return is_outside & (values.dtype.kind != "f")

        setup, inputs, own = self.setup, self.inputs, self.decoder_text
        fix = "Use the model's own tokenizer, or call model.resize_token_embeddings(len(tokenizer))."
        yield inputs.at(outside(self.ids.values, setup.id_limit, *setup.placeholder_ids), "An id has no embedding", fix)
        limit, fix = setup.label_limit, "Use the model's own tokenizer for the labels, and ignore a label with -100."
        if self.objective in ("classes", "tokens"):
            limit = max(setup.limit("num_labels"), 2) if setup.classifies else np.inf
            limit += bool(setup.limit("num_labels") >= 2 and (own.labels == limit).any() and self.is_ordinal())
            fix = "Number the classes from 0, and load the model with their num_labels."
        for text, labels in (inputs, self.given_labels.values), (own, own.labels):
            is_outside = outside(labels, limit, IGNORED_LABEL, *setup.placeholder_ids)
            fault = text.at(is_outside, "A label is out of range", fix)
            yield fault._replace(text=None, tokens=None) if self.objective == "classes" else fault
        most, too_long = setup.limit("max_position_embeddings"), "The model has too few positions for the row"
        for name, size in ("token_type_ids", setup.limit("type_vocab_size")), ("position_ids", most):
            if name in self.keys:
                yield inputs.at(outside(self.column(name, 0).values, size), name, f"Keep {name} below {size}.")
        most -= setup.runner.reserved_positions if setup.runner else 0
        yield inputs.at_ends(self.ids.lengths > most, too_long, f"Truncate the rows to {most} tokens.")
        most = setup.limit("max_target_positions", "max_position_embeddings") if self.outputs is own else np.inf
        yield own.at_ends(own.ids.lengths > most, too_long, f"Truncate the labels to {most} tokens.")

    def is_ordinal(self) -> bool:
        """Whether the loss raises no logit for the class 0. Each logit then stands for a step between two classes."""
        with contextlib.suppress(CannotCheck):
            if self.setup.has_own_loss and self.setup.classifies and "labels" in self.class_columns:
                row, classes = (
                    self.passed[self.for_rows(self.ids.lengths).argmin()],
                    int(self.setup.limit("num_labels")),
                )
                found = self.questions.once(
                    "class 0", lambda: self.questions.label_gradient([row], "labels", classes, 0)
                )
                return found is not None and found[0].min(initial=0) >= 0 and bool((found[0][:, 0] > 1e-7).any())
        return False

    def usual_step(self) -> Attempt:
        """A step on ordinary rows of the first group. It has an error only if other rows fail too."""
        is_safe = ~np.isin(self.places, self.out_of_range)  # On a GPU, a bad id ends the process.
        by_length = [at for at in self.for_rows(self.ids.lengths).argsort(kind="stable") if is_safe[at]]
        # The second row is longer than the first, so that the step shows what the loss does with padding.
        pairs = zip(by_length[:_TRIES], by_length[len(by_length) // 2 :], strict=False)
        tried = [*(pair[: len(self.batches[0].rows)] for pair in pairs), by_length[: len(self.batches[0].rows)][:2]]
        candidates = ([self.passed[at] for at in places] for places in tried if places)
        return self.questions.once("usual step", lambda: self.questions.first_step_that_works(candidates))

    @functools.cached_property
    def padding(self) -> tuple[Array, Array]:
        """How many cells of padding come before the example in its row, and how many after it."""
        cells = (part.text.found.cells().slice(0, 1).sum() % max(part.text.ids.shape[-1], 1) for part in self.parts)
        widths = np.repeat([part.text.ids.shape[-1] for part in self.parts], [len(part.owners) for part in self.parts])
        left = _joined(cells) * ~self.shares_its_row
        return left, (widths - self.ids.lengths - left) * ~self.shares_its_row

    def _rows_overlap(self) -> bool:
        """Whether the end of the longest rows comes again inside the dataset's next row, as in sliding windows."""
        lengths, count, repeats = self.ids.lengths, self.loader.count(None) or 0, []
        if self.stored_examples or len(self.ids) != len(self.rows) or lengths.max(initial=0) < _SHORTEST_BLOCK:
            return False
        for index in np.flatnonzero((lengths == lengths.max()) & (self.numbers + 1 < count))[:_TRIES]:
            end = self.setup.words(self.original_ids.values[: self.ids.rows.ends[index]][-_SHORTEST_BLOCK:])[-6:]
            with contextlib.suppress(Crash), running_users_code():
                row = columns_of(with_own_state(self.loader.dataset)[int(self.numbers[index]) + 1])
                repeats += [end.tobytes() in self.setup.words(one.ids)[:-1].tobytes() for one in stored_texts(row)[:1]]
        return 2 * sum(repeats) > len(repeats) > 2

    def _looks_like_blocks(self) -> bool:
        """Whether the rows are equal cuts of joined documents, as `run_clm` makes them."""
        lengths, trainer = self.ids.lengths, self.setup.trainer
        if self.stored_examples or lengths.max(initial=0) < _SHORTEST_BLOCK:
            return False
        if self.objective != "causal":  # Only the first block of an encoder's documents is sure to begin with one.
            is_cut = ~np.isin(token_at(self.original_ids, 0), self.setup.start_ids) & (lengths == lengths.max())
            return self.objective == "masked" and bool(is_cut.mean() > 0.5)
        # A block has no text of its own. And where a trainer cuts at this length, only an end token shows a join.
        has_text = any(isinstance(one, str) and len(one) > 2 * lengths.max() for one in self.stored[0].values())
        if has_text or (trainer is not None and trainer.max_length == lengths.max() and not self.is_end.any()):
            return False
        starts = self.ids.rows.starts[(lengths == lengths.max()) & (self.pad_runs[1] < 3)]
        # Texts that were truncated to one length often begin alike, as all chats do.
        _, counts = np.unique(self.ids.values[starts[:, None] + np.arange(3)], axis=0, return_counts=True)
        return bool(len(starts) >= max(0.9 * len(lengths) - 1, 2) and 2 * counts.max(initial=0) <= len(starts))

    @functools.cached_property
    def chats(self) -> dict[int, list[Turn]]:
        """The turns of each example that is a conversation."""
        if (reader := self.setup.turn_reader) is None or self.objective not in ("causal", "pairs"):
            return {}
        return {index: turns for index in range(len(self.ids)) if (turns := reader.turns(self.inputs.example(index)))}

    def prompts_and_answers(self, left_out: str = "") -> Iterator[tuple[int, Array, Array]]:
        """Each with the place of its row. Of several texts in a row, the second one is the answer."""
        own = self.by_row(self.owners)
        for index, place in enumerate(self.outputs.owners.tolist()) if self.parts else ():
            ids, turns = self.outputs.example(index), self.chats.get(index, [])
            if self.objective == "seq2seq" or (len(self.batches[0].texts) > 1 and index == own[place][1]):
                yield place, self.inputs.example(own[place][0]), ids
            elif any(turn.role == "assistant" for turn in turns):
                asked = [ids[turn.start + 2 : turn.end] for turn in turns if turn.role not in ("assistant", left_out)]
                answers = [ids[turn.words : turn.end] for turn in turns if turn.role == "assistant"]
                yield place, np.concatenate([ids[: turns[0].start * (not asked)], *asked]), np.concatenate(answers)
            elif self.has_prompt[index] and self.objective in ("causal", "pairs"):
                is_scored = self.scored[self.ids.rows.starts[index] :][: len(ids)]
                yield place, ids[~is_scored], ids[is_scored]

    def answers(self) -> Iterator[tuple[int, Turn, Array, Array]]:
        """Each assistant's turn with a target, with its example's first token, its ids, and which are scored."""
        for index, turns in self.chats.items():
            start, ids = int(self.ids.rows.starts[index]), self.inputs.example(index)
            for turn in turns:
                if turn.role == "assistant" and self.scored[start + turn.words : start + turn.end].any():
                    yield start, turn, ids, self.scored[start : start + len(ids)]


def _fitting_in_each_order(sides: list[AnyStr], fits: Callable[[int, AnyStr], bool], count: int) -> list[int]:
    """How many of a batch's examples fit their side if the chosen sides come first, and if the sides take turns."""
    orders = [*range(0, count, 2), *range(1, count, 2)], range(count)
    return [sum(fits(at, sides[side]) for at, side in enumerate(order) if side < len(sides)) for order in orders]


def _joined(arrays: Iterable[Array]) -> Array:
    return np.concatenate(list(arrays) or [np.zeros(0, np.int64)])
