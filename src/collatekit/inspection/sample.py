"""Some rows as text, beside the records that they were made from.

A mistake in the code that makes the rows shows in most of them, so the checks that read text need only a sample.
"""

import bisect
import collections
import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..backends import Array
from ..rows.conventions import IGNORED_LABEL
from .batch_group import BatchGroup
from .dataset_rows import Row, letters, texts_in, words
from .faults import FEWEST_ROWS, Fault
from .printing import decoded

_SAMPLED_ROWS, _SAMPLED_TOKENS, _OF_A_PACKED_ROW = 256, 2**17, 2**10
_SEARCHED_RECORDS, _SEARCHED_CHARACTERS, _MOST_HOLDERS = 2048, 2048, 256
_COMPARED = 12  # letters, which are enough to tell a text from another one


class RecordText(NamedTuple):
    """One text of a record, and how much of it the model gets."""

    path: tuple[str, ...]  # the keys that lead to it
    text: str
    letters: str
    kept: float  # the share of its letters that the row has, as a beginning and an end
    is_replaced: bool = False  # The row has another record's text with the same path in its place.


class SampledRow(NamedTuple):
    place: int
    number: int  # in the dataset
    examples: Array  # their indices in the group
    inputs: list[str]  # the text of each example
    prompt: str  # It is empty if the row has no answer, or several examples that are no pair.
    answers: list[str]  # A pair has two.
    seen: str  # the letters of all that the model gets
    label: Hashable  # its class or its rating, or `None`
    record: Row  # the row as it is stored, and the columns of its original
    original: Row
    texts: Sequence[RecordText] = ()
    joins_records: bool = False  # It has texts of other records besides its own, as after packing by hand.

    @property
    def answer(self) -> str:
        return self.answers[0] if self.answers else ""

    @property
    def text(self) -> str:
        return "\n".join([*self.inputs, self.answer])

    def column(self, name: str) -> str:
        """The letters of the record's column."""
        return "".join(one.letters for one in self.texts if one.path[0] == name)


def sample_of(group: BatchGroup) -> list[SampledRow]:
    """The first rows that the loader gives."""
    return group.questions.once("sample", lambda: list(_with_records(group, list(_decoded_rows(group)))))


def record_of(group: BatchGroup, place: int) -> Row:
    """The record of any row. Outside the sample, or where no words fit, it is the one with the row's number."""
    questions, sample = group.questions, sample_of(group) if group.is_first else ()
    for row in (row for row in sample if row.place == place and row.texts):
        return row.record
    original = questions.record(int(group.numbers[place])) if questions.has_one_row_a_record else {}
    return {**original, **group.stored[place]}


def _decoded_rows(group: BatchGroup) -> Iterator[SampledRow]:
    setup, outputs, tokens = group.setup, group.outputs, 0
    if not hasattr(setup.tokenizer, "decode"):
        return

    def text(ids: Array) -> str:
        return decoded(setup.tokenizer, ids[~np.isin(ids, [*setup.special_ids, IGNORED_LABEL])])

    exchanges, labels = collections.defaultdict(list), group.row_labels()
    for place, *both in group.prompts_and_answers():
        exchanges[place].append(both)
    originals = group.inputs._replace(ids=group.original_ids)
    for place, examples in enumerate(group.by_row(group.owners)[:_SAMPLED_ROWS]):
        if (tokens := tokens + group.ids.lengths[examples].sum()) > _SAMPLED_TOKENS and place >= FEWEST_ROWS:
            break
        if place in group.stored_examples:
            examples = examples[: max(group.ids.lengths[examples].cumsum().searchsorted(_OF_A_PACKED_ROW), 1)]
        inputs = [text(originals.example(index)) for index in examples]
        own = exchanges[place] if len(exchanges[place]) == 1 or group.objective == "pairs" else []
        prompt, answers = "".join(text(one) for one, _ in own[:1]), [text(one) for _, one in own]
        if group.objective == "seq2seq":
            answers = [text(outputs.example(index)) for index in np.flatnonzero(outputs.owners == place)[:1]]
        label = None if not labels else tuple(labels[place].flat) if labels[place].size > 1 else labels[place].item()
        seen, number = letters(" ".join([*inputs, *answers[:1]])), int(group.numbers[place])
        if group.is_traced[place] and inputs:
            yield SampledRow(place, number, examples, inputs, prompt, answers, seen, label, group.stored[place], {})


def _with_records(group: BatchGroup, rows: list[SampledRow]) -> Iterator[SampledRow]:
    index = _RecordIndex(group, rows)
    for row in rows:
        if group.is_cut_into_blocks or len(group.stored_examples.get(row.place, ())) > 1:
            yield row._replace(record={})
            continue
        original, others = index.look_up(row) if group.questions.record_count else ({}, [])
        texts = list(_located(record := {**row.record, **original}, row.seen))
        own = {(one.path, letters(one.text[:_SEARCHED_CHARACTERS])) for one in texts}
        foreign = {path for path, whole in set(others) - own if whole in row.seen}
        replaced = foreign - {path for path, whole in own if whole in row.seen}
        texts = [one._replace(is_replaced=one.path in replaced) for one in texts]
        yield row._replace(record=record, texts=texts, original=original, joins_records=foreign != replaced)


class _RecordIndex:
    """Finds a row's original by the rare pairs of words that they share. Rows may have been filtered or shuffled."""

    def __init__(self, group: BatchGroup, rows: list[SampledRow]) -> None:
        self._questions = questions = group.questions
        self._holders, self._texts = collections.defaultdict(list), collections.defaultdict(list)
        first = () if group.batches[0].has_media else range(_SEARCHED_RECORDS)  # Reading a record decodes its images.
        for number in sorted(at for at in {*first, *(row.number for row in rows)} if at < questions.record_count):
            texts = [(path, text[:_SEARCHED_CHARACTERS]) for path, text in texts_in(questions.record(number))]
            self._texts[number] = [(path, own) for path, text in texts if len(own := letters(text)) > _COMPARED]
            for pair in word_pairs(text for _, text in texts):
                self._holders[pair].append(number)

    def look_up(self, row: SampledRow) -> tuple[Row, list[tuple[tuple[str, ...], str]]]:
        """The row's original if that is certain, and the paths and letters of the texts in the next best records."""
        found = word_pairs(text[:_SEARCHED_CHARACTERS] for text in [*row.inputs, row.answer])
        votes = collections.defaultdict[int, float](float, {row.number: 1e-6})  # The row's number decides a tie.
        for numbers in (self._holders[pair] for pair in found & self._holders.keys()):
            for number in numbers if len(numbers) <= _MOST_HOLDERS else ():
                votes[number] += 1 / len(numbers)
        best, *others = heapq.nlargest(4, votes, key=votes.__getitem__)
        record = {} if others and votes[best] - votes[others[0]] < 1e-9 else self._questions.record(best)
        seen, texts = set(words(row.text)), [one for one in _located(record, row.seen) if words(one.text)[1:]]
        pairs = [word_pairs([one.text]) for one in texts]
        is_close = any(2 * len(found & own) > min(len(found), len(own)) for own in pairs)
        is_close |= any(one.kept > 0.9 or (best == row.number and seen <= {*words(one.text)}) for one in texts)
        # The row's own record may not have been searched, and another one may share its system prompt or its context.
        if best != row.number and len(self._texts) < self._questions.record_count:
            is_close &= all(one.letters in row.seen for one in texts if words(one.text)[3:])
        if is_close:
            return record, [text for number in others for text in self._texts[number]]
        return {}, []


def _located(record: Row, seen: str) -> Iterator[RecordText]:
    for path, text in texts_in(record):
        if whole := letters(text):
            yield RecordText(path, text, whole, _kept_share(whole, seen))


def _kept_share(whole: str, seen: str) -> float:
    sizes = range(1, len(whole) + 1)
    first = bisect.bisect_left(sizes, True, key=lambda size: whole[:size] not in seen)
    last = bisect.bisect_left(sizes, True, key=lambda size: whole[-size:] not in seen)
    return min(sum(size for size in (first, last) if size >= min(_COMPARED, len(whole))) / len(whole), 1)


def word_pairs(texts: Iterable[str]) -> set[tuple[str, str]]:
    return {pair for text in texts for pair in itertools.pairwise(words(text))}


def if_common(
    rows: Sequence[SampledRow], is_faulty: Callable[[SampledRow], object], least_share: float, cause: str, fix: str = ""
) -> Fault:
    return Fault([row.place for row in rows if is_faulty(row)], cause, fix).among(places_of(rows), least_share)


def by_cause(
    rows: Sequence[SampledRow], causes_of: Callable[[SampledRow], Iterable[str]], least_share: float
) -> Iterator[Fault]:
    """`causes_of` makes comparisons, and gives `""` for each one that finds nothing."""
    causes = {row.place: set(causes_of(row)) for row in rows}
    compared = [place for place, own in causes.items() if own]
    for cause in sorted(set().union(*causes.values())):
        places = [place for place in compared if cause and cause in causes[place]]
        yield Fault(places, cause).among(compared, least_share * len(rows) / len(compared))


def places_of(rows: Iterable[SampledRow]) -> list[int]:
    return [row.place for row in rows]
