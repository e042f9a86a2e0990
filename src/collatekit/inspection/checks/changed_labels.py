"""Whether the classes, the tags and the answer spans of the rows are those of their records."""

import collections
import contextlib
import re
from collections.abc import Hashable

import numpy as np

from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..column_names import AMOUNTS, LABEL
from ..dataset_rows import letters
from ..faults import Fault
from ..sample import SampledRow
from ..word_statistics import off_the_rule
from .registry import Found, check_of_sample, with_records

_NOISE = 0.15  # of the labels, which a user may have corrected on purpose


def label_names(group: BatchGroup, row: SampledRow) -> dict[str, Hashable]:
    """The record's columns that may hold its label, with the name of the class where the dataset knows it."""
    found: dict[str, Hashable] = {}
    for name, value in row.record.items():
        value = tuple(value) if isinstance(value, list) and all(isinstance(one, Hashable) for one in value) else value
        if LABEL.fullmatch(str(name)) and isinstance(value, str | int | float | tuple):
            for dataset in group.questions.original, group.loader.dataset:
                with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):  # It has no `ClassLabel`.
                    value = dataset.features[name].int2str(value)
            if (
                isinstance(value, str) and name in AMOUNTS and re.fullmatch(r"\$?[\d,]*\d(\.\d+)?", value)
            ):  # as in "1,200" or "4,5"
                value = float(re.sub(r"\$|,(?=\d{3}|.*[,.])", "", value).replace(",", "."))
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
        columns = collections.defaultdict[str, list[tuple[SampledRow, Hashable]]](list)
        for row in rows:
            for name, value in label_names(group, row).items():
                columns[name].append((row, value))
        # A record may have several labels, and a column that the preparation made always fits.
        faults = {name: _other_labels(own, name) for name, own in columns.items()}
        given = [name for name in columns if name in columns[name][0][0].original] or list(columns)
        fitting = [name for name in given if not faults[name].places or _class_of(group, columns[name][0][1]) >= 0]
        # The labels were made from a column with as many values, or with the same numbers, if there is one.
        used = {row.label for row in rows}
        alike = [
            name
            for name in given
            if len({value for _, value in columns[name]}) == len(used) or not isinstance(rows[0].label, int)
        ]
        for name in fitting or alike or [name for name in columns if not faults[name].places] or given[:1]:
            yield faults[name]
            yield from () if faults[name].places else _changed_classes(group, columns[name], name)


def _class_of(group: BatchGroup, value: Hashable) -> int:
    """The model's only class whose name is this, or begins so. Otherwise -1."""
    names = {number: name.lower() for number, name in group.setup.class_names.items()}
    found = [at for at in names if names[at] == value] or [at for at in names if names[at][:3] == value]
    return found[0] if len(found) == 1 else -1


def _other_labels(pairs: list[tuple[SampledRow, Hashable]], name: str) -> Fault:
    """A label is a function of its record's value. A rating also keeps the order of the values, or reverses it."""
    places, off = [row.place for row, _ in pairs], off_the_rule([(value, row.label) for row, value in pairs])
    fault = Fault([places[at] for at in off], f"Records with the same {name!r} get different labels").among(
        places, _NOISE
    )
    if fault.places or not all(isinstance(row.label, float) and isinstance(value, int | float) for row, value in pairs):
        return fault
    values, labels = np.array([(value, row.label) for row, value in pairs], np.float32).T
    # Another model may have made the labels. Then they have no common scale with the values.
    is_source = (
        max(
            np.isin(labels, values).mean(),
            np.unique((labels / values).round(5), return_counts=True)[1].max() / len(pairs),
        )
        > 0.3
    )
    agreement = np.sign(values[:, None] - values) * np.sign(labels[:, None] - labels)
    is_off = agreement * (np.sign(agreement.sum()) or 1) < 0
    if is_source and len(set(labels)) > 2 and is_off.sum() > 0.1 * np.count_nonzero(agreement):
        fix = "Parse and scale all values in one way, and keep each with its row."
        return Fault(
            np.array(places)[is_off.any(1)].tolist(), f"The labels are not in the order of {name!r}", fix
        ).among(places)
    return fault


def _changed_classes(group: BatchGroup, pairs: list[tuple[SampledRow, Hashable]], name: str) -> Found:
    setup, places, values = group.setup, [row.place for row, _ in pairs], {value for _, value in pairs}
    used, classes = len({row.label for row, _ in pairs}), setup.limit("num_labels")
    are_names = setup.head == "sequence" and not setup.has_own_loss and all(isinstance(one, str) for one in values)
    if not isinstance(pairs[0][0].label, int | float):
        return
    if name in AMOUNTS and all(isinstance(one, int | float) for one in values):  # The highest one is positive.
        meant = {min(values): _class_of(group, "neg"), max(values): _class_of(group, "pos")}
    else:
        meant = {value: _class_of(group, value) for value in values}
    if min(meant.values()) >= 0:
        for row, value in (pair for pair in pairs if meant.get(pair[1], pair[0].label) != pair[0].label):
            yield Fault([row.place], f"{value!r} gets {row.label}, and the model's id2label has {meant[value]}")
    elif (
        len(values) > 2 * used
        and (classes == 1 or used <= 2)
        and all(isinstance(one, float) and row.label == int(one) for row, one in pairs)
    ):
        yield Fault(places, f"{name!r} has lost its fraction", "Keep the labels as floats.")
    elif are_names and classes == 1 and used > 2 and name not in AMOUNTS:
        yield Fault(places, "The model has one output, so it takes the classes for amounts", "Set num_labels.")
    elif are_names and used < min(classes, len(values)):
        yield Fault(places, f"{len(values)} values of {name!r} became {used} of the model's {classes} classes")


def _changed_tags(group: BatchGroup, rows: list[SampledRow]) -> Found:
    """A word's tag has to tell the label of the word's first token."""
    columns, labels, faults = collections.defaultdict[str, dict[int, str]](dict), group.inputs.labels, []
    for row in rows:
        spelled = [letters(str(word)) for word in row.record.get("tokens") or row.record.get("words") or ()]
        ends = np.cumsum([len(group.setup.letters(token)) for token in group.inputs.example(row.examples[0])[:, None]])
        start, firsts = (
            group.ids.rows.starts[row.examples[0]],
            ends.searchsorted(np.cumsum([0, *map(len, spelled)]), "right"),
        )
        for name, tags in row.record.items() if "".join(spelled).startswith(row.seen) else ():
            if isinstance(tags, list) and len(tags) == len(spelled) and re.search("tag|ner|pos$|label", str(name)):
                columns[name] |= {
                    start + at: str(tags[word])
                    for word, at in enumerate(firsts[:-1])
                    if spelled[word] and at < len(ends)
                }
    for name, found in ((name, found) for name, found in columns.items() if found):
        scored = [token for token in found if labels[token] != IGNORED_LABEL]
        off = [scored[at] for at in off_the_rule([(found[token], labels[token]) for token in scored])]
        # Most words have one tag, such as "O", and those say little.
        [(usual, count)] = collections.Counter(found.values()).most_common(1)
        cause = f"Words with the same tag in {name!r} get different labels"
        fix = "Give each word's first token its tag, by the encoding's word_ids."
        if usual in ("O", "0") and usual not in map(found.get, scored):
            off = [token for token in found if found[token] == usual]
            cause, fix = f"No word with the tag {usual} is scored", "Use -100 only for other tokens."
        first = group.inputs.at(
            list(found), "No row's first word is scored", "Test for `word_id is None`: 0 is a word."
        )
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
