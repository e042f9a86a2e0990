"""Some rows as text, beside the records that they were made from.

A mistake in the code that makes the rows shows in most of them, so the checks that read text need only a sample.
"""

import bisect
import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Sized
from typing import NamedTuple

import numpy as np

from ..backends import Array
from ..rows.conventions import IGNORED_LABEL
from .batch_group import BatchGroup
from .dataset_rows import Row, letters, texts_in, words
from .printing import decoded

FEWEST_ROWS = 8  # Fewer rows may be alike by chance, or to try something out.
_SAMPLED_ROWS, _SAMPLED_TOKENS, _OF_A_PACKED_ROW = 256, 2**17, 2**10
_SEARCHED_RECORDS, _SEARCHED_CHARACTERS, _MOST_HOLDERS = 2048, 2048, 256
_COMPARED = 12  # letters, which are enough to tell a text from another one


class SampledRow(NamedTuple):
    place: int
    number: int  # in the dataset
    examples: Array  # their indices in the group
    inputs: list[str]  # the text of each example
    prompt: str  # It is empty if the row has no answer, or several examples that are no pair.
    answers: list[str]  # A pair has two.
    seen: str  # the letters of all that the model gets
    record: Row  # the row as it is stored, and the columns of its original
    label: Hashable  # its class or its rating, or `None`

    @property
    def answer(self) -> str:
        return self.answers[0] if self.answers else ""

    @property
    def text(self) -> str:
        return "\n".join([*self.inputs, self.answer])

    def kept(self, text: str) -> float:
        """The share of a text that the model gets, as a beginning and an end."""
        whole = letters(text)
        sizes = range(1, len(whole) + 1)
        first = bisect.bisect_left(sizes, True, key=lambda size: whole[:size] not in self.seen)
        last = bisect.bisect_left(sizes, True, key=lambda size: whole[-size:] not in self.seen)
        found = sum(size for size in (first, last) if size >= min(_COMPARED, len(whole)))
        return min(found / len(whole), 1) if whole else 1


def sample_of(group: BatchGroup) -> list[SampledRow]:
    """The first rows that the loader gives."""
    return group.questions.once("sample", lambda: list(_sample(group)))


def _sample(group: BatchGroup) -> Iterator[SampledRow]:
    setup, outputs = group.setup, group.outputs
    if not hasattr(setup.tokenizer, "decode"):
        return

    def text(ids: Array) -> str:
        return decoded(setup.tokenizer, ids[~np.isin(ids, [*setup.special_ids, IGNORED_LABEL])])

    exchanges = collections.defaultdict(list)
    for place, *both in group.prompts_and_answers():
        exchanges[place].append(both)
    originals = group.inputs._replace(ids=group.original_ids)
    labels = [row for one in group.batches for name in group.class_columns[:1] for row in one.arrays[name]]
    rows, tokens = [], 0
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
        if group.is_traced[place] and seen and inputs:
            rows.append(SampledRow(place, number, examples, inputs, prompt, answers, seen, group.stored[place], label))
    for row, original in zip(rows, _originals(group, rows), strict=True):
        is_packed = group.is_cut_into_blocks or len(group.stored_examples.get(row.place, ())) > 1
        yield row._replace(record={} if is_packed else {**row.record, **original})


def _originals(group: BatchGroup, rows: Sequence[SampledRow]) -> Iterator[Row]:
    """For each row, the record that shares most of its rare pairs of words. Rows may have been filtered or shuffled."""
    questions, holders = group.questions, collections.defaultdict(list)
    first = () if group.batches[0].has_media else range(_SEARCHED_RECORDS)  # Reading a record decodes its images.
    numbers = sorted(at for at in {*first, *(row.number for row in rows)} if at < questions.record_count)
    for index, number in enumerate(numbers):
        for pair in _pairs(text for _, text in texts_in(questions.record(number))):
            holders[pair].append(index)
    for row in rows:
        found, votes = _pairs([*row.inputs, row.answer] if numbers else []), np.zeros(len(numbers))
        for indices in (holders[pair] for pair in found & holders.keys()):
            if len(indices) <= _MOST_HOLDERS:
                votes[indices] += 1 / len(indices)
        best = [numbers[index] for index in np.flatnonzero((votes > 0) & np.isclose(votes, votes.max(initial=0)))]
        number = best[0] if len(best) == 1 else row.number if row.number in best or not best else None
        record = {} if number is None else questions.record(number)
        # Only a part of the original was searched, so the best record may still be another one.
        texts = [(text, own) for _, text in texts_in(record) if (own := _pairs([text]))]
        is_close = any(2 * len(found & own) > min(len(found), len(own)) or row.kept(text) > 0.9 for text, own in texts)
        yield record if is_close else {}


def _pairs(texts: Iterable[str]) -> set[tuple[str, str]]:
    return {pair for text in texts for pair in itertools.pairwise(words(text[:_SEARCHED_CHARACTERS]))}


def sampled(group: BatchGroup) -> Array | None:
    return np.array([row.place for row in sample_of(group)]) if len(sample_of(group)) >= FEWEST_ROWS else None


def if_common(places: Iterable[int], among: Sized, least_share: float) -> list[int]:
    """The places, or none of them if they are so few that sound data may have them too."""
    found = list(places)
    return found if len(among) >= FEWEST_ROWS and len(found) >= least_share * len(among) else []


def by_cause(
    rows: Sequence[SampledRow], causes_of: Callable[[SampledRow], Iterable[str]], least_share: float
) -> list[tuple[str, list[int]]]:
    """Each cause, and its rows' places if they are common."""
    found = collections.defaultdict(list)
    for row in rows:
        for cause in set(causes_of(row)):
            found[cause].append(row.place)
    return [(cause, if_common(found[cause], rows, least_share)) for cause in sorted(found)]
