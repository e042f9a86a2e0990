"""Whether the classes, the tags and the answer spans of the rows are those of their records."""

import collections
import contextlib
import re
from collections.abc import Hashable
from typing import Any

import numpy as np

from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..column_names import AMOUNTS, LABEL
from ..dataset_rows import letters
from ..faults import FEWEST_ROWS, Fault
from ..sample import SampledRow
from ..word_statistics import off_the_rule
from .registry import Found, check_of_sample, with_records

_NOISE = 0.15  # of the labels, which a user may have corrected on purpose
_Labelled = tuple[int, Any, Hashable]  # a row's place, its record's value and its label


def label_names(group: BatchGroup, row: SampledRow) -> dict[str, Hashable]:
    """The record's columns that may hold its label, with the name of the class where the dataset knows it."""
    found: dict[str, Hashable] = {}
    for name, value in row.record.items():
        value = tuple(value) if isinstance(value, list) and all(isinstance(one, Hashable) for one in value) else value
        if LABEL.fullmatch(str(name)) and isinstance(value, str | int | float | tuple):
            for dataset in group.questions.original, group.loader.dataset:
                with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):  # It has no `ClassLabel`.
                    value = dataset.features[name].int2str(value)
            if isinstance(value, str) and name in AMOUNTS and re.fullmatch(r"\$?\d+(,\d{3})*([.,]\d+)?", value):
                value = float(re.sub(r"\$|,(?=\d{3})", "", value).replace(",", "."))  # as in "1,200" and "4,5"
            found[name] = value.strip().lower() if isinstance(value, str) else value
    return found


@check_of_sample(unless="mixed_rows mismatched_answers misaligned_labels bad_label bad_id single_class")
def changed_labels(group: BatchGroup) -> Found:
    """The labels that the model gets for these rows are not those of their records.
    Fix: Make each label from its own record with one fixed table, which is the model's label2id."""
    # A margin or the number of a choice depends on the order of the texts, so `inverted_labels` judges it.
    has_labels = {*group.class_columns} - {"margin"} or group.objective == "tokens"
    if not has_labels or group.setup.head == "choice" or not (rows := with_records(group)):
        return
    yield Fault([])  # The check applies, even if no column has a label to compare.
    if "start_positions" in group.class_columns:
        yield from _changed_spans(group, rows)
    elif group.objective == "tokens":
        yield from _changed_tags(group, rows)
    else:
        columns = collections.defaultdict[str, list[_Labelled]](list)
        for row in rows:
            for name, value in label_names(group, row).items():
                columns[name].append((row.place, value, row.label))
        # A record may have several labels. The run's own has the model's names, or tells its labels.
        fitting = [
            name for name, own in columns.items() if _class_of(group, own[0][1]) >= 0 or not _off(own, name).places
        ]
        given = [name for name in fitting if any(name in row.original for row in rows)]
        # If only the preparation's own column fits, it was made from one with as many values or the same scale.
        sizes = {name: len({value for _, value, _ in own}) for name, own in columns.items()}
        used = len({row.label for row in rows})
        alike = [name for name in columns if sizes[name] == used or _have_one_scale(columns[name])]
        for name in given or alike or fitting or list(columns)[:1]:
            yield (fault := _off(columns[name], name))
            yield from (
                ()
                if fault.places or isinstance(rows[0].label, tuple | None)
                else _changed_classes(group, columns[name], name)
            )


def _class_of(group: BatchGroup, value: Hashable) -> int:
    """The model's only class that has this name, or these first three letters. Otherwise -1."""
    found = [at for at, name in group.setup.class_names.items() if value in (name.lower(), name.lower()[:3])]
    return found[0] if len(found) == 1 else -1


def _have_one_scale(rows: list[_Labelled]) -> bool:
    """Whether many ratings are the records' numbers, or one multiple of them. Those of a teacher model are not."""
    if not all(isinstance(value, int | float) and isinstance(label, float) for _, value, label in rows):
        return False
    values, labels = np.unique(np.array(rows, np.float32)[:, 1:], axis=0).T
    ratios = (labels / values)[values * labels != 0].round(5)
    scaled = np.unique(ratios, return_counts=True)[1].max(initial=0)
    # Two columns with few different values, or with whole numbers, share them by chance.
    moved = np.intersect1d(labels[labels % 1 != 0], values).size * (len(set(labels)) > 0.7 * len(rows))
    return bool(max(scaled, moved) >= max(0.3 * len(labels), FEWEST_ROWS))


def _off(rows: list[_Labelled], name: str) -> Fault:
    """A label is a function of its record's value. A rating also keeps the order of the values, or reverses it."""
    places, pairs = np.array([place for place, *_ in rows]), [one[1:] for one in rows]
    cause, counts = f"Records with the same {name!r} get different labels", collections.Counter(one[1] for one in rows)
    fault = Fault(places[off_the_rule(pairs)].tolist(), cause).among(places, _NOISE)
    if not _have_one_scale(rows):  # A value that occurs once fits any label.
        return fault._replace(compared=[place for place, value, _ in rows if counts[value] > 1])
    agreement = np.sign(np.array(pairs)[:, None] - np.array(pairs)).prod(-1)
    if (is_off := agreement * (np.sign(agreement.sum()) or 1) < 0).sum() > 0.1 * np.count_nonzero(agreement):
        cause, fix = f"The labels are not in the order of {name!r}", "Parse and scale each row's own value alike."
        return Fault(places[is_off.any(1)].tolist(), cause, fix, compared=places)
    return fault


def _changed_classes(group: BatchGroup, rows: list[_Labelled], name: str) -> Found:
    setup, places, labels = group.setup, [place for place, *_ in rows], {value: label for _, value, label in rows}
    used, classes = len(set(labels.values())), setup.limit("num_labels")
    are_names = setup.head == "sequence" and not setup.has_own_loss and all(isinstance(one, str) for one in labels)
    are_cut = all(isinstance(value, float) and label == np.trunc(value) for value, label in labels.items())
    meant = {value: _class_of(group, value) for value in labels}
    if name in AMOUNTS and 4 * len(labels) <= len(rows) and all(isinstance(one, int | float) for one in labels):
        meant = {min(labels): _class_of(group, "neg"), max(labels): _class_of(group, "pos")}
    if min(meant.values()) >= 0:
        for place, value, label in (one for one in rows if meant.get(one[1], one[2]) != one[2]):
            yield Fault([place], f"{value!r} gets {label}, and the model's id2label has {meant[value]}")
    elif are_cut and len(labels) > 2 * used and (classes == 1 or used <= 2):
        yield Fault(places, f"{name!r} has lost its fraction", "Keep the labels as floats.", compared=places)
    elif are_names and classes == 1 and used > 2 and name not in AMOUNTS:
        yield Fault(places, "The model has one output, so it takes the classes for amounts", "Set num_labels.")
    elif are_names and used < min(classes, len(labels)):
        yield Fault(places, f"{len(labels)} values of {name!r} became {used} of the model's {classes} classes")


def _changed_tags(group: BatchGroup, rows: list[SampledRow]) -> Found:
    """A word's tag has to tell the label of the word's first token."""
    columns, labels, faults = collections.defaultdict[str, dict[int, str]](dict), group.inputs.labels, []
    for row in rows:
        spelled = [letters(str(word)) for word in row.record.get("tokens") or row.record.get("words") or ()]
        ends = np.cumsum([len(group.setup.letters(token)) for token in group.inputs.example(row.examples[0])[:, None]])
        firsts = ends.searchsorted(np.cumsum([0, *map(len, spelled)]), "right")
        start, kept = group.ids.rows.starts[row.examples[0]], np.flatnonzero(np.diff(firsts))
        for name, tags in row.record.items() if "".join(spelled).startswith(row.seen) and row.seen else ():
            if isinstance(tags, list) and len(tags) == len(spelled) and re.search("tag|ner|pos$|label", str(name)):
                columns[name] |= {start + firsts[word]: str(tags[word]) for word in kept}
    for name, found in columns.items():
        scored = [token for token in found if labels[token] != IGNORED_LABEL]
        off = [scored[at] for at in off_the_rule([(found[token], labels[token]) for token in scored])]
        # Most words have one tag, such as "O", and those say little.
        [(usual, count)] = collections.Counter(found.values()).most_common(1)
        cause = f"Words with the same tag in {name!r} get different labels"
        fix = "Give each word's first token its tag, by the encoding's word_ids."
        if usual in ("O", "0") and usual not in map(found.get, scored):
            off = [token for token in found if found[token] == usual]
            cause, fix = f"No word with the tag {usual} is scored", "Use -100 only for other tokens."
        first = group.inputs.at([*found], "No row's first word is scored", "Test for `word_id is None`: 0 is a word.")
        if scored and (labels[first.tokens] == IGNORED_LABEL).all():
            yield first.among(first.places)
        faults.append((len(off) / max(len(found) - count, 1), group.inputs.at(off, cause, fix).among(first.places)))
    # The labels come from one column.
    for share, fault in sorted(faults, key=lambda one: one[0])[:1]:
        yield fault if share > _NOISE else Fault([], compared=fault.compared)


def _changed_spans(group: BatchGroup, rows: list[SampledRow]) -> Found:
    if len(group.ids) != len(group.rows):
        return
    starts, ends = (group.class_column(name) - group.padding[0] for name in ("start_positions", "end_positions"))
    is_right, windows = {}, collections.defaultdict[tuple[str, str], list[int]](list)
    for row in rows:
        if answers := {one.letters for one in row.texts if one.path[0].startswith("answer")}:
            windows[row.column("question"), row.column("context")].append(row.place)
            span = group.inputs.example(row.examples[0])[starts[row.place] : ends[row.place] + 1]
            if len(group.setup.words(span)):
                is_right[row.place] = group.setup.letters(span) in answers
    wrong = [place for place in is_right if not is_right[place]]
    fix = "Find the span by the offsets of the context's tokens in the whole row. Its end is its last token."
    fault = group.inputs.at(group.ids.rows.starts[wrong] + starts[wrong].clip(0), "The span is not the answer", fix)
    yield fault.among(is_right, 0.25)
    # Of several windows, one is enough. A sample may lack that one.
    if len(rows) == group.loader.count(None) or not group.is_in_windows:
        firsts = {own[0]: own for own in windows.values()}
        lost = [place for place, own in firsts.items() if is_right.keys().isdisjoint(own)]
        fix = "Cut long contexts into windows, with return_overflowing_tokens=True and a stride."
        yield Fault(lost, "The record has an answer, and no row marks it", fix).among(firsts, 0.2)
