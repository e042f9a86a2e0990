"""Faults that show only over the whole dataset."""

import array
import collections
import itertools
from collections.abc import Iterator

import numpy as np

from ...backends import Array
from ...objectives.vocabulary import vocabulary_size
from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..dataset_rows import letters, stored_texts, word_runs
from ..faults import FEWEST_ROWS, CannotCheck, Fault, Text
from ..printing import counted
from ..sample import SampledRow, places_of, record_of, sample_of
from .learning import changes_the_loss
from .registry import Compared, Found, check, check_of_sample, rows, targets, tokens

_LEAKED_SHARE = 0.05  # of the evaluation set's tokens. Short texts, such as "Thanks!", are in every split.
_RUN, _FEW_HOLDERS = 5, 5  # words, and rows that have them
_CUT = "truncated_targets truncated_inputs unknown_tokens"


class Tally:
    """For each example: the number of its row, a hash of its input, a hash of its targets, and its length."""

    def __init__(self) -> None:
        self.is_partial, self._entries = False, array.array("q")
        self.classes, self.prompts = set[object](), set[object]()  # no more than shows that there are several

    def add(self, group: BatchGroup) -> None:
        others = [one for batch in group.batches for one in batch.other_inputs]
        inputs = _hashes(group.inputs._replace(labels=group.original_ids.values))
        labels = _hashes(group.outputs) if group.objective != "masked" else np.zeros_like(inputs)
        if group.objective in ("causal", "masked") and not group.class_columns:  # A row may hold unrelated texts.
            owners, texts, lengths = group.owners, list(zip(inputs.tolist())), group.ids.lengths
        else:
            owners, lengths = group.places, group.for_rows(group.ids.lengths)
            texts = [tuple(inputs[own].tolist()) for own in group.by_row(group.owners)]
            values = group.row_labels() or [labels[own] for own in group.by_row(group.outputs.owners)]
            if group.objective == "pairs" and not group.class_columns:  # The order of the two answers is their label.
                texts, values = [tuple(sorted(one)) for one in texts], list(map(np.array, texts))
            labels = np.array([hash(one.tobytes()) for one in values])
        inputs = np.array([hash((text, others[place])) for text, place in zip(texts, owners, strict=True)], np.int64)
        self._entries.extend(np.stack([group.numbers[owners], inputs, labels, lengths], 1).ravel().tolist())
        if len(self.classes) < 2 or len(self.prompts) < 2:
            found = [(at, one.tobytes(), other.tobytes()) for at, one, other in group.prompts_and_answers()]
            self.prompts.update([(others[at], one) for at, one, _ in found] if len(found) >= len(owners) else inputs)
            tags = np.setdiff1d(group.inputs.labels, IGNORED_LABEL) if group.inputs.has_classes else labels
            self.classes.update(tags if group.class_columns or len(found) < len(owners) else [one[2] for one in found])

    def columns(self) -> Array:
        return np.frombuffer(self._entries, np.int64).reshape(-1, 4).T


def _hashes(text: Text) -> Array:
    parts = np.split(text.labels.astype(np.int64), text.ids.rows.ends)[:-1]
    return np.array([hash(part[part != IGNORED_LABEL].tobytes()) for part in parts], np.int64)


def _inputs(group: BatchGroup) -> Array:
    return group.places if group.parts or group.batches[0].has_media else group.places[:0]


@check(_inputs, unless=f"missing_answer malformed_chat lost_prompt no_targets {_CUT}", is_last=True)
def equal_rows(group: BatchGroup) -> Found:
    """These rows give the model the same input, and they are a large part of the dataset.
    Fix: Check that the function which makes the rows reads each row's own text. Or remove the duplicates."""
    numbers, inputs, _, _ = (tally := group.questions.once("tally", Tally)).columns()
    values, counts = np.unique(inputs, return_counts=True)
    if (is_common := np.isin(inputs, values[counts >= FEWEST_ROWS])).mean() > 0.3:
        yield Fault(numbers[is_common], f"{len(values):,} of {len(inputs):,} inputs differ")
    elif group.loader.repeats_in_each_worker():
        fix = "Give each worker its own part, by torch.utils.data.get_worker_info(). Or set dataloader_num_workers=0."
        yield Fault(numbers, "Each of the loader's workers reads the whole stream", fix)
    elif len(tally.prompts) == 1 and len(inputs) >= FEWEST_ROWS and group.objective != "pairs":
        yield Fault(numbers, "Only the answers differ, and the prompt is always the same")
    elif len(sample := sample_of(group)) >= FEWEST_ROWS:
        shortest = min(texts := [letters(row.inputs[0]) for row in sample], key=len)
        if len(shortest) > 32 and sum(shortest in text[:-1] for text in texts) > 0.8 * len(texts):
            fix = "Begin each row with an empty list or text, so that it does not keep the rows before it."
            yield Fault(numbers, "Most rows have all of the shortest row's text", fix)


def _classes(group: BatchGroup) -> Array | None:
    """Ratings may differ for one input, and so may the answers to one question."""
    values = [group.class_column(name) for name in group.class_columns[:1]]
    are_classes = all(column.dtype.kind != "f" or np.isin(column, (0, 1)).all() for column in values)
    return _inputs(group) if are_classes and (values or group.objective in ("tokens", "pairs")) else None


@check(_classes, unless=f"equal_rows {_CUT}", is_last=True)
def conflicting_labels(group: BatchGroup) -> Found:
    """These rows have the same input as another row, but a different label or the opposite preference.
    Fix: Check that the model gets all the text that decides the label. If it does, keep one label for each input."""
    numbers, inputs, labels, _ = group.questions.once("tally", Tally).columns()
    values, counts = np.unique(np.unique(np.stack([inputs, labels]), axis=1)[0], return_counts=True)
    if (conflicts := np.isin(inputs, values[counts > 1])).mean() >= 0.02:
        yield Fault(numbers[conflicts])


def _labels(group: BatchGroup) -> Array | None:
    if group.class_columns or len(group.batches[0].texts) > 1:
        return group.places
    return targets(group) if group.objective in ("tokens", "causal", "seq2seq") else None


@check(_labels, unless=f"equal_rows no_targets only_eos_scored bad_label {_CUT}", training_only=True, is_last=True)
def single_class(group: BatchGroup) -> Found:
    """All training rows have the same label or the same answer, so the model learns to ignore its input.
    Fix: Check how the labels are made, and shuffle the dataset before you take a part of it."""
    numbers, inputs, _, _ = (tally := group.questions.once("tally", Tally)).columns()
    if len(tally.classes) == 1 and len(np.unique(inputs)) >= FEWEST_ROWS:
        if tally.is_partial:
            raise CannotCheck("The first rows all have the same label. Audit without limit.")
        # A loss with in-batch negatives does not read the label.
        if all(changes_the_loss(group, name) is not False for name in group.class_columns[:1]):
            yield Fault(numbers, "".join(f"{one!r} is {group.class_column(one)[0]}" for one in group.class_columns[:1]))


def _in_order_of_training(group: BatchGroup) -> Array | None:
    return _labels(group) if group.setup.trainer and not group.loader.leaves_out_shuffling else None


@check(_in_order_of_training, unless="single_class equal_rows", training_only=True, is_last=True)
def sorted_rows(group: BatchGroup) -> Found:
    """The loader gives the classes one after the other, so the model ends up with the last one.
    Fix: Shuffle the rows. A stream needs a buffer that holds all classes, or sources that take turns."""
    numbers, _, labels, _ = group.questions.once("tally", Tally).columns()
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if 1 < len(counts) <= len(labels) / FEWEST_ROWS and len(labels) > 2 * group.loader.batch_size:
        times = np.arange(len(labels)) - (len(labels) - 1) / 2
        # This is the share of the variance of a row's time that its class explains.
        if (np.bincount(classes, times) ** 2 / counts).sum() > (0.4 + 2 * len(counts) / len(labels)) * (times**2).sum():
            yield Fault(numbers, f"The class changes {counted(int(np.count_nonzero(np.diff(classes))), 'time')}")


@check(lambda group: None if group.loader.is_training else _inputs(group), unless=f"equal_rows {_CUT}", is_last=True)
def evaluation_overlap(group: BatchGroup) -> Found:
    """These rows of an evaluation set are also training rows, so the evaluation looks better than the model is.
    Fix: Remove duplicates before you split the dataset, and leave the evaluation rows out of the training set."""
    numbers, inputs, _, lengths = group.questions.once("tally", Tally).columns()
    is_shared = np.isin(inputs, group.questions.training.once("tally", Tally).columns()[1])
    if (lengths[is_shared] + 1).sum() > _LEAKED_SHARE * (lengths + 1).sum():
        yield Fault(numbers[is_shared])
    elif group.is_first and not group.batches[0].has_media:
        own = sample_of(group)
        shared = list(_near_copies(group.questions.training.once("sample", list), own))
        yield Fault(shared, "A training row has the same prompt, or most of the same text").among(places_of(own), 0.5)


def _near_copies(known: list[SampledRow], tried: list[SampledRow]) -> Iterator[int]:
    """The numbers of the rows that share about half of their rare runs of words with one known row."""
    holders = collections.defaultdict(list)
    prompts = collections.Counter(letters(row.prompt or row.text) for row in known)
    for row, run in ((one, run) for one in known if not one.prompt for run in word_runs(*one.inputs, size=_RUN)):
        holders[run].append(row.place)
    for row in tried:
        # What many rows have, such as an instruction, is no leak.
        rare = [holders[run] for run in word_runs(*row.inputs, size=_RUN) if len(holders[run]) < _FEW_HOLDERS]
        most = max(collections.Counter(itertools.chain(*rare)).values(), default=0)
        if most >= max(0.45 * len(rare), _RUN) or 0 < prompts[letters(row.prompt or row.text)] < _FEW_HOLDERS:
            yield row.number


@check(tokens, unless="wrong_tokenizer")
def unknown_tokens(group: BatchGroup) -> Found:
    """The tokenizer cannot spell much of the text of these rows, and gives its unknown token for it.
    Fix: Use a model whose tokenizer knows this language or these signs, or add them with tokenizer.add_tokens."""
    setup, outputs = group.setup, group.outputs
    if (unknown := setup.token("unk")) not in (None, *setup.end_ids, *setup.start_ids, setup.pad_id):
        sides = [(group.inputs, group.original_ids.values), *[(outputs, outputs.labels)] * (not outputs.has_classes)]
        for text, ids in sides:  # The last group may be so small that a few unknown tokens are much of it.
            if (ids == unknown).sum() >= max(0.04 * (ids != IGNORED_LABEL).sum(), 0 if group.is_first else 100):
                yield text.at(ids == unknown)


@check(tokens, unless="bad_id", training_only=True)
def wrong_tokenizer(group: BatchGroup) -> Found:
    """The ids of these rows mean other text to the model than they were made for.
    Fix: Load the tokenizer from the model's own checkpoint, and tokenize the dataset again with it."""
    setup, known = group.setup, vocabulary_size(group.setup.tokenizer)
    for role, runner in ("model", setup.runner), ("reference model", setup.trainer and setup.trainer.reference):
        size = runner and runner.vocabulary_size
        if runner and known and size and size not in (known, getattr(setup.tokenizer, "vocab_size", known)):
            end = getattr(runner.config, "eos_token_id", None)
            is_foreign = isinstance(end, int) and end not in setup.control_ids
            # A table is often a little larger than the vocabulary, and then its size is a round number.
            if (size % 8 and is_foreign) or (abs(size - known) > 256 and (size % 8 or not known < size < 1.15 * known)):
                yield Fault(group.places, f"The {role} has {size:,} tokens, and the tokenizer has {known:,}")
    if name := group.questions.once("unrelated text", lambda: _unrelated_column(group)):
        yield Fault(group.places, f"With this tokenizer, the ids do not spell the text in the column {name!r}")


def _unrelated_column(group: BatchGroup) -> str:
    """A column is taken for the text of the ids if its lengths follow theirs."""
    lengths, spelled = group.for_rows(group.ids.lengths)[:64], {}
    stored = [record_of(group, place) for place in group.places[:64]]
    for name in (name for name in stored[0] if all(isinstance(row.get(name), str) for row in stored)):
        if len(stored) >= FEWEST_ROWS and np.corrcoef([len(row[name]) for row in stored], lengths)[0, 1] > 0.8:
            owners = group.ids.spread(group.owners)
            texts = [group.setup.letters(group.original_ids.values[owners == at][:512]) for at in range(len(stored))]
            words = [(at, word) for at, row in enumerate(stored) for word in row[name].lower().split()[:16]]
            found = [word in texts[at] for at, word in words if word.isascii() and word.isalpha() and word[3:]]
            spelled[name] = 4 * sum(found) >= len(found) or len(found) < len(stored)
    return "" if any(spelled.values()) else next(iter(spelled), "")


@check_of_sample("seq2seq", "causal", "pairs", unless="wrong_objective")
def copied_labels(group: BatchGroup) -> Compared:
    """The targets of these rows repeat their source or their prompt, so the model learns to copy.
    Fix: Make the targets from the answer alone, and leave it out of the prompt. For an encoder-decoder, pass it as
    text_target to the tokenizer."""
    for place, *both in group.prompts_and_answers(left_out="system"):
        # The source may have an instruction around it, and the tokens at both ends may merge with their neighbours.
        short, long = sorted(map(group.setup.words, both), key=len)
        is_most = 2 * len(short) + 4 >= len(long) or len(both[1]) > len(both[0])
        # An answer may be a part of its prompt, but it is not always the last part.
        is_copy = len(short) > 4 and short[1:-1].tobytes() in (long if is_most else long[-len(short) - 4 :]).tobytes()
        yield place, is_copy, 0.9, "", ""


def _answers(group: BatchGroup) -> Array | None:
    return rows(group) if group.objective == "pairs" or len(group.batches[0].texts) > 2 else None


@check(_answers, unless="truncated_targets truncated_inputs no_targets")
def equal_answers(group: BatchGroup) -> Found:
    """The chosen and the rejected answer of these rows are equal, so the pair teaches nothing.
    Fix: Filter the rows out."""
    first = int(len(group.batches[0].texts) > 2)  # Then a prompt or a query comes before the answers.
    for place, examples in enumerate(group.by_row(group.owners)):
        own = list(map(group.inputs.example, examples[first:])) if group.is_traced[place] else []
        own = own if len(own) > 1 else [text.ids for text in stored_texts(group.stored[place])]
        yield Fault([place] * any(np.array_equal(own[0], other) for other in own[1:]))
