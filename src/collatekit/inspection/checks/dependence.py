"""Whether the targets depend on the inputs as they should: not too well, not on another row's, and in one way."""

import collections
import itertools
import re
from collections.abc import Hashable, Iterator

import numpy as np

from ...backends import Array
from ..batch_group import BatchGroup
from ..dataset_rows import letters, texts_in, words
from ..faults import Fault
from ..sample import FEWEST_ROWS, SampledRow, by_cause, if_common, sample_of, sampled
from ..word_statistics import WordVotes, off_the_rule, overlaps, usual_values
from .changed_labels import label_names
from .registry import Found, check
from .sources import SIDES

_EXPLAINED = "equal_rows single_class swapped_columns"


def _with_targets(group: BatchGroup) -> Array | None:
    return sampled(group) if any(row.answer or row.label is not None for row in sample_of(group)) else None


@check(_with_targets, unless="copied_labels equal_rows single_class changed_labels", training_only=True, sampled=True)
def label_in_input(group: BatchGroup) -> Found:
    """The input of these rows gives away their label or their answer, so the model learns to copy it from there.
    Fix: Leave the label out of the input, and make the input as it will be when the model is used."""
    rows, spellings = sample_of(group), collections.defaultdict[str, list[object]](list)
    for row in rows:
        if isinstance(row.label, int) and "start_positions" not in group.class_columns:
            named = {"number": row.label, "name": group.setup.class_names.get(row.label), **label_names(group, row)}
        else:
            named = {"answer": row.answer} if group.objective in ("causal", "seq2seq") and row.answer else {}
        for kind, value in named.items():
            spellings[kind].append(value)
    texts = [_spaced(row.prompt if row.label is None else " ".join(row.inputs)) for row in rows]
    for targets in ([_spaced(str(one)) for one in own] for own in spellings.values() if len(own) == len(rows)):
        if 1 < len(set(targets)) <= len(rows) / 4:
            leaks = _names_its_class(texts, targets, may_be_extracted=rows[0].label is None)
        else:  # An answer may be a part of its prompt, but it is not always the last part.
            leaks = [_ends_with_its_answer(row) for row in rows]
        if places := if_common([row.place for row, leak in zip(rows, leaks, strict=True) if leak], rows, 0.9):
            yield Fault(places, f"An input has {targets[leaks.index(True)].strip()[:60]!r}, which is its target")


def _ends_with_its_answer(row: SampledRow) -> bool:
    before, answer, after = row.prompt.rpartition(row.answer.strip() or row.prompt or " ")
    return len(words(answer)) > 3 and len(words(after)) < 3 and bool(before and row.answer.strip())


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


def _exchanges(group: BatchGroup) -> list[SampledRow]:
    return [row for row in sample_of(group) if row.prompt and row.answer and row.label in (None, 1)]


@check(lambda group: sampled(group) if _exchanges(group) else None, unless=_EXPLAINED, sampled=True)
def mismatched_answers(group: BatchGroup) -> Found:
    """The answers of these rows fit the prompts of other rows, and not their own.
    Fix: Keep each prompt and its answer in one record. Do not filter, sort or shuffle two lists apart."""
    rows = _exchanges(group)
    for side in range(min(len(row.answers) for row in rows)) if len(rows) >= 2 * FEWEST_ROWS else ():
        shared, by_chance = overlaps([row.prompt for row in rows], [row.answers[side] for row in rows])
        own, best, usual, others = shared.diagonal(), shared.max(0), shared.mean(0), shared.argmax(0)
        # In a dialogue, or in both directions of a translation, one row's answer is another one's prompt.
        is_new = [
            letters(row.answers[side]) not in letters(rows[at].prompt) for row, at in zip(rows, others, strict=True)
        ]
        lost = np.flatnonzero((own - usual < 0.25 * (best - usual)) & is_new)
        if 2 * len(lost) > len(rows) and best[lost].mean() > 1.25 * by_chance + 1:
            for at in lost:
                other = group.numbers[rows[others[at]].place]
                yield Fault([rows[at].place], f"An answer shares its rare words with the prompt of row {other}")


def _rated_pairs(group: BatchGroup) -> list[tuple[SampledRow, list[str]]]:
    """The rows whose label says how alike their two texts are."""
    is_a_rating = group.objective in ("rows", "classes") and group.setup.trainer is not None
    if not is_a_rating or (group.setup.classifies and group.setup.limit("num_labels") > 1):
        return []
    rows = [row for row in sample_of(group) if isinstance(row.label, int | float)]
    if {0, 1, 2} <= (labels := {row.label for row in rows}) and all(isinstance(one, int) for one in labels):
        return []  # These may be classes.
    texts = ([text for _, text in texts_in(row.record) if row.kept(text) > 0.9 and " " in text] for row in rows)
    return [(row, own) for row, own in zip(rows, texts, strict=True) if len(own) == 2]


def _rated(group: BatchGroup) -> Array | None:
    has_two_answers = group.objective == "pairs" or len(group.batches[0].texts) > 2
    return sampled(group) if has_two_answers or _rated_pairs(group) else None


@check(_rated, unless="unused_label swapped_columns", sampled=True)
def inverted_labels(group: BatchGroup) -> Found:
    """The scores or the words of these rows speak against their label or their preference.
    Fix: Give the better answer, or the pair that belongs together, the higher score. Filter out ties."""
    yield from (Fault(places, cause) for cause, places in by_cause(sample_of(group), _contrary_scores, 0.25))
    if len(pairs := _rated_pairs(group)) >= 2 * FEWEST_ROWS:
        shared = overlaps([texts[0] for _, texts in pairs], [texts[1] for _, texts in pairs])[0].diagonal()
        if np.corrcoef(shared, np.array([row.label for row, _ in pairs], float))[0, 1] < -0.6:
            yield Fault([row.place for row, _ in pairs], "The more words two texts share, the lower is their label")


def _contrary_scores(row: SampledRow) -> Iterator[str]:
    numbers = {str(name): value for name, value in row.record.items() if isinstance(value, int | float)}
    for (better, worse), name in itertools.product(SIDES, numbers):
        other = numbers.get(name.replace(better, worse)) if better in name else None
        if other is not None and re.search("score|rating|reward", name) and numbers[name] <= other:
            yield f"{name!r} is not above the score of the {worse} text"
        if name in ("margin", "label") and numbers[name] < 0 and better in row.record and worse in row.record:
            yield f"The {name} is negative, so {worse!r} counts as the better text"


def _classes_by_words(group: BatchGroup) -> list[tuple[int, str, Hashable]]:
    """Each row's place, text and class. For a tagger, that is each token's."""
    if group.objective == "tokens":
        places, tokens = group.ids.spread(group.owners), np.flatnonzero(group.scored)[: 2**14]
        return [(places[at], str(group.ids.values[at]), group.labels.values[at].item()) for at in tokens]
    rows = sample_of(group) if "start_positions" not in group.class_columns else []
    return [(row.place, row.text, row.label) for row in rows if isinstance(row.label, int)]


def _evaluated_classes(group: BatchGroup) -> Array | None:
    own = group.questions.once("classes by words", lambda: _classes_by_words(group))
    return np.array([place for place, *_ in own]) if own and not group.loader.is_training else None


@check(_evaluated_classes, "classes", "tokens", "rows", unless="changed_labels bad_id", sampled=True)
def renumbered_classes(group: BatchGroup) -> Found:
    """The classes of this evaluation set are not those of the training set, or have other numbers.
    Fix: Number the classes of all sets with one table."""
    known: list[tuple[int, str, Hashable]] = group.questions.training.once("classes by words", list)
    own = _classes_by_words(group)
    classes = {label for *_, label in known}
    if 1 < len(classes) <= len(known) / 16 and group.setup.classifies:  # A sample shows only common classes.
        unseen = {place: label for place, _, label in own if label not in classes}
        if places := if_common(unseen, {place for place, *_ in own}, 0.15):
            yield Fault(places, f"No training row has the class {unseen[places[0]]}", "Shuffle before you split.")
    votes = WordVotes(one[1:] for one in known)
    guesses = [votes.guess(text) for _, text, _ in own]
    pairs = [(guess, label) for guess, (*_, label) in zip(guesses, own, strict=True) if guess is not None]
    table = usual_values(pairs)
    moved = [pair for pair in pairs if table[pair[0]] != pair[0]]
    is_clear = len(moved) >= 2 * FEWEST_ROWS - 4 and len(off_the_rule(moved)) < 0.15 * len(moved)
    if is_clear and len(set(table.values())) == len(table) > 1:
        places = [place for guess, (place, *_) in zip(guesses, own, strict=True) if table.get(guess, guess) != guess]
        yield Fault(places, f"What reads like the training set's class {moved[0][0]} has {table[moved[0][0]]}")
