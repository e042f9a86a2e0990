"""Some rows as text, beside the records that they were made from.

A mistake in the code that makes the rows shows in most of them, so the checks that read text need only a sample.
"""

import collections
import heapq
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..backends import Array
from ..rows.conventions import IGNORED_LABEL
from .batch_group import BatchGroup
from .column_names import ROLES
from .dataset_rows import Path, Row, letters, texts_in, word_runs, words
from .faults import FEWEST_ROWS
from .printing import decoded

_SAMPLED_ROWS, _SAMPLED_TOKENS, _OF_A_PACKED_ROW = 256, 2**17, 2**10
_SEARCHED_RECORDS, _SEARCHED_PAIRS, _SEARCHED_CHARACTERS = 2**15, 2**21, 2048
_MOST_HOLDERS, _FEWEST_PAIRS = 256, 32
_DISTINCT = 12  # letters, which are enough to tell a text from another one
EDGE = 8  # letters or tokens, which are enough to tell where a text begins or ends
END, START = 1, -1  # A text's start is its end if it is read backwards.
# A row's place, whether it has a fault, the share of the compared rows from which that counts, its cause and its fix.
Comparison = tuple[int, bool, float, str, str]


class RecordText(NamedTuple):
    """One text of a record, and how much of it the model gets."""

    path: Path  # the keys that lead to it
    text: str
    letters: str
    is_whole: bool
    is_seen: bool  # The row has most of it, or is a window on it.

    @property
    def role(self) -> str | None:
        """Who says it, if it is the content of a message."""
        return ROLES.get(self.path[1]) if self.path[2:] and self.path[-1] in ("content", "value", "text") else None


class Part(NamedTuple):
    size: int  # in letters
    share: float
    whole: str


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
    foreign: Sequence[Path] = ()  # the paths of the texts that it has of other records
    has_moved: bool = False  # whether it resembles a record with another number

    @property
    def answer(self) -> str:
        return self.answers[0] if self.answers else ""

    @property
    def text(self) -> str:
        return "\n".join([*self.inputs, self.answer])

    @property
    def sources(self) -> Sequence[RecordText]:
        """The texts of the original, if there is one. A prepared text would have the row's own faults."""
        return [one for one in self.texts if one.path[0] in self.original] or self.texts

    def column(self, name: str) -> str:
        """The letters of the record's column."""
        return "".join(one.letters for one in self.texts if one.path[0] == name)

    def conversations(self) -> Iterator[list[RecordText]]:
        """In each column, the turns of the user and the assistant that no other turn could be taken for."""
        turns = (one for one in self.sources if one.role in ("user", "assistant") and one.letters[_DISTINCT:])
        for name, own in itertools.groupby(turns, lambda one: one.path[0]):
            whole = self.column(name)
            yield [one for one in own if whole.count(one.letters) == 1]

    def has(self, fault: object, least_share: float, cause: str, fix: str = "") -> Comparison:
        return self.place, bool(fault), least_share, cause, fix


def sample_of(group: BatchGroup) -> list[SampledRow]:
    """The first rows that the loader gives."""
    return group.questions.once("sample", lambda: list(_with_records(group, list(_decoded_rows(group)))))


def record_of(group: BatchGroup, place: int) -> Row:
    """The record of any row. Outside the sample, or where no words fit, it is the one with the row's number."""
    questions, sample = group.questions, sample_of(group)
    for row in (row for row in sample if group.is_first and row.place == place and row.original):
        return row.record
    moved = questions.once("moved rows", lambda: sum(row.has_moved for row in sample))
    is_in_order = questions.has_one_row_a_record and 10 * moved <= len(sample)
    return {**(questions.record(int(group.numbers[place])) if is_in_order else {}), **group.stored[place]}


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
    """Finds a row's original by the rare pairs of words that they share. Rows may have been filtered or shuffled."""
    holders, is_complete = _holders(group, rows)
    for row in rows:
        if group.is_cut_into_blocks or len(group.stored_examples.get(row.place, ())) > 1:
            yield row._replace(record={})
            continue
        votes = collections.defaultdict[int, float](float, {row.number: 1e-6})  # The row's number decides a tie.
        for rank, numbers in enumerate(sorted(filter(None, map(holders.get, sorted(word_runs(row.text)))), key=len)):
            for number in numbers if rank < _FEWEST_PAIRS or len(numbers) <= _MOST_HOLDERS else ():
                votes[number] += 1 / len(numbers)
        best, *others = heapq.nlargest(4, votes, key=votes.__getitem__)
        original = {} if others and votes[best] - votes[others[0]] < 1e-9 else group.questions.record(best)
        texts, seen = list(_located(original, row)), set(words(row.text))
        prose = [one for one in texts if words(one.text)[1:]]
        is_close = any(one.is_seen or (best == row.number and seen <= {*words(one.text)}) for one in prose)
        # The row's own record may not have been searched, and another one may share its system prompt or its context.
        if not is_close or not (is_complete or best == row.number or all(one.is_whole for one in prose)):
            original, others, texts = {}, [], []
        known = "".join(one.letters for one in texts)
        near = ((path, letters(text)) for number in others for path, text in texts_in(group.questions.record(number)))
        foreign = [path for path, whole in near if whole[_DISTINCT:] and whole in row.seen and whole not in known]
        texts[:0] = _located({name: value for name, value in row.record.items() if name not in original}, row)
        row = row._replace(record={**row.record, **original}, has_moved=is_close and best != row.number)
        yield row._replace(texts=texts, original=original, foreign=foreign)


def _holders(group: BatchGroup, rows: list[SampledRow]) -> tuple[dict[tuple[str, ...], list[int]], bool]:
    """For the rows' pairs of words, the numbers of the records that have them. And whether all were searched."""
    holders, count = {pair: list[int]() for row in rows for pair in word_runs(row.text)}, group.questions.record_count
    first = range(0 if group.batches[0].has_media else _SEARCHED_RECORDS)  # Reading a record decodes its images.
    numbers, work = [at for at in dict.fromkeys([*(row.number for row in rows), *first]) if at < count], 0
    for number in numbers:
        pairs = word_runs(*(text[:_SEARCHED_CHARACTERS] for _, text in texts_in(group.questions.record(number))))
        for pair in pairs & holders.keys():
            holders[pair].append(number)
        if (work := work + len(pairs)) > _SEARCHED_PAIRS:
            return holders, False
    return holders, len(numbers) == count


def _located(record: Row, row: SampledRow) -> Iterator[RecordText]:
    seen = word_runs(row.text)
    for path, text in texts_in(record):
        if whole := letters(text):
            own, most = word_runs(text), max(int(0.6 * len(whole)), _DISTINCT)
            has_words = len(own & seen) > min(0.8 * len(own), 0.6 * len(seen), max(0.4 * len(seen), 8))
            has_an_end = whole[:most] in row.seen or whole[-most:] in row.seen
            yield RecordText(path, text, whole, whole in row.seen, has_words or has_an_end)


def cut_part(texts: Iterable[str], spelled: str, side: int = END) -> Part | None:
    """The part of a text that these letters end with, or begin with. `None` if there is no text, or a whole one."""
    found, spelled = [], spelled[::side]
    for text in texts if spelled else ():
        whole = letters(text)[::side]
        start = 0
        while start >= 0 and not whole.startswith(spelled[start:]):
            start = spelled.find(whole[:EDGE], start + 1) if len(whole) >= EDGE else -1
        if start >= 0:
            found.append(Part(len(spelled) - start, (len(spelled) - start) / len(whole), text))
    # A short answer may begin as a long one does, so a whole text that fits as well clears it.
    return best if found and (best := max(found)).share < 1 else None


def places_of(rows: Iterable[SampledRow]) -> list[int]:
    return [row.place for row in rows]
