"""Whether the targets depend on the inputs as they should: not too well, not on another row's, and in one way."""

import collections
from collections.abc import Hashable, Iterator

import numpy as np

from ..batch_group import BatchGroup
from ..dataset_rows import letters, words
from ..faults import FEWEST_ROWS, CannotCheck, Fault
from ..sample import SampledRow, places_of, sample_of
from ..word_statistics import WordVotes, off_the_rule, overlaps, usual_values
from .changed_labels import label_names
from .registry import TOO_FEW_ROWS, Compared, Found, check_of_sample

_EXPLAINED = "equal_rows single_class swapped_columns"


@check_of_sample(unless=f"{_EXPLAINED} copied_labels changed_labels eos_not_learned", training_only=True)
def label_in_input(group: BatchGroup) -> Compared:
    """The input of these rows gives away their label or their answer, so the model learns to copy it from there.
    Fix: Leave the label out of the input, and make the input as it will be when the model is used."""
    rows, spellings = sample_of(group), collections.defaultdict[str, list[str]](list)
    for row in rows:
        if isinstance(row.label, int) and "start_positions" not in group.class_columns:
            named = {"number": row.label, "name": group.setup.class_names.get(row.label), **label_names(group, row)}
        else:
            named = {"answer": row.answer} if group.objective in ("causal", "seq2seq") and row.answer else {}
        for kind, value in named.items():
            spellings[kind].append(_spaced(str(value)))
        if group.objective == "pairs" and len(row.examples) == 2:
            cause, fix = "The chosen and the rejected text have different formats", "Make both with the same function."
            yield row.has(len(set(_formats(group, row))) > 1, 0.9, cause, fix)
    texts = [_spaced(row.prompt if row.label is None else " ".join(row.inputs)) for row in rows]
    for targets in (own for own in spellings.values() if len(own) == len(rows) >= 4 * len(set(own)) > 4):
        leaks = _names_its_class(texts, targets, may_be_extracted=rows[0].label is None)
        cause = f"An input has {targets[np.argmax(leaks)].strip()[:60]!r}, which is its target"
        yield Fault(np.array(places_of(rows))[leaks], cause).among(places_of(rows), 0.9)


def _formats(group: BatchGroup, row: SampledRow) -> Iterator[Hashable]:
    """For each side, what stands before the texts that both have, and whether it has turns and an end."""
    sides = list(map(letters, row.inputs))
    shared = [one.letters for one in row.sources if one.letters[16:] and all(one.letters in side for side in sides)]
    for index, side in zip(row.examples, sides, strict=True):
        has_end = np.isin(group.inputs.example(index)[-2:], group.setup.end_ids).any()
        yield min(map(side.find, shared), default=0), index in group.chats, has_end


def _spaced(text: str) -> str:
    return f" {' '.join(words(text))} "


def _names_its_class(texts: list[str], targets: list[str], may_be_extracted: bool) -> list[bool]:
    pairs = list(zip(texts, targets, strict=True))
    # A prompt may list all classes, so the row's own has to occur more often than it does elsewhere.
    usual = {one: min(text.count(one) for text in texts) for one in set(targets)}
    # A topic's name may occur anywhere. A field follows the same word, or is as far from the end, in all rows.
    sides = [[part.split() for part in text.rpartition(own)] for text, own in pairs]
    places = collections.Counter(key for before, _, after in sides for key in (tuple(before[-1:]), len(after)))
    are_classes = len(usual) < 5 or all(usual.values()) or not may_be_extracted
    is_a_field = are_classes and max(places.values()) > 0.8 * len(pairs)
    return [is_a_field and [one for one in usual if text.count(one) > usual[one]] == [own] for text, own in pairs]


@check_of_sample(unless=_EXPLAINED, training_only=True)
def mismatched_answers(group: BatchGroup) -> Compared:
    """The answers of these rows belong to the prompts of other rows, and not to their own.
    Fix: Keep each prompt and its answer in one record. Do not filter, sort or shuffle two lists apart."""
    # A row with the label 0 may join the texts of two records on purpose.
    rows = [row for row in sample_of(group) if row.label in (None, 1) or group.setup.head == "choice"]
    rows = [row for row in rows if (row.prompt and row.answer) or (row.inputs[1:] and group.questions.record_count)]
    if 0 < len(rows) < FEWEST_ROWS * (1 if group.questions.record_count else 2):
        raise CannotCheck(TOO_FEW_ROWS)
    yield from [Fault([])] if rows else ()  # The check applies, even if it can compare nothing.
    for row in rows:
        if row.original:
            is_replaced = {*row.foreign} - {one.path for one in row.sources if one.is_whole}
            yield row.has(is_replaced, 0.25, "The row joins the texts of two records")
        if group.setup.head == "choice":  # The question may stand before each choice, or after it.
            starts, ends = ({letters(text)[::side][:16] for text in row.inputs} for side in (1, -1))
            yield row.has(len(starts) > 1 < len(ends), 0.5, "The choices of a row have different questions")
    rows = [row for row in rows if row.answer]
    for side in range(min(len(row.answers) for row in rows)) if len(rows) >= 2 * FEWEST_ROWS else ():
        shared, by_chance = overlaps([row.prompt for row in rows], [row.answers[side] for row in rows])
        own, best, usual = shared.diagonal(), shared.max(0), shared.mean(0)
        others = [rows[at] for at in shared.argmax(0)]
        # In a dialogue, or in both directions of a translation, one row's answer is another one's prompt.
        is_new = [letters(row.answers[side]) not in letters(one.prompt) for row, one in zip(rows, others, strict=True)]
        is_lost = (own - usual < 0.25 * (best - usual)) & is_new
        is_lost &= is_lost.mean() > 0.5 and best[is_lost].mean() > 1.25 * by_chance + 1
        for row, other, lost in zip(rows, others, is_lost.tolist(), strict=True):
            cause = f"An answer shares its rare words with the prompt of row {other.number}"
            yield Fault([row.place] * lost, cause, compared=[row.place])


def _classes_by_words(group: BatchGroup) -> list[tuple[int, str, Hashable]]:
    """Each row's place, text and class. For a tagger, that is each token's."""
    if group.objective == "tokens":
        places, tokens = group.ids.spread(group.owners), np.flatnonzero(group.scored)[: 2**14]
        return [(places[at], str(group.ids.values[at]), group.labels.values[at].item()) for at in tokens]
    rows = sample_of(group) if "start_positions" not in group.class_columns else []
    return [(row.place, row.text, row.label) for row in rows if isinstance(row.label, int)]


@check_of_sample("classes", "tokens", "rows", unless="changed_labels bad_id")
def renumbered_classes(group: BatchGroup) -> Found:
    """The classes of this evaluation set are not those of the training set, or have other numbers.
    Fix: Number the classes of all sets with one table."""
    own = group.questions.once("classes by words", lambda: _classes_by_words(group))
    known: list[tuple[int, str, Hashable]] = group.questions.training.once("classes by words", list)
    if group.loader.is_training or not own or not known:
        return
    classes, compared = {label for *_, label in known}, {place for place, *_ in own}
    if 1 < len(classes) <= len(known) / 16 and group.setup.classifies:  # A sample shows only common classes.
        unseen = {place: label for place, _, label in own if label not in classes}
        cause = f"No training row has the class {next(iter(unseen.values()), '')}"
        yield Fault(list(unseen), cause, "Shuffle before you split.").among(compared, 0.15)
    votes = WordVotes(one[1:] for one in known)
    guesses = [votes.guess(text) for _, text, _ in own]
    pairs = [(guess, label) for guess, (*_, label) in zip(guesses, own, strict=True) if guess is not None]
    table = usual_values(pairs)
    moved = [pair for pair in pairs if table[pair[0]] != pair[0]]
    is_clear = len(moved) >= 2 * FEWEST_ROWS - 4 and len(off_the_rule(moved)) < 0.15 * len(moved)
    if is_clear and len(set(table.values())) == len(table) > 1:
        places = [place for guess, (place, *_) in zip(guesses, own, strict=True) if table.get(guess, guess) != guess]
        yield Fault(places, f"What reads like the training set's class {moved[0][0]} has {table[moved[0][0]]}")
    yield Fault([]).among(compared if pairs else ())
