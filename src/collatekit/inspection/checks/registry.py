"""What a check is, and the table of all checks."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...backends import Array
from ..batch_group import BatchGroup
from ..faults import FEWEST_ROWS, CannotCheck, Fault
from ..sample import Comparison, SampledRow, sample_of
from ..scoring import Objective

TOO_FEW_ROWS = "Too few rows have text to tell a fault from chance. Audit more rows."
UNSEEN_TEXTS = "The loss tokenizes a row's texts in several calls. All checks saw only the first call."
Found = Iterator[Fault]
Compared = Iterator[Fault | Comparison]
Find = Callable[[BatchGroup], Found]  # It raises `CannotCheck` if it lacks something.
# The places of the rows that have what a check reads. `None` means that a run of this kind cannot have the fault.
Reads = Callable[[BatchGroup], Array | None]


def rows(group: BatchGroup) -> Array:
    return group.places


def tokens(group: BatchGroup) -> Array | None:
    owners = np.union1d(group.owners, group.outputs.owners)
    return None if not len(owners) and group.batches[0].has_media else owners


def targets(group: BatchGroup) -> Array | None:
    if group.objective in ("classes", "seq2seq"):
        return group.decoder_text.owners
    scores_whole_rows = group.objective == "pairs" and not group.has_labels.any()  # as a reward model does
    return None if scores_whole_rows else group.owners[group.has_labels]


def _sampled(group: BatchGroup) -> Array | None:
    if len(sample_of(group)) < FEWEST_ROWS and group.loader.is_training and group.parts:
        raise CannotCheck(TOO_FEW_ROWS)
    return group.places if len(sample_of(group)) >= FEWEST_ROWS else None


def with_records(group: BatchGroup) -> list[SampledRow]:
    """Without a trainer or an original, nothing has prepared the rows. `dropped_rows` compares the text of blocks."""
    if len(found := [row for row in sample_of(group) if row.texts]) >= FEWEST_ROWS:
        return found
    has_original = group.questions.original is not None
    if not (group.loader.is_training and (group.setup.trainer or has_original)) or group.is_cut_into_blocks:
        return []
    if group.stored_examples:
        raise CannotCheck("A packed row has no record to be compared with. Audit the rows without packing too.")
    how = "Pass the records in the rows' order" if has_original else "Pass original=dataset to audit"
    raise CannotCheck(f"The audit has no record with the text of these rows. {how}.")


class Check(NamedTuple):
    code: str
    meaning: str
    fix: str  # `{remake}` stands for the way to make the rows of a conversation for this trainer.
    find: Find | None = None  # `None` if the fault shows while the rows are collated
    reads: Reads = rows
    objectives: Sequence[Objective] = ()  # those that can have the fault, if not all
    unless: Sequence[str] = ()  # Other findings that explain this one. A row that has one of them is not reported here.
    training_only: bool = False
    sampled: bool = False  # It runs only on the first group, since its fault is in many rows.
    compares: bool = False  # It has judged only the rows that its faults name as `compared`.
    is_last: bool = False  # It runs once, on the counts of the whole dataset, and gives row numbers as its places.


CHECKS: dict[str, Check] = {}


def check(reads: Reads, *objectives: Objective, unless: str = "", **options: Any) -> Callable[[Find], Find]:
    """Enter a check into the table. Its name is its code, and its docstring has its meaning and its usual fix."""

    def enter(find: Find) -> Find:
        code, (meaning, _, fix) = find.__name__, " ".join((find.__doc__ or "").split()).partition(" Fix: ")
        CHECKS[code] = Check(code, meaning, fix, find, reads, objectives, unless.split(), **options)
        return find

    return enter


def check_of_sample(*objectives: Objective, **options: Any) -> Callable[[Callable[[BatchGroup], Compared]], Find]:
    """Enter a check that yields each comparison, even if that finds nothing. If it yields none, it does not apply."""

    def enter(find: Callable[[BatchGroup], Compared]) -> Find:
        by_cause = functools.wraps(find)(lambda group: _by_cause(find(group)))
        return check(_sampled, *objectives, sampled=True, compares=True, **options)(by_cause)

    return enter


def _by_cause(found: Compared) -> Found:
    answers = collections.defaultdict[tuple[float, str, str], dict[int, bool]](dict)
    for one in found:
        if isinstance(one, Fault):
            yield one
        elif not answers[one[2:]].get(one[0]):
            answers[one[2:]][one[0]] = one[1]
    for (least_share, cause, fix), own in (one for one in answers.items() if len(one[1]) >= FEWEST_ROWS):
        yield Fault([place for place in own if own[place]], cause, fix).among(own, least_share)
