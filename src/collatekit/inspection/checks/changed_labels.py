"""Whether the classes, the tags and the answer spans of the rows are those of their records."""

import collections
import contextlib
import itertools
import re
from collections.abc import Hashable, Iterator

from ...rows.conventions import IGNORED_LABEL
from ..batch_group import BatchGroup
from ..dataset_rows import letters
from ..faults import FEWEST_ROWS, Fault
from ..sample import SampledRow
from ..word_statistics import off_the_rule
from .registry import Found, check_of_sample, with_records

_AMOUNTS = ("score", "rating", "stars")
_LABEL = re.compile(
    rf"(gold_)?(label|class|category|target|sentiment|intent|topic|{'|'.join(_AMOUNTS)})(s|_text|_name)?"
)
_NOISE = 0.15  # of the labels, which a user may have corrected on purpose


def label_names(group: BatchGroup, row: SampledRow) -> dict[str, Hashable]:
    """The record's columns that may hold its label, with the name of the class where the dataset knows it."""
    found: dict[str, Hashable] = {}
    for name, value in row.record.items():
        value = tuple(value) if isinstance(value, list) and all(isinstance(one, Hashable) for one in value) else value
        if _LABEL.fullmatch(str(name)) and isinstance(value, str | int | float | tuple):
            for dataset in group.questions.original, group.loader.dataset:
                with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):  # It has no `ClassLabel`.
                    value = dataset.features[name].int2str(value)
            found[name] = value.strip().lower() if isinstance(value, str) else value
    return found


def _labelled(group: BatchGroup) -> list[SampledRow] | None:
    """A margin or the number of a choice depends on the order of the texts, so `inverted_labels` judges it."""
    has_labels = {*group.class_columns} - {"margin"} or group.objective == "tokens"
    return with_records(group) if has_labels and group.setup.head != "choice" else None


@check_of_sample(_labelled, unless="mixed_rows mismatched_answers misaligned_labels bad_label bad_id single_class")
def changed_labels(group: BatchGroup, rows: list[SampledRow]) -> Found:
    """The labels that the model gets for these rows are not those of their records.
    Fix: Make each label from its own record with one fixed table, which is the model's label2id."""
    if "start_positions" in group.class_columns:
        yield from _changed_spans(group, rows)
    elif group.objective == "tokens":
        yield from _changed_tags(group, rows)
    else:
        columns = collections.defaultdict[str, list[tuple[SampledRow, Hashable]]](list)
        for row in rows:
            for name, value in label_names(group, row).items():
                columns[name].append((row, value))
        # A record may have several labels. The run's own has the model's names, or tells its labels.
        known = {name.lower() for name in group.setup.class_names.values()}
        fitting = [name for name, own in columns.items() if not _other_labels(own, name).places or own[0][1] in known]
        if group.questions.record_count and fitting and group.questions.record(0).keys().isdisjoint(fitting):
            # Only the preparation's own column fits. It was made from one with as many values, if there is one.
            used = len({row.label for row in rows})
            fitting = [name for name in columns if len({value for _, value in columns[name]}) == used] or fitting
        for name in fitting or list(columns)[:1]:
            yield from _changed_classes(group, columns[name], name)


def _other_labels(pairs: list[tuple[SampledRow, Hashable]], name: str) -> Fault:
    places, off = [row.place for row, _ in pairs], off_the_rule([(value, row.label) for row, value in pairs])
    cause = f"Records with the same {name!r} get different labels"
    return Fault([places[at] for at in off], cause).among(places, _NOISE)


def _changed_classes(group: BatchGroup, pairs: list[tuple[SampledRow, Hashable]], name: str) -> Found:
    setup, places, values = group.setup, [row.place for row, _ in pairs], {value for _, value in pairs}
    numbers: dict[Hashable, int] = {text.lower(): number for number, text in setup.class_names.items()}
    used, classes = len({row.label for row, _ in pairs}), setup.limit("num_labels")
    are_names = setup.head == "sequence" and not setup.has_own_loss and all(isinstance(one, str) for one in values)
    yield (other_labels := _other_labels(pairs, name))
    if other_labels.places or not isinstance(pairs[0][0].label, int | float):
        return
    if values <= numbers.keys():
        for row, value in (pair for pair in pairs if numbers[pair[1]] != pair[0].label):
            yield Fault([row.place], f"{value!r} gets {row.label}, and the model's id2label has {numbers[value]}")
    elif (
        len(values) > 2 * used
        and (classes == 1 or used <= 2)
        and all(isinstance(one, float) and row.label == int(one) for row, one in pairs)
    ):
        yield Fault(places, f"{name!r} has lost its fraction", "Keep the labels as floats.")
    elif are_names and classes == 1 and used > 2 and name not in _AMOUNTS:
        yield Fault(places, "The model has one output, so it takes the classes for amounts", "Set num_labels.")
    elif are_names and used < min(classes, len(values)):
        yield Fault(places, f"{len(values)} values of {name!r} became {used} of the model's {classes} classes")


def _changed_tags(group: BatchGroup, rows: list[SampledRow]) -> Found:
    """A word's tag has to tell the label of the word's first token."""
    columns = collections.defaultdict[str, list[tuple[int, str]]](list)
    for row in rows:
        for name, token, tag in _tags_by_token(group, row):
            columns[name].append((token, tag))
    faults, labels = [], group.inputs.labels
    for name, found in columns.items():
        scored = [(token, tag) for token, tag in found if labels[token] != IGNORED_LABEL]
        off = [scored[at][0] for at in off_the_rule([(tag, labels[token]) for token, tag in scored])]
        # Most words have one tag, such as "O", and those say little.
        [(usual, count)] = collections.Counter(tag for _, tag in found).most_common(1)
        cause = f"Words with the same tag in {name!r} get different labels"
        fix = "Give each word's first token its tag, by the encoding's word_ids."
        if usual in ("O", "0") and all(tag != usual for _, tag in scored):
            off = [token for token, tag in found if tag == usual]
            cause, fix = f"No word with the tag {usual} is scored", "Use -100 only for other tokens."
        firsts = list({group.ids.rows.ends.searchsorted(token, "right"): token for token, _ in found[::-1]}.values())
        if len(firsts) >= FEWEST_ROWS and scored and (labels[firsts] == IGNORED_LABEL).all():
            off, cause, fix = firsts, "No row's first word is scored", "Test for `word_id is None`, since 0 is a word."
        fault = group.inputs.at(off, cause, fix).among(list(group.inputs.at(firsts).places))
        faults.append((len(off) / max(len(found) - count, 1), fault))
    # The labels come from one column.
    for share, fault in sorted(faults, key=lambda one: one[0])[:1]:
        yield fault if share > _NOISE else Fault([], compared=fault.compared)


def _tags_by_token(group: BatchGroup, row: SampledRow) -> Iterator[tuple[str, int, str]]:
    """For each column of tags and each word: the column, the word's first token, and its tag."""
    spelled = [letters(str(word)) for word in row.record.get("tokens") or row.record.get("words") or ()]
    if not "".join(spelled).startswith(row.seen):
        return
    sizes = [len(group.setup.letters(token)) for token in group.inputs.example(row.examples[0])[:, None]]
    starts = itertools.accumulate(sizes, initial=0)
    first = int(group.ids.rows.starts[row.examples[0]])
    token_at = {start: first + at for at, (start, size) in enumerate(zip(starts, sizes, strict=False)) if size}
    for name, tags in row.record.items():
        if isinstance(tags, list) and len(tags) == len(spelled) and re.search("tag|ner|pos$|label", str(name)):
            for start, word, tag in zip(
                itertools.accumulate(map(len, spelled), initial=0), spelled, tags, strict=False
            ):
                yield from [(name, token_at[start], str(tag))] if word and start in token_at else ()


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
