"""What a check is, and the table of all checks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...backends import Array
from ..batch_group import BatchGroup
from ..faults import Fault
from ..scoring import Objective

Found = Iterator[Fault]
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


class Check(NamedTuple):
    code: str
    meaning: str
    fix: str  # `{remake}` stands for the way to make the rows of a conversation for this trainer.
    find: Find | None = None  # `None` if the fault shows while the rows are collated
    reads: Reads = rows
    objectives: Sequence[Objective] = ()  # those that can have the fault, if not all
    unless: Sequence[str] = ()  # Other findings that explain this one. A row that has one of them is not reported here.
    training_only: bool = False
    least_share: float = 0  # The fault is normal in a smaller share of the dataset.
    sampled: bool = False  # It runs only on the first group, since its fault is in many rows.
    is_last: bool = False  # It runs once, on the counts of the whole dataset, and gives row numbers as its places.


CHECKS: dict[str, Check] = {}


def check(reads: Reads, *objectives: Objective, unless: str = "", **options: Any) -> Callable[[Find], Find]:
    """Enter a check into the table. Its name is its code, and its docstring has its meaning and its usual fix."""

    def enter(find: Find) -> Find:
        code, (meaning, _, fix) = find.__name__, " ".join((find.__doc__ or "").split()).partition(" Fix: ")
        CHECKS[code] = Check(code, meaning, fix, find, reads, objectives, unless.split(), **options)
        return find

    return enter
