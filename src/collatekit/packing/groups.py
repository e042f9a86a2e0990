"""`group_by`: the pieces that share a row, and the tokens that they need. See docs/reference/plan-format.md."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np

from ..backends import Array
from ..layout.shared import SHORTEST_PREFIX, shared_prefixes
from ..rows.arrow import loaded
from ..rows.progress import with_progress
from ..rows.ragged import Ragged, Rows
from .examples import TOKEN_COLUMNS
from .pieces import Pieces
from .sources import IndexedExamples

_EXAMPLES_IN_A_BLOCK = 256


class Parts(NamedTuple):
    """What a grouped plan puts into rows. A part is a whole group, unless that is too large for a row."""

    column: str
    pieces: Array  # those of all parts, end to end
    offsets: Array  # where each part begins in `pieces`, and then where the last one ends
    sizes: Array  # the distinct tokens of each part

    def pieces_of(self, parts: Array) -> Array:
        starts = self.offsets[parts]
        return self.pieces[Rows(self.offsets[parts + 1] - starts).indices(starts)]


def check_group_by(column: object, names: list[str]) -> None:
    fix = 'Name a column that is equal in the examples of a group. tokenize_chats adds one with record_column="record".'
    if column in TOKEN_COLUMNS:
        raise ValueError(f"group_by={column!r} names a column that training needs, and the rows would lose it. {fix}")
    if names and column not in names:
        raise ValueError(f"group_by={column!r} is no column of the examples, which have {names}. {fix}")


def find_parts(
    examples: IndexedExamples, column: str, pieces: Pieces, read: Callable[[Array], Array], capacity: int, reserve: int
) -> Parts:
    """`read` gives the tokens of some pieces end to end, as `SharedLayout` takes its keys."""
    firsts = _first_of_each_group(examples, column)
    groups = firsts if pieces.examples is None else firsts[pieces.examples]
    order, counts = groups.argsort(kind="stable"), Rows(np.unique(groups, return_counts=True)[1])
    parts, sizes = [], []
    for start, stop in with_progress(zip(counts.starts, counts.ends, strict=True), "Measuring groups", len(counts)):
        members = order[start:stop]
        lengths = pieces.lengths[members].astype(np.int64)
        line, shared = np.arange(len(members)), np.zeros(len(members), np.int64)
        if np.count_nonzero(lengths >= SHORTEST_PREFIX) > 1:
            line, shared = _line_up(Ragged(read(members), lengths))
        for part, size in _divide(lengths[line] + reserve - shared, shared, capacity):
            parts.append(np.sort(members[line[part]]))
            sizes.append(size)
    offsets = np.cumsum([0, *map(len, parts)])
    return Parts(column, np.concatenate([order[:0], *parts]), offsets, np.array(sizes, np.int64))


def _first_of_each_group(examples: IndexedExamples, column: str) -> Array:
    """For each example, the first one that has its value. An example without a value is a group of its own."""
    seen: dict[Hashable, int] = {}
    firsts = np.arange(len(examples))
    for start in with_progress(range(0, len(firsts), _EXAMPLES_IN_A_BLOCK), "Finding groups"):
        numbers = firsts[start : start + _EXAMPLES_IN_A_BLOCK].tolist()
        for number, example in zip(numbers, examples.fetch(numbers), strict=True):
            try:
                if (key := _key(example.get(column))) is not None:
                    firsts[number] = seen.setdefault(key, number)
            except TypeError:
                raise ValueError(
                    f"Input row {number} has {column}={example[column]!r:.60}, which cannot name a group. Use numbers, "
                    "text, or lists of those."
                ) from None
    return firsts


def _key(value: object) -> Hashable:
    """Equal values give equal keys, however they are stored. pandas stores a missing value as NaN."""
    value = loaded(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return frozenset((name, _key(entry)) for name, entry in value.items())
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    return None if isinstance(value, float) and np.isnan(value) else value


def _line_up(keys: Ragged) -> tuple[Array, Array]:
    """An order in which each example shares the most with the one before it, and how many tokens that is.

    The turns of a conversation branch off one trunk. They come in the order of their branches, whatever their ids are.
    """
    # With the high byte first, the order of the bytes is that of the ids.
    long, prefixes = shared_prefixes(keys.like(keys.values.astype(">u4")), SHORTEST_PREFIX)
    trunk = int(prefixes.argmax())
    before, after = np.minimum.accumulate(prefixes[trunk:0:-1])[::-1], np.minimum.accumulate(prefixes[trunk + 1 :])
    with_trunk = np.concatenate([before, keys.lengths[long[[trunk]]], after])
    order = with_trunk.argsort(kind="stable")
    # Two that were no neighbours before part where the first of them leaves the trunk.
    shared = np.where(np.diff(order) == 1, prefixes[order[1:]], with_trunk[order[:-1]])
    short = np.flatnonzero(keys.lengths < SHORTEST_PREFIX)
    return np.concatenate([short, long[order]]), np.concatenate([np.zeros(len(short) + 1, np.int64), shared])


def _divide(added: Array, shared: Array, capacity: int) -> list[tuple[slice, int]]:
    """Cut a line into parts that fit, and give their sizes. A part repeats the `shared` tokens of its first example."""
    count, ends = len(added), added.cumsum()
    if ends[-1] <= capacity:
        return [(slice(None), int(ends[-1]))]
    bases = ends - added - shared  # A part from `first` through `last` has `ends[last] - bases[first]` tokens.
    # Each cut costs its repeated tokens, and a little more, so that fewer parts win a tie.
    costs, firsts = shared * (count + 1) + 1, np.zeros(count, np.int64)
    for last, earliest in enumerate(bases.searchsorted(ends - capacity)):
        firsts[last] = earliest + costs[earliest : last + 1].argmin()
        costs[last + 1 : last + 2] += costs[firsts[last]]
    parts = []
    while count:
        first = firsts[count - 1]
        parts.append((slice(first, count), int(ends[count - 1] - bases[first])))
        count = first
    return parts[::-1]
