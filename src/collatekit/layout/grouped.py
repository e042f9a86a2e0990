"""Examples in a few groups of similar length, each padded on the right."""

from collections.abc import Iterable

import numpy as np

from ..backends import Array
from ..rows.ragged import Rows


class GroupedLayout:
    """The groups are arrays of different widths. Their cells are counted through all groups, one after another."""

    def __init__(self, examples: Rows, groups: Iterable[Array]) -> None:
        # For each group, the token in each cell. A cell of padding repeats the last token of its example.
        self.tokens: list[Array] = []
        # For each group, which cells are not padding.
        self.filled: list[Array] = []
        # For each token, its cell.
        self.places: Array = np.empty(examples.total, np.int64)
        self.size = 0
        for members in groups:
            lengths = examples.lengths[members, None]
            columns = np.arange(lengths.max())
            tokens, filled = examples.starts[members, None] + np.minimum(columns, lengths - 1), columns < lengths
            self.places[tokens[filled]] = self.size + np.flatnonzero(filled)
            self.tokens.append(tokens)
            self.filled.append(filled)
            self.size += tokens.size


def group_by_length(lengths: Array, group_cost: int, most_groups: int | None = None) -> list[Array]:
    """The examples of each group, so that the cells and a `group_cost` for each group add up to the least."""
    order = np.argsort(lengths, kind="stable")
    widths, counts = np.unique(lengths, return_counts=True)
    edges = np.append(0, counts.cumsum())
    # Entry n is about the n smallest widths: the least that they cost, and where their last group then begins.
    least, last_group = np.zeros(len(edges), np.int64), np.zeros(len(edges), np.int64)
    for end, width in enumerate(widths, 1):
        costs = least[:end] + (edges[end] - edges[:end]) * width + group_cost
        last_group[end] = costs.argmin()
        least[end] = costs[last_group[end]]

    groups, end = [], len(widths)
    while end:
        groups.append(order[edges[last_group[end]] : edges[end]])
        end = int(last_group[end])
    if most_groups is not None and len(groups) > most_groups:
        return group_by_length(lengths, 4 * group_cost, most_groups)
    return groups
