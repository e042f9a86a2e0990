"""Whether the text that a row treats as the better one is the better one in its record."""

import collections
import itertools
import re
from typing import cast

import numpy as np

from ..batch_group import BatchGroup
from ..column_names import GRADE, POINTER, SIDES
from ..dataset_rows import letters, values_in
from ..faults import FEWEST_ROWS, Fault
from ..sample import SampledRow, places_of, sample_of
from ..word_statistics import off_the_rule, overlaps, usual_values
from .registry import Compared, Found, check_of_sample, with_records

_NOISE, _MOST_ALTERNATIVES = 0.15, 10
# A record's alternatives, the one that its row treats as the best, and those that it treats as worse.
Pick = tuple[list[str], int, list[int]]


@check_of_sample(unless="unused_label swapped_columns mismatched_answers")
def inverted_labels(group: BatchGroup) -> Compared:
    """The records or the words of these rows speak against their label or their preference.
    Fix: Give the better answer, or the pair that belongs together, the higher score. Filter out ties."""
    has_classes = group.setup.classifies and group.setup.limit("num_labels") > 1
    has_ratings = group.class_columns and group.setup.trainer and not has_classes  # as of how alike two texts are
    has_several_texts = len(group.ids) > len(group.rows) and not group.stored_examples
    names_options = sum(map(bool, map(_options, sample_of(group)))) >= FEWEST_ROWS
    rows = with_records(group) if has_several_texts or has_ratings or names_options else []
    yield from (one for row in rows for one in _against_named_sides(row))
    yield from _against_grades([(row, pick) for row in rows if (pick := _pick(group, row))])
    texts = {row.place: [one.text for one in row.texts if one.is_whole and " " in one.text] for row in rows}
    rows = [row for row in rows if isinstance(row.label, int | float) and len(texts[row.place]) == 2]
    labels, places = np.array([row.label for row in rows]), places_of(rows)
    may_be_classes = labels.dtype.kind == "i" and ({0, 1, 2} <= {*labels} or group.setup.head == "choice")
    if has_ratings and not (may_be_classes or group.setup.generates) and len(rows) >= 2 * FEWEST_ROWS:
        shared = overlaps(*zip(*map(texts.__getitem__, places), strict=True))[0].diagonal()
        is_inverted = bool(np.corrcoef(shared, labels)[0, 1] < -0.6)
        yield Fault(places * is_inverted, "The more words two texts share, the lower is their label").among(places)


def _against_named_sides(row: SampledRow) -> Compared:
    numbers = {str(name): value for name, value in row.record.items() if isinstance(value, int | float)}
    for (better, worse), name in itertools.product(SIDES, numbers):
        other = numbers.get(name.replace(better, worse)) if better in name else None
        if other is not None and GRADE.search(name):
            yield row.has(numbers[name] <= other, 0.25, f"{name!r} is not above the score of the {worse} text")
        if name in ("margin", "label") and better in row.record and worse in row.record:
            yield row.has(numbers[name] < 0, 0.25, f"The {name} is negative, so {worse!r} counts as the better text")
    for better, worse in SIDES if row.answer and row.label in (0, 1) else ():  # Each side has become a row.
        has_better, has_worse = (letters(row.answer)[-64:] in row.column(side) for side in (better, worse))
        if has_better != has_worse and row.column(better) and row.column(worse):
            yield row.has(has_better != row.label, 0.25, f"The label does not say if the answer is {better} or {worse}")


def _options(row: SampledRow) -> dict[str, str]:
    """The options that the prompt lists, by their letters, if the answer is one of those letters."""
    letter = letters(row.answer).upper()
    found = dict(re.findall(r"(?m)^\W?([A-J])[.):] *(.+)", row.prompt)) if len(letter) == 1 else {}
    return found if len(found) > 1 and letter in found else {}


def _pick(group: BatchGroup, row: SampledRow) -> Pick | None:
    inputs, has_query = list(map(letters, row.inputs)), group.objective == "rows" and not group.class_columns
    best = row.label if group.setup.head == "choice" else {"pairs": 0, "rows": 1}.get(group.objective)
    if options := _options(row):
        inputs, best = list(map(letters, options.values())), list(options).index(letters(row.answer).upper())
    if not isinstance(best, int) or not 0 <= best < len(inputs) or (group.objective == "rows" and not has_query):
        return None
    # The names of the sides say which one is better.
    left_out = {*itertools.chain(*SIDES), *_pointers(row)}
    columns = {name: one for name, one in row.original.items() if name not in left_out}
    texts = [(path, text, letters(text)) for path, text in values_in(columns, kinds=str)]
    # An input's own text is the longest one that it has more often than another input. All of them have the prompt.
    counts = np.array([[own.count(whole) for own in inputs] for *_, whole in texts]).reshape(-1, len(inputs))
    sizes = (counts > counts.min(1, keepdims=True)) * np.array([len(whole) for *_, whole in texts], int)[:, None]
    found = {at: int(own.argmax()) for at, own in enumerate(sizes.T) if own.any() and at >= has_query}
    if (winner := found.get(best)) is None:
        return None
    losers = set(found.values()) - {winner}
    kept = [at for at, (path, *_) in enumerate(texts) if path == texts[winner][0] or at in losers]
    worse = [place for place, at in enumerate(kept) if at in losers or (not losers and at != winner)]
    return ([texts[at][1] for at in kept], kept.index(winner), worse) if worse else None


def _pointers(row: SampledRow) -> dict[str, str | int]:
    return {name: one for name, one in row.original.items() if POINTER.search(str(name)) and isinstance(one, str | int)}


def _against_grades(picks: list[tuple[SampledRow, Pick]]) -> Found:
    """A record may have several columns that could tell the best alternative. It is enough if one of them does."""
    agrees, pointed = collections.defaultdict[str, dict[int, bool]](dict), collections.defaultdict(list)
    for row, (alternatives, best, worse) in picks:
        values = [(path[-1], str(int(one) if type(one) is bool else one)) for path, one in values_in(row.original)]
        for word in {found[0] for name, _ in values if (found := GRADE.search(name))}:
            grades = [value for name, value in values if word in name]
            if len(grades) == len(alternatives) and all(re.fullmatch(r"-?\d+\.?\d*", one) for one in grades):
                numbers = np.array(grades, float) * (-1 if word == "rank" else 1)
                agrees[word][row.place] = numbers[best] >= numbers[worse].max()
        for name, value in _pointers(row).items():  # It is an alternative's text, or a name for its place.
            place = alternatives.index(str(value)) if value in alternatives else value
            pointed[name].append((row.place, place, best))
    for name, own in pointed.items():
        if len({value for _, value, _ in own}) <= _MOST_ALTERNATIVES:
            # Each value has to go with one alternative. If all rows take the same one, they need the same value.
            varies = len({best for *_, best in own}) > 1
            off = off_the_rule([(value, best) if varies else (best, value) for _, value, best in own])
            # Numbers and letters also have the order of their alternatives, which an index that is off by one loses.
            table = usual_values([(value, best) for _, value, best in own if len(str(value)) == 1])
            order = [cast(int, table[value]) for value in sorted(table, key=str)]
            is_turned = len(set(order)) == len(order) > 2 and order != sorted(order)
            agrees[name] = {place: at not in off and not is_turned for at, (place, *_) in enumerate(own)}
    for name in sorted(agrees, key=lambda name: -np.mean(list(agrees[name].values())))[:1]:
        cause = f"The better text of the row is not the one that the record's {name!r} points to"
        fix = "Pick the text by that column. Compare grades as numbers, and move a label with its options."
        yield Fault([place for place, fits in agrees[name].items() if not fits], cause, fix).among(agrees[name], _NOISE)
