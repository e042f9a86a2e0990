"""What a check is, and the table of all checks."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...backends import Array
from ..batch_group import BatchGroup
from ..faults import FEWEST_ROWS, CannotCheck, Fault
from ..sample import SampledRow, sample_of
from ..scoring import Objective

TOO_FEW_ROWS = "Too few rows have text to tell a fault from chance. Audit more rows."
UNSEEN_TEXTS = "The loss tokenizes a row's texts in several calls. All checks saw only the first call."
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


def sampled(group: BatchGroup) -> list[SampledRow] | None:
    if len(found := sample_of(group)) < FEWEST_ROWS and group.loader.is_training and group.parts:
        raise CannotCheck(TOO_FEW_ROWS)
    return found if len(found) >= FEWEST_ROWS else None


def with_records(group: BatchGroup) -> list[SampledRow] | None:
    """Without a trainer or an original, nothing has prepared the rows. `dropped_rows` compares the text of blocks."""
    if len(found := [row for row in sampled(group) or () if row.texts]) >= FEWEST_ROWS:
        return found
    is_prepared = group.setup.trainer is not None or group.questions.original is not None
    if not (is_prepared and group.loader.is_training and group.parts) or group.is_cut_into_blocks:
        return None
    if group.stored_examples:
        raise CannotCheck("A packed row has no record to be compared with. Audit the rows without packing too.")
    how = (
        "Pass original=dataset to audit" if group.questions.original is None else "Pass the records in the rows' order"
    )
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
    least_share: float = 0  # The fault is normal in a smaller share of the dataset.
    sampled: bool = False  # It runs only on the first group, since its fault is in many rows.
    compares: bool = False  # It has judged only the rows that its faults name as `compared`.
    is_optional: bool = False  # Only some datasets have what it compares, and it does not apply to the others.
    is_last: bool = False  # It runs once, on the counts of the whole dataset, and gives row numbers as its places.


CHECKS: dict[str, Check] = {}


def check(reads: Reads, *objectives: Objective, unless: str = "", **options: Any) -> Callable[[Find], Find]:
    """Enter a check into the table. Its name is its code, and its docstring has its meaning and its usual fix."""

    def enter(find: Find) -> Find:
        code, (meaning, _, fix) = find.__name__, " ".join((find.__doc__ or "").split()).partition(" Fix: ")
        CHECKS[code] = Check(code, meaning, fix, find, reads, objectives, unless.split(), **options)
        return find

    return enter


def check_of_sample(
    select: Callable[[BatchGroup], list[SampledRow] | None], *objectives: Objective, **options: Any
) -> Callable[[Callable[[BatchGroup, list[SampledRow]], Found]], Find]:
    """Enter a check that gets the selected rows of the sample. It yields a fault for each comparison, even if empty."""

    def enter(find: Callable[[BatchGroup, list[SampledRow]], Found]) -> Find:
        in_sample = functools.wraps(find)(lambda group: find(group, select(group) or []))
        reads: Reads = lambda group: rows(group) if select(group) else None  # noqa: E731
        return check(reads, *objectives, sampled=True, compares=True, **options)(in_sample)

    return enter
