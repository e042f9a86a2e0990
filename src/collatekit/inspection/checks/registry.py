"""What a check is, and the table of all checks."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, get_args

from ...backends import Array
from ..batch_group import BatchGroup
from ..objective import Objective


class Detail(NamedTuple):
    """Faulty rows, and what the report should say about them."""

    places: Array | Sequence[int]
    text: str


# A check yields the places of the faulty rows in its group. It raises `CannotCheck` if it lacks something.
Found = Iterator[Array | Sequence[int] | Detail]
Find = Callable[[BatchGroup], Found]


class Check(NamedTuple):
    code: str
    meaning: str
    fix: str
    find: Find | None  # `None` if the fault shows while the rows are collated
    objectives: Sequence[Objective]
    unless: Sequence[str]  # Other findings that explain this one. A row that has one of them is not reported here.
    training_only: bool


CHECKS: dict[str, Check] = {}


def check(
    code: str,
    meaning: str,
    fix: str,
    *,
    objectives: Sequence[Objective] = get_args(Objective),
    unless: Sequence[str] = (),
    training_only: bool = False,
) -> Callable[[Find], Find]:
    """Enter a check into the table. As a decorator, it also enters the function that finds the fault."""
    CHECKS[code] = Check(code, meaning, fix, None, objectives, unless, training_only)

    def enter(find: Find) -> Find:
        CHECKS[code] = CHECKS[code]._replace(find=find)
        return find

    return enter
